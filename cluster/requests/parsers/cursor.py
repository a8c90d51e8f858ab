"""A cursor over text that is still arriving.

Parsers are generators that read as if the text were whole, and `yield` where they need more. None
can see how the text was chunked, so a streamed reply always adds up to the unstreamed one.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar, cast

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_STRING_STOP = re.compile(r'["\\]')
_STRUCTURE = re.compile(r'["{}\[\]]')


def drop(_text: str) -> None:
    """A sink for markup, and for text that is being recorded."""


def read_whole(text: str, read: Callable[["Cursor"], Reading[T]]) -> T:
    """What a reader makes of a text that has all arrived."""
    cursor = Cursor()
    cursor.feed(text)
    cursor.ended = True
    try:
        next(read(cursor))
    except StopIteration as done:
        return cast(T, done.value)
    raise AssertionError("a reader waited for more of a text that had ended")


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


class Cursor:
    """The unread text, and perhaps a record of what was read since `record` was called."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._recorded: list[str] | None = None
        self._fed = 0
        self.ended = False
        self.cut_short = False  # it ended before the model did

    @property
    def position(self) -> int:
        """How many characters have been read."""
        return self._fed - len(self._text) + self._at

    def feed(self, text: str) -> None:
        self._fed += len(text)
        self._text = self._text[self._at :] + text
        self._at = 0

    def put_back(self, text: str) -> None:
        """Unread `text`, which is what was read last. Nothing may be recording."""
        if len(text) <= self._at:  # copying the rest each time would take quadratic time
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def record(self, before: str = "") -> None:
        """Keep `before` and what is read from here on, in case it turns out to be plain text."""
        self._recorded = [before]

    def recorded(self) -> str:
        """Stop recording, and return the record."""
        pieces, self._recorded = self._recorded, None
        return "".join(pieces or ())

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def take(self, literal: str) -> Reading[bool]:
        """Read `literal` if it comes next."""
        if found := (yield from self.sees(literal)):
            self._advance(self._at + len(literal))
        return found

    def take_any(self, literals: Iterable[str]) -> Reading[str]:
        """Read the first of `literals` that comes next. "" if none does."""
        for literal in literals:
            if (yield from self.take(literal)):
                return literal
        return ""

    def characters(self, count: int) -> Reading[str]:
        """Read this many characters, or all that there are."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._advance(min(self._at + count, len(self._text)))

    def run_of(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Read the longest run of the characters that `pattern` repeats."""
        pieces = []
        while (yield from self.peek()):
            match = pattern.match(self._text, self._at)
            if match is None or not match[0]:
                break
            pieces.append(self._advance(match.end()))
        return "".join(pieces)

    def space(self) -> Reading[str]:
        """Read any whitespace."""
        return (yield from self.run_of(_SPACE))

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text to `sink` up to the first of `markers`, and read that. "" if none comes."""
        pattern = _any_of(markers)
        while not (found := pattern.search(self._text, self._at)):
            if self.ended:
                sink(self._advance(len(self._text)))
                return ""
            sink(self._advance(min(map(self._partial_match_start, markers))))
            yield
        sink(self._advance(found.start()))
        return self._advance(found.end())

    def rest(self, sink: Sink) -> Reading[None]:
        """Pass all remaining text to `sink`."""
        while (yield from self.peek()):
            sink(self._advance(len(self._text)))

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Pass one JSON value to `sink` as it comes. False if there is none, or it is cut short.

        Only strings and brackets are followed, so a closing tag inside a string is just text.
        """
        if (yield from self.peek()) not in ('"', "{", "["):
            sink(scalar := (yield from self.run_of(_SCALAR)))
            return bool(scalar)
        depth = 0
        while char := (yield from self._through(_STRUCTURE, sink)):
            if char != '"':
                depth += 1 if char in "{[" else -1
            elif not (yield from self._string_tail(sink)):
                return False
            if depth == 0:
                return True
        return False

    def _partial_match_start(self, marker: str) -> int:
        """Where the longest unread tail that could grow into `marker` begins."""
        text = self._text
        at = text.find(marker[0], max(self._at, len(text) - len(marker) + 1))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        return len(text) if at < 0 else at

    def _string_tail(self, sink: Sink) -> Reading[bool]:
        while (char := (yield from self._through(_STRING_STOP, sink))) == "\\":
            if (yield from self.peek()):
                sink(self._advance(self._at + 1))
        return char == '"'

    def _through(self, pattern: re.Pattern[str], sink: Sink) -> Reading[str]:
        while (yield from self.peek()):
            match = pattern.search(self._text, self._at)
            sink(self._advance(match.end() if match else len(self._text)))
            if match:
                return match[0]
        return ""

    def _advance(self, to: int) -> str:
        text, self._at = self._text[self._at : to], to
        if self._recorded is not None:
            self._recorded.append(text)
        return text
