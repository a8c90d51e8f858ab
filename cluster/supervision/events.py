"""The supervisor's recent events, which drivers follow by long poll."""

import asyncio
from collections import deque

from lockstep.cluster.supervision.messages import Event

# With nobody following, as when detached, older log lines are dropped. Ray's files keep them.
MAX_EVENTS = 1024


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
        """Wait until there are more than `seen` events; give their count and the new ones."""
        while self.count <= seen:
            await self._grown.wait()
        return self.count, list(self._events)[seen - self.count :]
