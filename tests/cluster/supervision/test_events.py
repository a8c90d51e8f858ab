import asyncio

from lockstep.cluster.supervision import events
from lockstep.cluster.supervision.events import MAX_EVENTS, EventLog


async def test_a_follower_waits_for_news_and_gets_each_event_once():
    log = EventLog()
    log.add("a")
    waiting = asyncio.create_task(log.after(1))
    await asyncio.sleep(0)
    assert not waiting.done()
    log.add("b")
    log.add("c")
    assert await waiting == (3, ["b", "c"])


async def test_a_follower_far_behind_gets_the_newest():
    log = EventLog()
    for number in range(3 * MAX_EVENTS):
        log.add(number)
    assert await log.after(0) == (3 * MAX_EVENTS, list(range(2 * MAX_EVENTS, 3 * MAX_EVENTS)))


async def test_a_poll_ends_though_nothing_happens(monkeypatch):
    monkeypatch.setattr(events, "LONGEST_POLL_S", 0.01)
    log = EventLog()
    log.add("a")
    assert await log.after(1) == (1, [])
