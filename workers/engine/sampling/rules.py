"""Penalties, bias and bans: what a sequence's options and history do to its logits."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from lockstep.protos.errors import GenerationError
from lockstep.protos.sequences import Submission, TokenSampling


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


class Rules:
    """One sequence's logit edits, kept up to date a token at a time.

    They depend only on the tokens so far, so a new attempt rebuilds them by replay.
    """

    def __init__(self, submission: Submission, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        assert isinstance(submission.task, TokenSampling)
        self._sampling = sampling = submission.task
        self._vocab_size = vocab_size
        self._counted = len(submission.prompt.ids)
        self._min_len = self._counted + sampling.min_tokens
        self._stop_ids = (*eos_ids, *sampling.stop_token_ids)
        self._edits = Edits()
        self._slots: dict[int, int] = {}  # a token's place in `_edits`
        self._counts: Counter[int] = Counter()  # in the output
        self._bad_endings: dict[int, list[tuple[int, ...]]] = {}  # by their last token but one
        repeats = sampling.repetition_penalty != 1
        self._penalizes = bool(repeats or sampling.presence_penalty or sampling.frequency_penalty)
        self._in_prompt = frozenset(submission.prompt.ids if repeats else ())
        for token in self._in_prompt:
            self._count(token, 0)
        for token, bias in sampling.logit_bias:
            self._edits.bias[self._slot(token)] = bias
        for word in sampling.bad_words:
            if len(word) == 1:
                self._edits.bias[self._slot(word[0])] = -math.inf
            else:
                self._bad_endings.setdefault(word[-2], []).append(word)
        allowed = sampling.allowed_token_ids
        self.allowed_bits = None if allowed is None else _bits(allowed, vocab_size)
        self.edits_logits = bool(
            self._penalizes or self._slots or self._bad_endings or sampling.min_tokens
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
        banned = self._bad_tokens(tokens, draft) if self._bad_endings else []
        if len(tokens) + len(draft) < self._min_len and not must_stop:
            banned += self._stop_ids
        places = [len(out.bias) + self._slot(token) for token in banned]
        out.extend(self._edits)
        for place in places:
            out.bias[place] = -math.inf
        if self._penalizes:
            for token in draft:
                self._count(token, -1)

    def _bad_tokens(self, tokens: "array[int]", draft: tuple[int, ...]) -> list[int]:
        words = self._bad_endings.get((draft or tokens)[-1], ())
        return [w[-1] for w in words if (*tokens[-len(w) :], *draft)[1 - len(w) :] == w[:-1]]

    def _count(self, token: int, change: int) -> None:
        sampling, slot = self._sampling, self._slot(token)
        self._counts[token] = count = self._counts[token] + change
        seen = count or token in self._in_prompt
        self._edits.repetition[slot] = sampling.repetition_penalty if seen else 1.0
        self._edits.penalty[slot] = (
            sampling.presence_penalty + sampling.frequency_penalty * count if count else 0.0
        )

    def _slot(self, token: int) -> int:
        if (slot := self._slots.get(token)) is None:
            check_token(token, self._vocab_size)
            self._slots[token] = slot = len(self._slots)
            self._edits.token_ids.append(token)
            self._edits.bias.append(0.0)
            self._edits.repetition.append(1.0)
            self._edits.penalty.append(0.0)
        return slot


def check_token(token: int, vocab_size: int) -> None:
    """Fail one sequence for an id that would make the sampler fail its whole batch."""
    if not 0 <= token < vocab_size:
        raise GenerationError(f"token {token} is outside the vocabulary of {vocab_size}")


def _bits(token_ids: Iterable[int], vocab_size: int) -> bytes:
    allowed = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    allowed[list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").tobytes()
