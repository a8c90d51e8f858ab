"""Turns a step's samples into each sequence's new tokens and its update."""

from lockstep.kernels.inputs import RowStatus, Samples
from lockstep.protos.errors import GenerationError, InvalidRequestError
from lockstep.protos.tokens.sequences import NOT_FINITE_MARK, Finish, SequenceUpdate, TokenLogprobs
from lockstep.workers.engine.step.marks import Marker, Replay
from lockstep.workers.engine.step.plan import Work
from lockstep.workers.engine.step.sequence import Sequence


class NotFiniteError(Exception):
    """A sequence's logits, and so perhaps its pages, hold NaN or infinity."""

    def for_owner(self) -> GenerationError:
        return GenerationError(
            "the model gave logits that are not finite (NaN or infinity) for this request; "
            "if it overflows 16 bits, set dtype or kv_cache_dtype to bfloat16 or float32"
        )


class SampledRows:
    """A step's samples as Python values."""

    def __init__(self, samples: Samples) -> None:
        self.token_ids: list[int] = samples.token_ids.tolist()
        self.status: list[int] = samples.status.tolist()
        self._samples = samples

    def check(self, row: int) -> None:
        """Raise if the row gave no token."""
        if self.status[row] == RowStatus.NOT_FINITE:
            raise NotFiniteError
        if self.status[row] == RowStatus.NOTHING_ALLOWED:
            raise InvalidRequestError(
                "no token is allowed: together, this request's structured output, "
                "allowed_token_ids, bad_words, logit_bias and min_tokens rule out every one"
            )

    def logprobs(self, rows: range, top: int) -> list[TokenLogprobs]:
        """The rows' logprobs, each with its `top` most likely tokens."""
        samples, own = self._samples, slice(rows.start, rows.stop)
        scores = list(
            map(
                TokenLogprobs,
                samples.logprobs[own].tolist(),
                samples.ranks[own].tolist(),
                map(tuple, samples.top_ids[own, :top].tolist()),
                map(tuple, samples.top_logprobs[own, :top].tolist()),
            )
        )
        for place, row in enumerate(rows):
            if samples.listed and row in samples.listed:
                ids, logprobs = (tuple(array.tolist()) for array in samples.listed[row])
                scores[place] = scores[place]._replace(top_ids=ids, top_logprobs=logprobs)
        return scores


def apply_work(work: Work, sampled: SampledRows, row: int) -> SequenceUpdate | None:
    """Give a sequence the results in its rows, which start at `row`."""
    sequence, sampling = work.sequence, work.sequence.sampling
    if sequence.replay:
        return _apply_replayed(work, sequence.replay, sampled, row)
    if work.scores:
        _score_prompt(sequence, sampled, range(row, row + work.scores))
        row += work.scores
    if not work.picks:
        return None
    if sequence.planned <= work.stop:  # or a later plan has it, and waits for a token in turn
        sequence.pending_row = None
    if sampled.status[row]:
        sampled.check(row)
    if sampling is None:  # its task was only to score the prompt
        update = update_of(sequence, (), "length")
        update.marks = (sequence.marker.mark(),) if sequence.marker else ()
        return update
    count, finish = _take_tokens(work, sampled, row)
    update = update_of(sequence, tuple(sampled.token_ids[row : row + count]), finish)
    if sampling.logprobs is not None:
        update.logprobs = tuple(sampled.logprobs(range(row, row + count), sampling.logprobs))
    if sequence.marker:
        update.marks = _marks(sequence.marker, sampled, range(row, row + count))
    return update


def update_of(
    sequence: Sequence, token_ids: tuple[int, ...], finish: Finish | None
) -> SequenceUpdate:
    """An update with the sequence's figures. The first takes the prompt's logprobs along."""
    update = SequenceUpdate(
        sequence.submission.sequence_id,
        sequence.submission.attempt,
        token_ids,
        finish,
        cached_tokens=sequence.cached_tokens,
        queue_s=sequence.queue_s,
        scheduler_s=sequence.scheduler_s,
        forward_s=sequence.forward_s,
        execute_s=sequence.execute_s,
    )
    if sequence.prompt_logprobs is not None and finish != "error":
        update.prompt_logprobs, sequence.prompt_logprobs = tuple(sequence.prompt_logprobs), None
    return update


def _score_prompt(sequence: Sequence, sampled: SampledRows, rows: range) -> None:
    for row in rows:
        sampled.check(row)
    scores = sampled.logprobs(rows, sequence.submission.task.prompt_logprobs or 0)
    if sequence.prompt_logprobs is not None:
        sequence.prompt_logprobs += scores
    if sequence.marker:
        sequence.marker.note_prompt(scores)


def _marks(marker: Marker, sampled: SampledRows, rows: range) -> tuple[int, ...]:
    tokens = sampled.token_ids[rows.start : rows.stop]
    return tuple(map(marker.mark, tokens, sampled.logprobs(rows, marker.top)))


def _apply_replayed(
    work: Work, replay: Replay, sampled: SampledRows, row: int
) -> SequenceUpdate | None:
    """Mark its rows. It ends with the last, or with one that gave no token."""
    sequence, rows = work.sequence, range(row, row + work.logit_rows)
    assert sequence.marker
    failed = next((each for each in rows if sampled.status[each]), None)
    good = rows if failed is None else range(row, failed)
    prompt_rows = max(0, replay.start - (work.stop - work.logit_rows + 1))
    _score_prompt(sequence, sampled, good[:prompt_rows])
    if sequence.sampling:
        replay.marks += _marks(sequence.marker, sampled, good[prompt_rows:])
    if failed is not None:
        replay.marks.append(NOT_FINITE_MARK)
    elif not work.picks:
        return None
    elif sequence.sampling is None:
        replay.marks.append(sequence.marker.mark())
    update = update_of(sequence, (), "length")
    update.marks = tuple(replay.marks)
    return update


def _take_tokens(work: Work, sampled: SampledRows, row: int) -> tuple[int, Finish | None]:
    """Append the sampled token, and the next for as long as the draft had guessed it."""
    sequence, count = work.sequence, 0
    while True:
        token = sampled.token_ids[row + count]
        sequence.tokens.append(token)
        count += 1
        if token in sequence.stop_ids:
            return count, "stop"
        if len(sequence.tokens) >= sequence.max_len:
            return count, "length"
        # A failed row after a draft token comes up again in the next step, and is reported then.
        if count > len(work.draft) or work.draft[count - 1] != token or sampled.status[row + count]:
            return count, None
