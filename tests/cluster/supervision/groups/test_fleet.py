"""Several groups over stand-in ranks."""

import asyncio
from types import SimpleNamespace

import pytest

from lockstep.cluster.supervision import backoff
from lockstep.cluster.supervision.groups import fleet as module
from lockstep.cluster.supervision.placement import placer as placement
from lockstep.cluster.supervision.placement.placer import PlacementTimeoutError, Placer
from lockstep.protos.errors import ModelError, StartupError, UnavailableError
from tests.cluster.supervision.groups.test_group import StandInRanks, until
from tests.support.simulation.network import Network
from tests.support.simulation.team.world import Devices


class StandInPlacer:
    check = reserve = note_leaving = release = in_rank_order = staticmethod(lambda _: [])

    async def wait_placed(self, seats, patient):
        pass

    async def pair(self, groups):
        return groups


@pytest.fixture
async def rig(monkeypatch):
    """Two groups that serve. Later starts raise `rig.error`."""
    rig = SimpleNamespace(error=None, ranks={})

    def new_ranks(deployment, placer, slot, epoch, seats):
        rig.ranks[slot] = StandInRanks(rig.error)
        return rig.ranks[slot]

    monkeypatch.setattr(backoff, "FIRST_DELAY_S", 0.001)
    monkeypatch.setattr(module, "Ranks", new_ranks)
    rig.fleet = module.Fleet(None, StandInPlacer(), lambda groups: None, lambda: None)
    rig.states = lambda: [group["state"] for group in rig.fleet.status()]
    await rig.fleet.start(2)
    rig.error = ModelError("model.safetensors is gone")
    yield rig
    await rig.fleet.stop()


async def test_the_fleet_is_lost_only_once_every_group_is_given_up(rig):
    for slot in range(2):
        rig.ranks[slot].failure.set_result("rank 0 died")
        while rig.states()[slot] != "failed":
            rig.fleet.check_alive()
            await asyncio.sleep(0)
    with pytest.raises(UnavailableError, match=r"given up\. g0 .*: model\.safetensors is gone\.$"):
        rig.fleet.check_alive()


@pytest.mark.parametrize("convicted", [0, 1])
async def test_scaling_down_retires_a_convicted_group_first(rig, convicted):
    seen = SimpleNamespace(epoch=rig.fleet._groups[convicted].epoch, at_fault=True)
    rig.fleet._view = lambda: SimpleNamespace(groups=[seen])
    rig.fleet.resize(1)
    assert list(rig.fleet._leaving) == [convicted]


async def test_scaling_to_the_same_count_replaces_groups_that_were_given_up(rig):
    for ranks in rig.ranks.values():
        ranks.failure.set_result("rank 0 died")
    await until(lambda: rig.states() == ["failed"] * 2)
    rig.error = None
    rig.fleet.resize(2)
    rig.fleet.check_alive()
    await until(lambda: rig.states() == ["ready"] * 2)


async def test_groups_with_no_room_are_lost_and_yet_return_with_their_node(rig, monkeypatch):
    returned, time_outs = asyncio.Event(), [None] * 4 * backoff.MAX_FAILED_STARTS

    async def wait_placed(self, seats, patient):
        await asyncio.sleep(0)
        if time_outs:
            time_outs.pop()
            raise PlacementTimeoutError("Ray found no room.")
        await returned.wait()

    monkeypatch.setattr(StandInPlacer, "wait_placed", wait_placed)
    rig.error = None
    for ranks in rig.ranks.values():
        ranks.failure.set_result("rank 0 died")
    await until(lambda: not time_outs and rig.states() == ["waiting"] * 2)
    assert [group["last_error"] for group in rig.fleet.status()] == ["Ray found no room."] * 2
    with pytest.raises(UnavailableError, match="g0 could not start again: Ray found no room"):
        rig.fleet.check_alive()
    returned.set()
    await until(lambda: rig.states() == ["ready"] * 2)
    rig.fleet.check_alive()


@pytest.mark.parametrize("is_deploy", [False, True])
@pytest.mark.parametrize("kept", [0, 1, 2])
async def test_new_groups_may_count_on_the_room_of_groups_that_drain_and_on_no_more(
    kept, is_deploy, monkeypatch
):
    devices = Devices(Network(0), 4)
    monkeypatch.setattr(placement, "ray", SimpleNamespace(util=devices))
    monkeypatch.setattr(Placer, "_locate", lambda *_: False)
    other = Placer("a", devices, 1)
    coming = Placer("b", devices, 1, sharers=lambda: [other])
    fleet = module.Fleet(None, other, lambda groups: None, lambda: None)

    def check_room():
        coming.check(4 - kept, after_rollouts=is_deploy)
        with pytest.raises(StartupError, match="add nodes"):
            coming.check(5 - kept, after_rollouts=is_deploy)

    fleet.resize(3)
    fleet.resize(kept)
    assert len(fleet.leaving) == 3 - kept
    check_room()
    await until(lambda: not fleet.leaving)
    check_room()
    await fleet.stop()
