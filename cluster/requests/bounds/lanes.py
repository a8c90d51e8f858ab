"""Worker threads for what would stall the event loop, in lanes so that small work passes large."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lockstep.protos.errors import QueueFullError, UnavailableError

T = TypeVar("T")

INLINE_CHARS = 2048  # up to here the work costs about as much as a hop to a thread
LONG_CHARS = 65_536
_MAX_WAITING_CHARS = 256 * 1024 * 1024
_LEAST_CHARS = 16_384  # A task counts for at least this much, so small ones are bounded too.


class Lane:
    """A few threads and a bounded queue. A cancelled task leaves the queue at once."""

    def __init__(self, name: str, threads: int) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(threads, f"lockstep-{name}")
        self._free = asyncio.Semaphore(threads)
        self._waiting_chars = 0
        self._closed = False

    async def run(self, work: Callable[[], T], chars: int) -> T:
        """The result of `work`, which holds about `chars` characters while it waits."""
        if self._waiting_chars >= _MAX_WAITING_CHARS:
            raise QueueFullError(f"too many {self._name} are waiting to be prepared")
        chars = max(chars, _LEAST_CHARS)
        self._waiting_chars += chars
        try:
            await self._free.acquire()
        finally:
            self._waiting_chars -= chars
        if self._closed:
            self._free.release()
            raise UnavailableError("the server is shutting down")
        task = asyncio.wrap_future(self._pool.submit(work))
        # A thread cannot be interrupted, so its place is free only when the task really ends.
        task.add_done_callback(self._release)
        try:
            return await asyncio.shield(task)
        finally:
            del task  # Its error's traceback has this frame: that cycle would keep the whole body.

    def close(self) -> None:
        """Refuse waiting tasks. The threads end with the ones that they have."""
        self._closed = True
        self._pool.shutdown(wait=False)

    def _release(self, task: "asyncio.Future[T]") -> None:
        self._free.release()
        if not task.cancelled():
            task.exception()  # its caller may have gone; asyncio would log that as a fault


class Lanes:
    """Chooses where work runs by its size."""

    def __init__(self) -> None:
        self.grammars = Lane("grammars", threads=4)
        self._prompts = Lane("prompts", threads=2)
        self._long_prompts = Lane("long prompts", threads=1)  # one at a time bounds the memory

    async def run(self, work: Callable[[], T], chars: int) -> T:
        """The result of `work`. The smallest runs on the event loop, and never yields."""
        if chars <= INLINE_CHARS:
            return work()
        lane = self._prompts if chars <= LONG_CHARS else self._long_prompts
        return await lane.run(work, chars)

    def close(self) -> None:
        for lane in (self.grammars, self._prompts, self._long_prompts):
            lane.close()
