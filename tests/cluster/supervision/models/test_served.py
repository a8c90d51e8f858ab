"""Changes to a model when other groups hold the devices that it needs, in simulated time."""

import asyncio
import contextlib

import pytest

from lockstep.protos.errors import DeployError, InvalidRequestError
from tests.support.simulation.network import Network
from tests.support.simulation.team.clock import SimulatedLoop
from tests.support.simulation.team.world import Checkpoint, Ranks, World


@pytest.mark.parametrize(("flaw", "version"), [("", 2), ("no start", 1)])
def test_a_prefill_group_gives_its_room_and_comes_back_with_no_call_held(
    monkeypatch, flaw, version
):
    monkeypatch.setattr(Ranks, "stop", lambda _: asyncio.sleep(5))

    async def roll(world):
        await world.start({"a": Checkpoint(1, prefill_replicas=1)})
        deploy = world.spawn(world.deploy("a", Checkpoint(2, flaw=flaw, prefill_replicas=1)))
        while not deploy.done():
            assert not world.router.directory.find("a").held
            await asyncio.sleep(0.05)
        with pytest.raises(DeployError) if flaw else contextlib.nullcontext():
            deploy.result()
        await asyncio.sleep(10)
        [edition] = world.models.editions
        return [(group["role"], group["fingerprint"]) for group in edition.status()]

    world = World(Network(0), devices=2)
    with world.standing_in():
        groups = SimulatedLoop(world.network).run(roll(world))
    assert groups == [("decode", f"fp_{version}"), ("prefill", f"fp_{version}")]


def test_scaling_up_waits_for_another_model_s_group_that_drains(monkeypatch):
    monkeypatch.setattr(Ranks, "stop", lambda _: asyncio.sleep(5))

    async def scale(world):
        await world.start({"a": Checkpoint(1, replicas=2), "b": Checkpoint(2)})
        a, b = map(world.models.find, "ab")
        with pytest.raises(InvalidRequestError, match="other groups have 2"):
            b.scale(2)
        a.scale(1)
        b.scale(2)
        await asyncio.sleep(2)
        assert b.edition.fleet.census().unplaced == 1
        await asyncio.sleep(15)
        return [model.edition.fleet.census().serving for model in (a, b)]

    world = World(Network(0), devices=3)
    with world.standing_in():
        assert SimulatedLoop(world.network).run(scale(world)) == [1, 2]
