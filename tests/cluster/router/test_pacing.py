import pytest

from lockstep.cluster.router import pacing


@pytest.mark.parametrize(
    ("burst_s", "turn_s", "arrivals", "turns"),
    [
        pytest.param(2**-9, 2**-10, 1000, 0, id="a short burst has no pause"),
        pytest.param(2**-4, 2**-10, 10, 13, id="it lasts while requests come"),
        pytest.param(2**-4, 2**-10, 1000, 61, id="but no longer than the burst"),
        pytest.param(2**-4, 2**-4, 0, 3, id="it ends though every turn is long"),
    ],
)
async def test_the_pause_after_a_burst(monkeypatch, burst_s, turn_s, arrivals, turns):
    pacer, sleeps, clock = pacing.Pacer(), [], [0.0]

    async def sleep(delay_s):
        clock[0] += turn_s if delay_s else burst_s
        sleeps.append(delay_s)
        if len(sleeps) <= 1 + arrivals:
            pacer.note_arrival()

    monkeypatch.setattr(pacing, "monotonic", lambda: clock[0])
    monkeypatch.setattr(pacing.asyncio, "sleep", sleep)
    pacer.note_report()
    assert pacer.reading.is_set()
    pacer.note_arrival()
    pacer.note_report()
    assert not pacer.reading.is_set()
    await pacer.reading.wait()
    assert len(sleeps) == 1 + turns
