"""Stop strings over streamed text."""

from collections.abc import Sequence


def partial_match_start(text: str, phrases: Sequence[str], start: int = 0) -> int:
    """Where the longest tail of `text[start:]` that could grow into a phrase begins."""
    earliest = len(text)
    for phrase in phrases:
        at = text.find(phrase[0], max(start, len(text) - len(phrase) + 1), earliest)
        while at >= 0 and not phrase.startswith(text[at:]):
            at = text.find(phrase[0], at + 1, earliest)
        if at >= 0:
            earliest = at
    return earliest


class StopScanner:
    """Passes text on, but for a tail that may turn out to start a stop string."""

    __slots__ = ("_first_chars", "_include", "_stops", "held", "matched")

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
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
        safe = partial_match_start(text, self._stops)
        self.held = text[safe:]
        return text[:safe]

    def _first_match(self, text: str) -> tuple[int, int] | None:
        # The match that ends first wins, so the result does not depend on token boundaries.
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, len(self.held) - len(stop) + 1))) >= 0
        ]
        return min(matches, default=None)
