"""A thought's budget: once it is spent, only the tokens that close the thought are allowed.

The mask is a function of the tokens so far, so preemption, failover, drafts and audits all get
the same one. Markers are looked for in bytes, since a model may spell one in several ways.
"""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from lockstep.protos.sequences import Submission, TokenSampling
from lockstep.workers.engine.sampling.grammar import Grammar, GrammarCompiler, Mask
from lockstep.workers.engine.sampling.rules import check_token


class _Place(NamedTuple):
    """Where a reply is in its thought. Once that is over, or cannot begin, there is no place."""

    has_begun: bool
    tail: bytes = b""  # the latest text, which may be the start of a marker
    spent: int = 0
    closed_by: tuple[int, ...] = ()  # the tokens of a closing so far
    has_ended: bool = False  # the closing's marker is written, though the closing may go on


class BoundedThought:
    """Stands where a `Grammar` would, around the sequence's own if it has one."""

    def __init__(
        self, compiler: GrammarCompiler, submission: Submission, grammar: Grammar | None
    ) -> None:
        task = submission.task
        assert isinstance(task, TokenSampling) and task.thought_tokens is not None
        self._compiler = compiler
        self._grammar = grammar
        self._budget = task.thought_tokens
        self._opening = task.thought_opening.encode()
        self._endings = [ending.encode() for ending in task.thought_endings]
        self._longest = max(map(len, self._endings))
        self._closings = task.thought_closings
        self._consumed = len(submission.prompt.ids)
        self._place: _Place | None = _Place(has_begun=not self._opening)

    def ready(self) -> bool:
        """Whether `masks` can answer at once."""
        has_grammar = self._grammar is None or self._grammar.ready()
        return self._compiler.tokenizer.done() and has_grammar

    def cancel(self) -> None:
        """Skip the grammar's compilation, if it has not begun."""
        if self._grammar is not None:
            self._grammar.cancel()

    def masks(self, tokens: "array[int]", draft: tuple[int, ...]) -> list[Mask]:
        """As `Grammar.masks`."""
        masks: list[Mask] = [(None, False)] * (len(draft) + 1)
        if self._grammar is not None:
            masks = self._grammar.masks(tokens, draft)
        if self._place is None:
            return masks
        spell = self._compiler.tokenizer.result().decode_bytes
        place: _Place | None = self._place
        for token in tokens[self._consumed :]:
            place = place and self._after(place, token, spell)
        self._place, self._consumed = place, len(tokens)
        for depth, (bits, must_stop) in enumerate(masks):
            if depth:
                place = place and self._after(place, draft[depth - 1], spell)
            if place and place.has_begun and place.spent >= self._budget:
                masks[depth] = self._closing_bits(place.closed_by, bits), must_stop
        return masks

    def _after(
        self, place: _Place, token: int, spell: Callable[[list[int]], bytes]
    ) -> _Place | None:
        text = place.tail + spell([token])
        if not place.has_begun:
            text = text.lstrip()
            if text.startswith(self._opening):
                return _Place(has_begun=True)
            return _Place(False, text) if self._opening.startswith(text) else None
        has_ended = place.has_ended or any(ending in text for ending in self._endings)
        closed_by = (*place.closed_by, token) if place.spent >= self._budget else ()
        if closed_by in self._closings:
            return None
        if not self._next_after(closed_by):
            closed_by = ()  # the grammar would not have a closing here
        if has_ended and not closed_by:
            return None
        return _Place(True, text[-self._longest :], place.spent + 1, closed_by, has_ended)

    def _next_after(self, begun: tuple[int, ...]) -> list[int]:
        count = len(begun)
        return [c[count] for c in self._closings if len(c) > count and c[:count] == begun]

    def _closing_bits(self, begun: tuple[int, ...], allowed: bytes | None) -> bytes | None:
        """Where the grammar allows no closing, as inside a character, the thought goes on."""
        bits = bytearray(self._compiler.mask_bytes)
        for token in self._next_after(begun):
            check_token(token, 8 * len(bits))
            byte, bit = divmod(token, 8)
            bits[byte] |= 1 << bit & (allowed[byte] if allowed else 0xFF)
        return bytes(bits) if bits.count(0) < len(bits) else allowed
