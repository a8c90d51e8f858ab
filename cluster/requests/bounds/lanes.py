"""Worker threads for what would stall the event loop, in lanes so that small work passes large."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from lockstep.cluster.requests.bounds.portions import Portions, Stock

T = TypeVar("T")

INLINE_CHARS = 2048  # up to here the work costs about as much as a hop to a thread
LONG_CHARS = 65_536
_MAX_WAITING_CHARS = 256 * 1024 * 1024
_LEAST_CHARS = 16_384  # A task counts for at least this much, so small ones are bounded too.


class Lane:
    """A few threads and a bounded queue, which tenants share. A cancelled task leaves at once."""

    def __init__(self, name: str, threads: int) -> None:
        self._refusal = f"too many {name} are waiting to be prepared"
        self._pool = ThreadPoolExecutor(threads, f"lockstep-{name}")
        self._threads = Portions(threads)
        self._waiting_chars = Stock(_MAX_WAITING_CHARS)

    async def run(self, work: Callable[[], T], chars: int) -> T:
        """The result of `work`, which holds about `chars` characters while it waits."""
        with self._waiting_chars.holding(max(chars, _LEAST_CHARS), self._refusal):
            give_back = await self._threads.take()
        task = asyncio.wrap_future(self._pool.submit(work))
        # A thread cannot be interrupted, so its place is free only when the task really ends.
        task.add_done_callback(partial(_release, give_back))
        try:
            return await asyncio.shield(task)
        finally:
            del task  # Its error's traceback has this frame: that cycle would keep the whole body.

    def close(self) -> None:
        """Refuse waiting tasks. The threads end with the ones that they have."""
        self._threads.close()
        self._pool.shutdown(wait=False)


def _release(give_back: Callable[[], None], task: "asyncio.Future[T]") -> None:
    give_back()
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
