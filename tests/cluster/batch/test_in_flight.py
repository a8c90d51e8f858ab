"""The bounds on the rows in flight."""

import asyncio
import random

import pytest

from lockstep.cluster.batch import in_flight
from lockstep.cluster.batch.readers.rows import Row


async def in_windows(sizes, length):
    rows = [Row(number, 0, size) for number, size in enumerate(sizes)]
    for start in range(0, len(rows), length):
        await asyncio.sleep(0)
        yield rows[start : start + length]


@pytest.mark.parametrize("length", [1, 7, 100])
@pytest.mark.parametrize("max_rows", [1, 5])
async def test_rows_start_in_order_and_fill_both_bounds(monkeypatch, length, max_rows):
    monkeypatch.setattr(in_flight, "MAX_BYTES_IN_FLIGHT", 99)
    rng, started, running, most = random.Random(length), [], {}, [0] * 60

    async def work(row):
        assert len(running) < max_rows and sum(running.values()) <= 99
        started.append(row.number)
        running[row.number] = row.size
        most[row.number] = len(running)
        for _ in range(rng.randrange(20, 40)):
            await asyncio.sleep(0)
        del running[row.number]

    await in_flight.work_through(
        in_windows([1] * 20 + [60] * 20 + [1] * 20, length), work, max_rows
    )
    assert started == list(range(60)) and not running
    assert max(most[:20]) == max(most[45:]) == max_rows  # small rows fill the room again


async def test_a_failure_leaves_no_row_running():
    running = set()

    async def work(row):
        running.add(row.number)
        try:
            await asyncio.sleep(0)
            if row.number == 6:
                raise KeyError
            if row.number % 2:
                await asyncio.Event().wait()
        finally:
            running.remove(row.number)

    with pytest.raises(KeyError):
        await in_flight.work_through(in_windows([1] * 20, 20), work, 5)
    assert not running
