"""A group's life over stand-in ranks, for the turns that real ones cannot be made to take."""

import asyncio
import itertools

import pytest

from lockstep.cluster.supervision import backoff
from lockstep.cluster.supervision.groups.group import Group
from lockstep.protos.errors import ModelError
from lockstep.protos.tokens.sequences import GroupCapacity
from lockstep.workers.group.errors import LinkError


class StandInRanks:
    places = ()
    fingerprint = "fp_0"

    def __init__(self, error):
        self.error = error
        self.failure = asyncio.Future()
        self.calls = []

    async def start(self, without):
        self.without = without
        if self.error:
            raise self.error
        return "127.0.0.1:1", GroupCapacity(8, 16, 4, 128)

    def describe(self):
        return "stand-ins"

    async def wait_failed(self):
        return await self.failure

    async def unload(self):
        self.calls.append("unload")

    async def load_again(self, bundle):
        self.calls.append(bundle)
        if bundle == "broken":
            raise ModelError("it gives NaN")
        self.fingerprint = f"fp_{bundle}"
        return await self.start(self.without)

    async def stop(self):
        self.calls.append("stop")

    def fence(self):
        self.calls.append("fence")


@pytest.fixture
async def make_group(monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_DELAY_S", 0.001)
    groups = []

    def make(*errors):
        """Each start takes the next of `errors`; None, and the end of them, is a success."""
        script, made, published = iter(errors), [], []

        async def new_ranks(epoch):
            made.append(StandInRanks(next(script, None)))
            return made[-1]

        group = Group(0, itertools.count(1), new_ranks, lambda: published.append(group.info))
        groups.append(group)
        return group, made, published

    yield make
    for group in groups:
        await group.stop()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def test_a_hanging_first_all_reduce_is_retried_without_peer_to_peer(make_group, caplog):
    group, made, _ = make_group(LinkError("it did not finish", "ranks", "peer_to_peer"))
    await group.first_start()
    assert [ranks.without for ranks in made] == [set(), {"peer_to_peer"}]
    assert made[0].calls == ["fence"]
    assert [r.levelname for r in caplog.records if "peer-to-peer" in r.message] == ["WARNING"]
    made[1].failure.set_result("rank 1 died")
    await until(lambda: group.epoch == 3 and group.state == "ready")
    assert made[2].without == {"peer_to_peer"}


async def test_a_second_hang_is_an_error_and_clears_peer_to_peer(make_group):
    errors = LinkError("once", "ranks", "peer_to_peer"), LinkError("again", "ranks")
    group, made, _ = make_group(*errors)
    with pytest.raises(LinkError, match="again"):
        await group.first_start()
    await until(lambda: group.state == "ready")
    assert [ranks.without for ranks in made] == [set(), {"peer_to_peer"}, set()]


async def test_a_group_that_cannot_start_again_says_why_and_stops_trying(make_group):
    group, made, published = make_group(None, *[ModelError("model.safetensors is gone")] * 9)
    await group.first_start()
    made[0].failure.set_result("rank 0 died")
    await until(lambda: group.state == "failed")
    await asyncio.sleep(0.1)
    assert [ranks.calls for ranks in made] == [["fence"]] * (1 + backoff.MAX_FAILED_STARTS)
    assert group.status()["last_error"] == "model.safetensors is gone"
    assert published[1:] == [None]


async def test_only_a_report_about_this_epoch_rebuilds_and_only_once(make_group):
    group, made, published = make_group()
    await group.first_start()
    group.report_failed(1, "silent")
    group.report_failed(1, "silent")
    await until(lambda: len(published) == 3)
    group.report_failed(1, "late")
    await asyncio.sleep(0.05)
    assert [info and info.epoch for info in published] == [1, None, 2]
    assert [ranks.calls for ranks in made] == [["fence"], []]


async def test_ray_s_cause_of_a_death_counts_before_the_router_s_broken_stream(
    make_group, monkeypatch
):
    monkeypatch.setattr("lockstep.cluster.supervision.groups.group._CAUSE_WAIT_S", 600)
    group, made, published = make_group()
    await group.first_start()
    group.report_failed(1, "its stream broke")
    await asyncio.sleep(0.01)
    made[0].failure.set_result("rank 0 ran out of memory")
    await until(lambda: len(published) == 3)
    assert group.status()["last_error"] == "rank 0 ran out of memory"


async def test_a_draining_group_is_not_rebuilt(make_group):
    group, made, published = make_group()
    await group.first_start()
    group.drain()
    made[0].failure.set_result("rank 0 died")
    await until(lambda: len(published) >= 3)
    await asyncio.sleep(0.05)
    assert [info and info.draining for info in published] == [False, True, None]
    assert len(made) == 1


async def test_stop_withdraws_the_group_and_lets_its_ranks_close_before_the_fence(make_group):
    group, made, published = make_group()
    await group.first_start()
    await group.stop()
    assert made[0].calls == ["stop", "fence"]
    assert published[-1] is None


async def test_ranks_load_other_weights_in_place_under_a_new_epoch(make_group):
    group, made, _ = make_group()
    await group.first_start()
    group.suspend()
    group.report_failed(1, "its stream broke")
    await group.unload()
    assert (group.state, group.info) == ("asleep", None)
    await group.resume("new")
    assert (group.info.epoch, group.info.fingerprint) == (2, "fp_new")
    assert [ranks.calls for ranks in made] == [["unload", "new"]]


@pytest.mark.parametrize("mishap", ["death", "failed load", "given up"])
async def test_a_suspended_group_gets_new_ranks_only_when_it_resumes(make_group, mishap):
    errors = [ModelError("gone")] * backoff.MAX_FAILED_STARTS * (mishap == "given up")
    group, made, _ = make_group(*errors)
    await until(lambda: group.state in ("ready", "failed"))
    group.suspend()
    if mishap == "death":
        made[-1].failure.set_result("rank 0 died")
    elif mishap == "failed load":
        with pytest.raises(ModelError):
            await group.resume("broken")
        group.suspend()
    count = len(made)
    await until(lambda: "fence" in made[-1].calls and group.state == "asleep")
    for _ in range(20):
        await asyncio.sleep(0)
    assert len(made) == count and group.info is None
    await group.resume("new")
    assert len(made) == count + 1 and group.state == "ready" and group.info is not None
