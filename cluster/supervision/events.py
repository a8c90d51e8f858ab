"""The supervisor's recent events, which drivers follow by long poll."""

import asyncio
import contextlib
import logging
from collections import deque

from lockstep.cluster.supervision.messages import Event, LogLine

# With nobody following, as when detached, older log lines are dropped. Ray's files keep them.
MAX_LINES = 1024
# Ray lets a call outlive its caller, and runs at most 1,000 of an actor's calls at once. With no
# limit, the polls that `lockstep status` leaves behind on a quiet cluster would take every place.
LONGEST_POLL_S = 20.0


class EventLog:
    """Numbered events. Use it on one event loop."""

    def __init__(self) -> None:
        self.count = 0
        self._lines: deque[tuple[int, Event]] = deque(maxlen=MAX_LINES)
        self._others: list[tuple[int, Event]] = []  # never dropped: a launcher waits for them
        self._grown = asyncio.Event()

    def add(self, event: Event) -> None:
        (self._lines if isinstance(event, LogLine) else self._others).append((self.count, event))
        self.count += 1
        self._grown.set()
        self._grown = asyncio.Event()

    async def after(self, seen: int) -> tuple[int, list[Event]]:
        """Wait a while for more than `seen` events; give their count and the new ones, if any."""
        if self.count <= seen:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._grown.wait(), LONGEST_POLL_S)
        new = sorted(entry for entry in (*self._lines, *self._others) if entry[0] >= seen)
        events = [event for _, event in new]
        if (missed := self.count - seen - len(events)) > 0:
            text = f"{missed} log lines came too fast to be shown; the actors' own logs have them"
            events.insert(0, LogLine(__name__, logging.WARNING, text))
        return self.count, events
