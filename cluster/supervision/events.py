"""The supervisor's recent events, which drivers follow by long poll."""

import asyncio
import contextlib
from collections import deque

from lockstep.cluster.supervision.messages import Event

# With nobody following, as when detached, older log lines are dropped. Ray's files keep them.
MAX_EVENTS = 1024
# Ray lets a call outlive its caller, and runs at most 1,000 of an actor's calls at once. With no
# limit, the polls that `lockstep status` leaves behind on a quiet cluster would take every place.
LONGEST_POLL_S = 20.0


class EventLog:
    """Numbered events. Use it on one event loop."""

    def __init__(self) -> None:
        self.count = 0
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._grown = asyncio.Event()

    def add(self, event: Event) -> None:
        self._events.append(event)
        self.count += 1
        self._grown.set()
        self._grown = asyncio.Event()

    async def after(self, seen: int) -> tuple[int, list[Event]]:
        """Wait a while for more than `seen` events; give their count and the new ones, if any."""
        if self.count <= seen:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._grown.wait(), LONGEST_POLL_S)
        return self.count, list(self._events)[seen - self.count :] if self.count > seen else []
