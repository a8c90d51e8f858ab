"""Stop strings over streamed text."""

from bisect import bisect_right
from collections.abc import Sequence


class StopScanner:
    """Passes text on, but for a tail that may turn out to start a stop string."""

    __slots__ = ("_first_chars", "_include", "_stops", "held", "matched")

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = sorted(stops)
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._include = include_stop
        self.held = ""
        self.matched: str | None = None

    def feed(self, new_text: str, armed: bool = True) -> str:
        """The text that is now safe to show. Stop strings that end while not `armed` are text."""
        if not self.held and self._first_chars.isdisjoint(new_text):
            return new_text
        text = self.held + new_text
        if armed and (match := self._first_match(text)) is not None:
            end, start = match
            self.held, self.matched = "", text[start:end]
            return text[: end if self._include else start]
        safe = self._partial_match_start(text)
        self.held = text[safe:]
        return text[:safe]

    def _partial_match_start(self, text: str) -> int:
        """Where the longest tail that could grow into a stop string begins.

        What lies before it is passed on, so each character is ruled out once, however long and
        alike the stop strings are.
        """
        stops = self._stops
        for at, char in enumerate(text):
            if char in self._first_chars:
                # In sorted order, the strings that go on from a text come right after it.
                after = bisect_right(stops, tail := text[at:])
                if after < len(stops) and stops[after].startswith(tail):
                    return at
        return len(text)

    def _first_match(self, text: str) -> tuple[int, int] | None:
        # The match that ends first wins, so the result does not depend on token boundaries.
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, len(self.held) - len(stop) + 1))) >= 0
        ]
        return min(matches, default=None)
