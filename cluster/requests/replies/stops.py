"""Stop strings over streamed text."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

# No text holds a surrogate, so one can stand for a hidden token until the text is passed on.
_STAND_INS = range(0xD800, 0xE000)


class StopScanner:
    """Passes text on, but for a tail that may turn out to start a stop string.

    `may_end_after`, if given, says whether the reply may end after some text not yet passed on.
    """

    def __init__(
        self,
        stops: Sequence[str],
        include_stop: bool,
        may_end_after: Callable[[str], bool] | None = None,
    ) -> None:
        self._given = self._with_stand_ins = stops
        self._stops = sorted(stops)
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._include = include_stop
        self._may_end_after = may_end_after
        self._stand_ins: dict[str, str] = {}  # by the hidden token's text
        self._held = ""
        self._tried: set[int] = set()  # the places in `_held` at which the reply may not end
        self.matched: str | None = None

    @property
    def held(self) -> str:
        """The text that has not been passed on."""
        return self._shown(self._held)

    def stand_in(self, hidden_text: str) -> str:
        """What to feed for a hidden token: a character that a stop string may match, or nothing."""
        if hidden_text not in self._stand_ins:
            named = any(hidden_text in stop for stop in self._given)
            if not named or len(self._stand_ins) == len(_STAND_INS):
                return ""
            char = self._stand_ins[hidden_text] = chr(_STAND_INS[len(self._stand_ins)])
            self._with_stand_ins = [s.replace(hidden_text, char) for s in self._with_stand_ins]
            self._stops = sorted({*self._given, *self._with_stand_ins})
            self._first_chars = frozenset(stop[0] for stop in self._stops)
        return self._stand_ins[hidden_text]

    def feed(self, new_text: str, armed: bool = True) -> str:
        """The text that is now safe to show. Stop strings that end while not `armed` are text."""
        if not self._held and self._first_chars.isdisjoint(new_text):
            return self._shown(new_text)
        text = self._held + new_text
        # The match that ends first wins, so the result does not depend on token boundaries.
        for end, start in sorted(self._matches(text)) if armed else ():
            if (cut := end if self._include else start) in self._tried:
                continue
            self._tried.add(cut)
            stop = text[start:end].translate({ord(c): s for s, c in self._stand_ins.items()})
            shown = self._shown(text[:start]) + (stop if self._include else "")
            if self._may_end_after is None or self._may_end_after(shown):
                self._held, self.matched = "", stop
                return shown
        safe = self._partial_match_start(text)
        self._held = text[safe:]
        if self._tried:
            self._tried = {cut - safe for cut in self._tried if safe <= cut < len(text)}
        return self._shown(text[:safe])

    def _shown(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._stand_ins else text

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

    def _matches(self, text: str) -> Iterator[tuple[int, int]]:
        """The end and the start of each stop string that ends in the text after `_held`."""
        for stop in self._stops:
            start = max(0, len(self._held) - len(stop) + 1) - 1
            while (start := text.find(stop, start + 1)) >= 0:
                yield start + len(stop), start
