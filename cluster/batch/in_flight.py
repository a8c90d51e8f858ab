"""Keeps a bounded number of rows, and of their bytes, in flight."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator

from lockstep.cluster.batch.readers.rows import Row

MAX_BYTES_IN_FLIGHT = 256 * 2**20


async def work_through(
    windows: AsyncIterable[Iterable[Row]], work: Callable[[Row], Awaitable[None]], max_rows: int
) -> None:
    """Start the rows in their order. However this ends, none is left running."""
    tasks: set[asyncio.Task[None]] = set()
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    waiting: Iterator[Row] = iter(())
    size = 0

    async def work_from(row: Row) -> None:
        """A task costs a fifth as much as a row, so one that ends its row takes the next.

        It ends instead if there is room for more tasks, which only the loop below starts.
        """
        nonlocal size
        while True:
            await work(row)
            size -= row.size
            may_go_on = len(tasks) >= max_rows and size <= MAX_BYTES_IN_FLIGHT
            if not may_go_on or (following := next(waiting, None)) is None:
                return
            row = following
            size += row.size

    async def reap() -> None:
        task = await ended.get()
        task.result()
        tasks.remove(task)

    try:
        async for window in windows:
            waiting = iter(window)
            while True:
                while len(tasks) >= max_rows or size > MAX_BYTES_IN_FLIGHT:
                    await reap()
                if (first := next(waiting, None)) is None:
                    break
                size += first.size
                tasks.add(task := asyncio.create_task(work_from(first)))
                task.add_done_callback(ended.put_nowait)
        while tasks:
            await reap()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
