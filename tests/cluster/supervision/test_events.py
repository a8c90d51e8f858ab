import asyncio

from lockstep.cluster.supervision import events
from lockstep.cluster.supervision.events import MAX_LINES, EventLog
from lockstep.cluster.supervision.messages import LogLine, Ready


async def test_a_follower_waits_for_news_and_gets_each_event_once():
    log = EventLog()
    log.add("a")
    waiting = asyncio.create_task(log.after(1))
    await asyncio.sleep(0)
    assert not waiting.done()
    log.add("b")
    log.add("c")
    assert await waiting == (3, ["b", "c"])


async def test_a_follower_far_behind_is_told_what_it_missed_and_still_hears_ready():
    log, ready = EventLog(), Ready("http://h:1", "h:2")
    lines = [LogLine("lockstep", 20, str(number)) for number in range(3 * MAX_LINES)]
    for event in (ready, *lines):
        log.add(event)
    count, (notice, *rest) = await log.after(0)
    assert (count, rest) == (1 + len(lines), [ready, *lines[-MAX_LINES:]])
    assert notice.text.startswith(f"{2 * MAX_LINES} log lines")
    assert await log.after(count - MAX_LINES) == (count, lines[-MAX_LINES:])


async def test_a_poll_ends_though_nothing_happens(monkeypatch):
    monkeypatch.setattr(events, "LONGEST_POLL_S", 0.01)
    log = EventLog()
    log.add("a")
    assert await log.after(1) == (1, [])
