"""Turns a step's samples into each sequence's new tokens and its update."""

from lockstep.kernels.inputs import RowStatus, Samples
from lockstep.protos.errors import GenerationError, InvalidRequestError
from lockstep.protos.sequences import Finish, SequenceUpdate, TokenLogprobs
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
        return update_of(sequence, (), "length")
    count, finish = _take_tokens(work, sampled, row)
    update = update_of(sequence, tuple(sampled.token_ids[row : row + count]), finish)
    if sampling.logprobs is not None:
        update.logprobs = tuple(sampled.logprobs(range(row, row + count), sampling.logprobs))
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
    assert sequence.prompt_logprobs is not None
    for row in rows:
        sampled.check(row)
    top = sequence.submission.task.prompt_logprobs or 0
    sequence.prompt_logprobs += sampled.logprobs(rows, top)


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
