"""Keeps a busy router open to new requests.

gRPC accepts one call at a time, and needs a few turns of the event loop for each. While reports
come back to back, every turn writes to every stream, and calls queue up unseen. So while requests
are arriving, a long burst of writes is followed by short turns in which no report is read.
The groups merge their steps meanwhile, so this costs messages and not tokens.
"""

import asyncio
from time import monotonic

_TURN_S = 0.001
_LONG_TURN_S = 0.003
_MAX_BURST_S = 0.25  # so that a pause ends even when something else makes every turn long
_QUIET_TURNS = 3  # with no arrival in this many short turns, nobody is waiting


class Pacer:
    """Shared by all the links. A pause lasts no longer than the burst before it."""

    def __init__(self) -> None:
        self.reading = asyncio.Event()
        self.reading.set()
        self._arrived = False
        self._pause: asyncio.Task[None] | None = None

    def note_arrival(self) -> None:
        """A request has come through a door, whatever becomes of it."""
        self._arrived = True

    def note_report(self) -> None:
        """A report is about to be delivered."""
        if self._arrived and self.reading.is_set():
            self.reading.clear()
            self._pause = asyncio.create_task(self._let_in(monotonic()))

    async def _let_in(self, burst_start: float) -> None:
        await asyncio.sleep(0)  # the streams that the report woke write first
        now, quiet = monotonic(), 0
        burst_s, paused_s = now - burst_start, 0.0
        self._arrived = False
        while _LONG_TURN_S + paused_s < burst_s < _MAX_BURST_S and quiet < _QUIET_TURNS:
            await asyncio.sleep(_TURN_S)
            before, now = now, monotonic()
            if self._arrived or now - before < _LONG_TURN_S:
                paused_s += now - before
                quiet = 0 if self._arrived else quiet + 1
            else:  # writes complete in lumps, some turns later
                burst_s += now - before
                quiet = 0
            self._arrived = False
        self.reading.set()
