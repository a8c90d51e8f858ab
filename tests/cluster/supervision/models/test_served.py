"""Rollouts of a model whose prefill group holds the only other device, in simulated time."""

import asyncio
import contextlib

import pytest

from lockstep.protos.errors import DeployError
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
