"""Tells the sampler how to pick from, or score, each logit row of a plan."""

import logging
from array import array
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lockstep.kernels.inputs import LogitEdits, SamplingInputs, ScoreMode, TokenMasks
from lockstep.protos.errors import GenerationError, LockstepError
from lockstep.protos.tokens.sequences import Scoring, TokenSampling
from lockstep.workers.engine.sampling.randomness import uniform
from lockstep.workers.engine.sampling.rules import Edits, Rules, check_token
from lockstep.workers.engine.step.marks import Replay
from lockstep.workers.engine.step.plan import Plan, Work, int32s
from lockstep.workers.engine.step.sequence import Sequence

logger = logging.getLogger(__name__)

# temperature, top_p, min_p, uniform, top_k, forced_id, num_logprobs
Row = tuple[float, float, float, float, int, int, int]
GREEDY_ROW: Row = (0.0, 1.0, 0.0, 0.0, 0, -1, -1)
_UNUSED_ROW: Row = (0.0, 1.0, 0.0, 0.0, 0, 0, -1)
_SCORED = (TokenSampling, Scoring)
_SCORE_MODES = {
    "raw_logits": ScoreMode.LOGITS,
    "processed_logprobs": ScoreMode.PROCESSED,
    "processed_logits": ScoreMode.PROCESSED | ScoreMode.LOGITS,
}


class TokenRange(NamedTuple):
    """What the engine knows of a model's tokens."""

    size: int
    eos_ids: tuple[int, ...]


def pick_row(sequence: Sequence, position: int, logprobs: int | None = None) -> Row:
    """The row that picks the token at `position`."""
    s = sequence.sampling
    assert s is not None
    point = uniform(sequence.random_key, position) if s.temperature else 0.0
    return s.temperature, s.top_p, s.min_p, point, s.top_k, -1, -1 if logprobs is None else logprobs


def pack_rows(
    rows: list[Row], edits: LogitEdits | None = None, masks: TokenMasks | None = None
) -> SamplingInputs:
    """Turn rows into columns."""
    columns = np.array(rows, np.float64).T
    temperature, top_p, min_p = columns[:3].astype(np.float32, order="C")
    top_k, forced_ids, num_logprobs = np.minimum(columns[4:], 2**31 - 1).astype(np.int32, order="C")
    return SamplingInputs(
        temperature, top_k, top_p, min_p, columns[3].copy(), forced_ids, num_logprobs, edits, masks
    )


class SamplingBatch:
    """The logit rows of one plan, and the sequences whose rows could not be made."""

    def __init__(self, plan: Plan, vocabulary: TokenRange) -> None:
        self.rows: list[Row] = []
        self.failures: list[tuple[Sequence, LockstepError]] = []
        self._vocabulary = vocabulary
        self._edits: Edits | None = None  # most steps have none
        self._edit_counts: dict[int, int] = {}  # by row
        self._masks: dict[int, bytes] = {}  # by row
        self._named_ids: dict[int, tuple[int, ...]] = {}  # by row
        self._modes: dict[int, int] = {}  # by row
        for work in plan:
            end = len(self.rows) + work.logit_rows
            try:
                if not work.sequence.done:
                    self._add(work)
                    self._note_mode(work, end)
            except Exception as error:
                self.failures.append((work.sequence, as_request_error(error)))
            if len(self.rows) < end:
                self.rows += [_UNUSED_ROW] * (end - len(self.rows))

    def inputs(self) -> SamplingInputs:
        """The sampler's arrays, for a batch that has rows."""
        inputs = pack_rows(self.rows, self._packed_edits(), self._packed_masks())
        if self._modes:
            modes = np.zeros(len(self.rows), np.int32)
            modes[list(self._modes)] = list(self._modes.values())
            inputs = replace(inputs, modes=modes)
        return replace(inputs, named_ids=self._named_ids) if self._named_ids else inputs

    def _note_mode(self, work: Work, end: int) -> None:
        task = work.sequence.submission.task
        if isinstance(task, _SCORED) and (mode := _SCORE_MODES.get(task.logprobs_mode)):
            self._modes |= dict.fromkeys(range(end - work.logit_rows, end), mode)

    def _add(self, work: Work) -> None:
        sequence = work.sequence
        if sequence.replay:
            self._add_replayed(work, sequence.replay)
            return
        if work.scores:
            end = work.stop - work.picks + 1
            self._score(sequence, end - work.scores, end)
        if work.picks:
            self._pick(sequence, sequence.tokens, work.stop, work.draft)

    def _add_replayed(self, work: Work, replay: Replay) -> None:
        """Each position of the reply gets the row that it had when the reply was generated."""
        sequence, first, end = work.sequence, work.stop - work.logit_rows + 1, work.stop + 1
        self._score(sequence, first, min(end, replay.start))
        for position in range(max(first, replay.start), end):
            replay.seen += sequence.tokens[len(replay.seen) : position]
            self._pick(sequence, replay.seen, position, ())

    def _score(self, sequence: Sequence, start: int, stop: int) -> None:
        count = min(sequence.submission.task.prompt_logprobs or 0, self._vocabulary.size)
        for token in sequence.tokens[start:stop]:
            check_token(token, self._vocabulary.size)
            self.rows.append((0.0, 1.0, 0.0, 0.0, 0, token, count))

    def _pick(
        self, sequence: Sequence, tokens: "array[int]", first: int, draft: tuple[int, ...]
    ) -> None:
        """Add the row for position `first`, after `tokens`, and one after each draft token."""
        if (sampling := sequence.sampling) is None:
            return
        if sequence.rules is None:
            sequence.rules = Rules(sequence.submission, sequence.fixed_rules, *self._vocabulary)
        rules = sequence.rules
        if rules.edits_logits or rules.allowed_bits or sequence.grammar:
            self._constrain(sequence, rules, tokens, draft)
        logprobs = sampling.logprobs and min(sampling.logprobs, self._vocabulary.size)
        if sequence.marker:
            logprobs = sequence.marker.top
        for position in range(first, first + len(draft) + 1):
            if sampling.logprob_token_ids:
                check_token(sampling.logprob_token_ids[-1], self._vocabulary.size)
                self._named_ids[len(self.rows)] = sampling.logprob_token_ids
            self.rows.append(pick_row(sequence, position, logprobs))

    def _constrain(
        self, sequence: Sequence, rules: Rules, tokens: "array[int]", draft: tuple[int, ...]
    ) -> None:
        masks = sequence.grammar.masks(tokens, draft) if sequence.grammar else None
        for depth in range(len(draft) + 1):
            row = len(self.rows) + depth
            bits, must_stop = masks[depth] if masks else (None, False)
            if bits and rules.allowed_bits:
                both = np.frombuffer(bits, np.int32) & np.frombuffer(rules.allowed_bits, np.int32)
                bits = both.tobytes()
            if bits := bits or rules.allowed_bits:
                self._masks[row] = bits
            if rules.edits_logits:
                self._edits = self._edits or Edits()
                before = len(self._edits.bias)
                rules.write(tokens, draft[:depth], must_stop, self._edits)
                self._edit_counts[row] = len(self._edits.bias) - before

    def _packed_edits(self) -> LogitEdits | None:
        if not (self._edits and self._edits.token_ids):
            return None
        counts = np.zeros(len(self.rows) + 1, np.int32)
        counts[1:][list(self._edit_counts)] = list(self._edit_counts.values())
        return LogitEdits(
            starts=counts.cumsum(dtype=np.int32),
            token_ids=int32s(self._edits.token_ids),
            bias=np.frombuffer(self._edits.bias, np.float32),
            repetition=np.frombuffer(self._edits.repetition, np.float32),
            penalty=np.frombuffer(self._edits.penalty, np.float32),
        )

    def _packed_masks(self) -> TokenMasks | None:
        if not self._masks:
            return None
        index = np.full(len(self.rows), -1, np.int32)
        index[list(self._masks)] = range(len(self._masks))
        bits = np.frombuffer(bytearray().join(self._masks.values()), np.int32)
        return TokenMasks(index, bits.reshape(len(self._masks), -1))


def as_request_error(error: Exception) -> LockstepError:
    """What a sequence's owner is told when its work raises."""
    if isinstance(error, LockstepError):
        return error.with_traceback(None)
    logger.error("A sequence failed inside the engine", exc_info=error)
    return GenerationError(f"the engine failed on this request: {type(error).__name__}: {error}")
