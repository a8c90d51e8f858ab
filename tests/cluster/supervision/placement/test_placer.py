"""How long a first start waits for its seats, and which rank takes which."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from lockstep.cluster.supervision.placement import placer as placement
from lockstep.cluster.supervision.placement.nvlink import GpuPlace
from lockstep.cluster.supervision.placement.placer import BUSY_TIMEOUT_S, Placer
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


@pytest.mark.parametrize("patient", [False, True])
async def test_nodes_that_never_come_end_the_wait_with_what_is_lacking(patient, monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    demand = SimpleNamespace(can_grow=lambda: not patient, describe=lambda _: "8 GPUs are lacking")
    placer = Placer("a", demand, 1, timeout_s=100)
    monkeypatch.setattr(placer, "_locate", lambda _: False)
    words = "in 100 s: 8 GPUs are lacking.*placement_timeout_s"
    with monkeypatch.context() as patch, pytest.raises(StartupError, match=words):
        patch.setattr(asyncio, "sleep", sleep)
        await placer.wait_placed([], patient=patient)
    assert sum(pauses) == pytest.approx(100, abs=2)


@pytest.mark.parametrize(
    ("nodes", "stages", "expected"),
    [
        ("abab", 2, "aabb"),
        ("abcabc", 3, "aabbcc"),
        ("abbbaabb", 4, "aabbbbab"),
        ("abab", 1, "abab"),
    ],
)
def test_a_stage_is_kept_on_one_node(nodes, stages, expected):
    placer = Placer("a", None, len(nodes), stages=stages)
    placer._taken = dict(enumerate(nodes))
    order = placer.in_rank_order(range(len(nodes)))
    assert sorted(order) == list(range(len(nodes)))
    assert "".join(nodes[seat] for seat in order) == expected


async def test_a_lone_groups_stages_get_nvlink_peers(monkeypatch):
    class Probe:
        def options(self, scheduling_strategy):
            self.id = scheduling_strategy.placement_group_bundle_index
            return self

        def remote(self):
            return asyncio.sleep(0, GpuPlace("node", str(self.id), frozenset({str(3 - self.id)})))

    monkeypatch.setattr(placement.ray, "remote", lambda **_: lambda _: Probe())
    placer = Placer("a", SimpleNamespace(resource="GPU"), 4, stages=2)
    placer._taken = dict.fromkeys((placement.Seat(None, index) for index in range(4)), "node")
    (seats,) = await placer.pair([list(placer._taken)])
    assert [seat.index for seat in placer.in_rank_order(seats)] == [0, 3, 1, 2]


def test_a_seat_keeps_its_number_on_its_host_until_it_leaves():
    placer = Placer("a", None, 1)
    placer._taken.update(zip("pqrs", "aaba", strict=True))
    assert [*map(placer.number_on_host, "pqrssq")] == [0, 1, 0, 2, 2, 1]
    del placer._taken["p"]
    placer._taken.update(q="b", t="a", u="a", v="a")
    assert [*map(placer.number_on_host, "tuvsq")] == [0, 1, 3, 2, 1]
