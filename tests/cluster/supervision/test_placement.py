"""How long a first start waits for its seats."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from lockstep.cluster.supervision.placement import BUSY_TIMEOUT_S, Placer
from lockstep.protos.errors import StartupError


@pytest.mark.parametrize("last_node_at_s", [0, 5, 600])
@pytest.mark.parametrize("placing_s", [BUSY_TIMEOUT_S / 2, BUSY_TIMEOUT_S * 2])
async def test_the_time_limit_runs_from_the_last_node_s_arrival(
    last_node_at_s, placing_s, monkeypatch
):
    clock = SimpleNamespace(now_s=0.0)

    async def sleep(seconds):
        clock.now_s += seconds

    demand = SimpleNamespace(can_grow=lambda: clock.now_s < last_node_at_s, describe=str)
    placer = Placer("a", demand, 1)
    monkeypatch.setattr(placer, "_locate", lambda _: clock.now_s >= last_node_at_s + placing_s)
    too_slow = placing_s > BUSY_TIMEOUT_S
    with (
        monkeypatch.context() as patch,
        pytest.raises(StartupError) if too_slow else contextlib.nullcontext(),
    ):
        patch.setattr(asyncio, "sleep", sleep)
        await placer.wait_placed([], patient=False)
    assert clock.now_s == pytest.approx(last_node_at_s + min(placing_s, BUSY_TIMEOUT_S), abs=2)
