"""Who gets a door's threads and memory when several tenants want them."""

import asyncio
import contextlib
import contextvars
import random

import pytest

from lockstep.cluster.requests.bounds.portions import WORKING_FOR, Portions, Stock
from lockstep.protos.errors import QueueFullError, UnavailableError
from lockstep.protos.tenants import DEFAULT_TENANT, Tenant

ANN, BOB, HEAVY = Tenant("ann"), Tenant("bob"), Tenant("heavy", weight=3)


def wanting(portions, tenant, amount=1):
    context = contextvars.copy_context()
    context.run(WORKING_FOR.set, tenant)
    return asyncio.create_task(portions.take(amount), context=context)


async def granted(takes):
    for _ in range(3):
        await asyncio.sleep(0)
    return sum(take.done() for take in takes)


async def test_one_tenant_may_use_every_thread_and_a_newcomer_gets_the_next():
    for threads in (1, 4):
        portions = Portions(threads)
        anns = [wanting(portions, ANN) for _ in range(9)]
        bobs = wanting(portions, BOB)
        assert await granted(anns) == threads and not bobs.done()
        anns[0].result()()
        assert await granted([*anns, bobs]) == threads + 1 and bobs.done()
        bobs.result()()
        assert await granted(anns[: threads + 1]) == threads + 1
        for take in anns:
            take.cancel()


async def test_what_is_freed_goes_by_weight():
    portions = Portions(8)
    give_back = await portions.take(8)
    takes = {who: [wanting(portions, who) for _ in range(8)] for who in (ANN, HEAVY)}
    assert await granted(takes[ANN]) == 0
    give_back()
    assert [await granted(each) for each in takes.values()] == [2, 6]
    portions.close()
    late = [*takes[ANN][2:], *takes[HEAVY][6:], wanting(portions, BOB)]
    errors = await asyncio.gather(*late, return_exceptions=True)
    assert {type(error) for error in errors} == {UnavailableError}


@pytest.mark.parametrize(("tenant", "most"), [(ANN, 76), (DEFAULT_TENANT, 100)])
async def test_only_the_default_tenant_may_fill_what_is_held_for_long(tenant, most):
    portions = Portions(100, keeps_some_free=True)
    takes = [wanting(portions, tenant) for _ in range(120)]
    assert await granted(takes) == most
    bobs = wanting(portions, BOB, 20)
    assert await granted([bobs]) == (tenant is ANN)
    for take in (*takes, bobs):
        take.cancel()


async def test_a_tenant_that_fills_a_queue_is_refused_before_the_others_are():
    stock = Stock(100)
    WORKING_FOR.set(ANN)
    with contextlib.ExitStack() as held:
        with pytest.raises(QueueFullError, match="full"):
            while True:
                held.enter_context(stock.holding(1, "full"))
        WORKING_FOR.set(BOB)
        held.enter_context(stock.holding(1, "full"))
    assert stock.free == 100 and not stock.held


@pytest.mark.parametrize("keeps_some_free", [False, True])
async def test_no_unit_is_lost_or_given_twice_whenever_a_wait_is_cancelled(keeps_some_free):
    rng, portions, in_use = random.Random(0), Portions(10, keeps_some_free=keeps_some_free), []

    async def use(tenant, amount):
        WORKING_FOR.set(tenant)
        async with portions.holding(amount):
            in_use.append(amount)
            try:
                assert sum(in_use) <= 10
                await asyncio.sleep(0)
            finally:
                in_use.remove(amount)

    tasks = []
    for _ in range(400):
        tasks.append(asyncio.create_task(use(rng.choice((ANN, BOB, HEAVY)), rng.randint(1, 10))))
        if rng.random() < 0.6:
            rng.choice(tasks[-4:]).cancel()
        await asyncio.sleep(0)
    await asyncio.wait(tasks, timeout=60)
    assert all(task.cancelled() or task.result() is None for task in tasks)
    assert await granted([wanting(portions, ANN, 10)])
