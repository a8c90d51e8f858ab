"""Where parsers put what they find."""

import secrets
import string
from collections.abc import Container

from lockstep.cluster.requests.parsers.cursor import Cursor, Reading
from lockstep.cluster.requests.parsers.literals import string_tail
from lockstep.protos.text.requests import ChoiceDelta, ToolCallDelta

# Templates know only functions, so a custom tool is shown as one with this single string argument.
CUSTOM_KEY = "input"

_ID_ALPHABET = string.ascii_letters + string.digits


class ParsedOutput:
    """Collects pieces until they are moved into a delta."""

    def __init__(self, max_calls: int | None, short_ids: bool, custom: Container[str]) -> None:
        self.num_calls = 0
        self.thought_spans: list[tuple[int, int]] = []  # the characters between a thought's markers
        self._max_calls = max_calls
        self._short_ids = short_ids
        self._custom = custom
        self._dropping = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[ToolCallDelta, list[str]]] = []
        # These read a custom tool's input out of its call's JSON.
        self._wrapped: tuple[Cursor, Reading[None]] | None = None

    def content(self, text: str) -> None:
        self._content.append(text)

    def reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def begin_call(self, name: str) -> None:
        self._dropping = self.num_calls == self._max_calls
        if self._dropping:
            return
        if name in self._custom:
            cursor = Cursor()
            self._wrapped = cursor, self._unwrap(cursor)
        call = ToolCallDelta(self.num_calls, self._new_id(), name, custom=name in self._custom)
        self._calls.append((call, []))
        self.num_calls += 1

    def arguments(self, text: str) -> None:
        """Take a piece of the JSON of the latest call's arguments."""
        if self._wrapped is not None:
            cursor, steps = self._wrapped
            cursor.feed(text)
            next(steps, None)
        elif not self._dropping:
            self._add(text)

    def end_call(self, whole: bool) -> None:
        """The latest call's arguments have ended, or if not `whole` have broken off."""
        if self._wrapped is not None:
            cursor, steps = self._wrapped
            cursor.ended = True
            next(steps, None)
            if whole:
                self._piece()[0].complete = True
            self._wrapped = None

    def move_into(self, delta: ChoiceDelta) -> None:
        delta.text, delta.reasoning = "".join(self._content), "".join(self._reasoning)
        for call, pieces in self._calls:
            call.arguments = "".join(pieces)
        delta.tool_calls = [call for call, _ in self._calls]
        self._content, self._reasoning, self._calls = [], [], []

    def _add(self, text: str) -> None:
        if text:
            self._piece()[1].append(text)

    def _piece(self) -> tuple[ToolCallDelta, list[str]]:
        if not self._calls:
            piece = ToolCallDelta(self.num_calls - 1, custom=self._wrapped is not None)
            self._calls.append((piece, []))
        return self._calls[-1]

    def _unwrap(self, cursor: Cursor) -> Reading[None]:
        """What a model writes in place of the one argument is the input, as it stands."""
        cursor.record()
        for literal in ("{", f'"{CUSTOM_KEY}"', ":", '"'):
            yield from cursor.space()
            if not (yield from cursor.take(literal)):
                self._add(cursor.recorded())
                yield from cursor.rest(self._add)
                return
        cursor.recorded()
        yield from string_tail(cursor, self._add, '"')
        yield from cursor.space()
        yield from cursor.take("}")
        yield from cursor.space()
        yield from cursor.rest(self.content)  # further arguments have no other place

    def _new_id(self) -> str:
        if self._short_ids:
            return "".join(secrets.choice(_ID_ALPHABET) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"
