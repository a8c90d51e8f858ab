"""Penalties, bias and bans: what a sequence's options and history do to its logits."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from lockstep.protos.errors import GenerationError
from lockstep.protos.tokens.sequences import Submission, TokenSampling


@dataclass(slots=True)
class Edits:
    """The columns of `LogitEdits`, for one row or several."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    bias: "array[float]" = field(default_factory=lambda: array("f"))
    repetition: "array[float]" = field(default_factory=lambda: array("f"))
    penalty: "array[float]" = field(default_factory=lambda: array("f"))

    def extend(self, other: "Edits") -> None:
        self.token_ids += other.token_ids
        self.bias += other.bias
        self.repetition += other.repetition
        self.penalty += other.penalty


class FixedOptions(NamedTuple):
    """The options whose effect is known before the first token."""

    logit_bias: tuple[tuple[int, float], ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    repetition_penalty: float = 1.0
    penalized_prompt: tuple[int, ...] = ()

    @staticmethod
    def of(sampling: TokenSampling, prompt_ids: tuple[int, ...]) -> "FixedOptions | None":
        """Those of a submission, if it sets any."""
        lists = (sampling.logit_bias, sampling.bad_words, sampling.allowed_token_ids)
        if sampling.repetition_penalty != 1:
            return FixedOptions(*lists, sampling.repetition_penalty, prompt_ids)
        return None if lists == ((), (), None) else FixedOptions(*lists)


class _Tables(NamedTuple):
    edits: Edits
    slots: dict[int, int]  # a token's place in `edits`; those of the prompt come first
    prompt_slots: int
    bad_endings: dict[int, list[tuple[int, ...]]]  # by their last token but one
    allowed_bits: bytes | None


_NO_TABLES = _Tables(Edits(), {}, 0, {}, None)


class FixedRules:
    """What sequences with equal `FixedOptions` share. It is built when the first one samples."""

    def __init__(self, options: FixedOptions, vocab_size: int) -> None:
        self.options = options
        self._vocab_size = vocab_size

    @cached_property
    def tables(self) -> _Tables:
        """Nothing changes them once they are built."""
        options, biases = self.options, dict(self.options.logit_bias)
        bad_endings: dict[int, list[tuple[int, ...]]] = {}
        for word in options.bad_words:
            if len(word) == 1:
                biases[word[0]] = -math.inf
            else:
                bad_endings.setdefault(word[-2], []).append(word)
        in_prompt = dict.fromkeys(options.penalized_prompt, 0.0)
        biases = in_prompt | biases
        for token in (min(biases), max(biases)) if biases else ():
            check_token(token, self._vocab_size)
        repetition = array("f", [options.repetition_penalty]) * len(in_prompt)
        repetition += array("f", [1.0]) * (len(biases) - len(in_prompt))
        penalty = array("f", [0.0]) * len(biases)
        edits = Edits(array("i", biases), array("f", biases.values()), repetition, penalty)
        allowed = options.allowed_token_ids
        bits = None if allowed is None else _bits(allowed, self._vocab_size)
        return _Tables(edits, dict(zip(biases, count())), len(in_prompt), bad_endings, bits)


class Rules:
    """One sequence's logit edits: the fixed ones, and its own, kept up to date a token at a time.

    They depend only on the tokens so far, so a new attempt rebuilds them by replay.
    """

    def __init__(
        self,
        submission: Submission,
        fixed: FixedRules | None,
        vocab_size: int,
        eos_ids: tuple[int, ...],
    ) -> None:
        assert isinstance(submission.task, TokenSampling)
        self._sampling = sampling = submission.task
        self._vocab_size = vocab_size
        self._counted = len(submission.prompt.ids)
        self._min_len = self._counted + sampling.min_tokens
        self._stop_ids = (*eos_ids, *sampling.stop_token_ids)
        self._fixed = tables = fixed.tables if fixed else _NO_TABLES
        self._added = Edits()  # for tokens that have no fixed edit
        self._changed = Edits()  # for those that have one; its ids are their fixed slots
        self._slots: dict[int, int] = {}  # a token's place in one of those two
        self._counts: Counter[int] = Counter()  # in the output
        repeats = sampling.repetition_penalty != 1
        self._penalizes = bool(repeats or sampling.presence_penalty or sampling.frequency_penalty)
        self.allowed_bits = tables.allowed_bits
        self.edits_logits = bool(
            self._penalizes or tables.slots or tables.bad_endings or sampling.min_tokens
        )

    def write(
        self, tokens: "array[int]", draft: tuple[int, ...], must_stop: bool, out: Edits
    ) -> None:
        """Add the edits of the row that follows `tokens` and then `draft`.

        `must_stop` says that the grammar is complete, which outranks `min_tokens`.
        """
        if self._penalizes:
            for token in (*tokens[self._counted :], *draft):
                self._count(token, 1)
            self._counted = len(tokens)
        banned = self._bad_tokens(tokens, draft) if self._fixed.bad_endings else []
        if len(tokens) + len(draft) < self._min_len and not must_stop:
            banned += self._stop_ids
        start, places = len(out.bias), list(map(self._place, banned))
        if self._fixed.slots:
            out.extend(self._fixed.edits)
        out.extend(self._added)
        if self._changed.token_ids:
            changed = np.frombuffer(self._changed.token_ids, np.int32)
            np.frombuffer(out.repetition, np.float32)[start:].put(changed, self._changed.repetition)
            np.frombuffer(out.penalty, np.float32)[start:].put(changed, self._changed.penalty)
        for place in places:
            out.bias[start + place] = -math.inf
        if self._penalizes:
            for token in draft:
                self._count(token, -1)

    def _bad_tokens(self, tokens: "array[int]", draft: tuple[int, ...]) -> list[int]:
        words = self._fixed.bad_endings.get((draft or tokens)[-1], ())
        return [w[-1] for w in words if (*tokens[-len(w) :], *draft)[1 - len(w) :] == w[:-1]]

    def _count(self, token: int, change: int) -> None:
        sampling, fixed_slot = self._sampling, self._fixed.slots.get(token)
        self._counts[token] = times = self._counts[token] + change
        if fixed_slot is None:
            edits, slot, seen = self._added, self._slot(token, self._added, token), times > 0
        else:
            edits, slot = self._changed, self._slot(token, self._changed, fixed_slot)
            seen = times > 0 or fixed_slot < self._fixed.prompt_slots
        edits.repetition[slot] = sampling.repetition_penalty if seen else 1.0
        edits.penalty[slot] = (
            sampling.presence_penalty + sampling.frequency_penalty * times if times else 0.0
        )

    def _place(self, token: int) -> int:
        """Where a token's edit is among those that `write` gives."""
        if (slot := self._fixed.slots.get(token)) is not None:
            return slot
        return len(self._fixed.slots) + self._slot(token, self._added, token)

    def _slot(self, token: int, edits: Edits, entry_id: int) -> int:
        if (slot := self._slots.get(token)) is None:
            check_token(token, self._vocab_size)
            self._slots[token] = slot = len(edits.token_ids)
            edits.token_ids.append(entry_id)
            edits.bias.append(0.0)
            edits.repetition.append(1.0)
            edits.penalty.append(0.0)
        return slot


def check_token(token: int, vocab_size: int) -> None:
    """Fail one sequence for an id that would make the sampler fail its whole batch."""
    if not 0 <= token < vocab_size:
        raise GenerationError(f"token {token} is outside the vocabulary of {vocab_size}")


def _bits(token_ids: Iterable[int], vocab_size: int) -> bytes:
    allowed = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    allowed[list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").tobytes()
