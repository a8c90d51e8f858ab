"""A thought's budget: once it is spent, only the tokens that close the thought are allowed.

The mask is a function of the tokens so far, so preemption, failover, drafts and audits all get
the same one. Markers are looked for in bytes, since a model may spell one in several ways.
"""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.engine.sampling.grammar import Grammar, GrammarCompiler, Mask
from lockstep.workers.engine.sampling.rules import check_token

_Spell = Callable[[list[int]], bytes]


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
                closing = self._closing_bits(tokens, draft[:depth], place.closed_by, spell)
                masks[depth] = closing or bits, must_stop
        return masks

    def _after(self, place: _Place, token: int, spell: _Spell) -> _Place | None:
        text = place.tail + spell([token])
        if not place.has_begun:
            text = text.lstrip()
            if text.startswith(self._opening):
                return _Place(has_begun=True)
            return _Place(False, text) if self._opening.startswith(text) else None
        has_ended = place.has_ended or self._has_ending(text)
        closed_by = (*place.closed_by, token) if place.spent >= self._budget else ()
        if closed_by in self._closings:
            return None
        if not self._going_on_from(closed_by):
            closed_by = ()  # the grammar would not have a closing here
        if has_ended and not closed_by:
            return None
        return _Place(True, text[-self._longest :], place.spent + 1, closed_by, has_ended)

    def _going_on_from(self, begun: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [c for c in self._closings if len(c) > len(begun) and c[: len(begun)] == begun]

    def _closing_bits(
        self, tokens: "array[int]", draft: tuple[int, ...], begun: tuple[int, ...], spell: _Spell
    ) -> bytes | None:
        """The next token of each closing that the grammar allows as far as its marker.

        Where it allows none, as inside a character or a call, the thought goes on.
        """
        bits = bytearray(self._compiler.mask_bytes)
        for closing in self._going_on_from(begun):
            check_token(max(closing), 8 * len(bits))
            stop = len(begun) + 1
            while stop < len(closing) and not self._has_ending(spell([*closing[:stop]])):
                stop += 1
            if self._allows(tokens, draft, closing[len(begun) : stop]):
                byte, bit = divmod(closing[len(begun)], 8)
                bits[byte] |= 1 << bit
        return bytes(bits) if bits.count(0) < len(bits) else None

    def _has_ending(self, text: bytes) -> bool:
        return any(ending in text for ending in self._endings)

    def _allows(self, tokens: "array[int]", draft: tuple[int, ...], more: tuple[int, ...]) -> bool:
        if self._grammar is None:
            return True
        masks = self._grammar.masks(tokens, draft + more[:-1])[len(draft) :]
        each = zip(more, masks, strict=True)
        return all(bits and bits[token // 8] >> token % 8 & 1 for token, (bits, _) in each)
