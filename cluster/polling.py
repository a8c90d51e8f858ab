"""Waiting for something that nothing announces."""

import asyncio
from collections.abc import Awaitable, Callable


async def wait_until(
    condition: Callable[[], bool],
    timeout_s: float,
    interval_s: float = 0.02,
    refresh: Callable[[], Awaitable[None]] | None = None,
) -> bool:
    """Whether the condition came true in time. `refresh` runs before each look."""
    clock = asyncio.get_running_loop().time
    deadline_s = clock() + timeout_s
    while True:
        if refresh is not None:
            await refresh()
        if condition():
            return True
        if clock() >= deadline_s:
            return False
        await asyncio.sleep(interval_s)
