"""The groups of an edition all have its vision tower, or none has."""

import asyncio
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest

from lockstep.cluster.supervision.actors import answer
from lockstep.cluster.supervision.groups import ranks
from lockstep.cluster.supervision.groups.tower_choice import TowerChoice
from lockstep.kernels.arithmetic import ARITHMETIC_VERSION
from lockstep.protos.config import ClusterConfig, ModelConfig
from lockstep.protos.errors import StartupError
from lockstep.protos.tokens.sequences import GroupCapacity
from lockstep.workers.group.actor import RankPlace
from tests.support.cluster.actors import LocalHandle


class Rank:
    """The tower either `fits` it or does not."""

    def __init__(self, fits):
        self.fits, self.loads = fits, 0

    def __getattr__(self, name):
        answers = {"place": RankPlace(1, "node", "host", None), "prepare": ARITHMETIC_VERSION}
        return mock.AsyncMock(return_value=answers.get(name, "fp_0"))

    async def start(self, bundle, plan, with_tower):
        return await self.load(bundle, with_tower)

    async def load(self, bundle, with_tower):
        self.loads += 1
        if with_tower and not self.fits:
            raise StartupError("no memory is left")
        return "", GroupCapacity(8, 16, 4, 128, self.fits and with_tower is not False)


@pytest.fixture
async def edition(monkeypatch):
    monkeypatch.setattr(ranks, "spawn", spawn := mock.Mock())
    monkeypatch.setattr(ranks, "ray", mock.Mock())
    (bundle := asyncio.Future()).set_result("bundle")
    config, choice = ClusterConfig(ModelConfig("m")), TowerChoice()
    deployment = ranks.Deployment(config, bundle, None, "", None, "", choice)

    async def start(fits):
        """Whether the group has the tower, and how often it loaded."""
        spawn.return_value = LocalHandle(rank := Rank(fits))
        placer = mock.Mock(wait_placed=mock.AsyncMock())
        _, capacity = await ranks.Ranks(deployment, placer, 0, 1, [mock.Mock()]).start(frozenset())
        return capacity.has_tower, rank.loads

    return SimpleNamespace(choice=choice, start=start)


@pytest.mark.parametrize("fits", list(itertools.product([True, False], repeat=3)))
async def test_a_cluster_s_first_groups_all_start_and_agree(edition, fits):
    edition.choice.voters = len(fits)
    started = await asyncio.gather(*map(edition.start, fits))
    assert [has_tower for has_tower, _ in started] == [all(fits)] * 3
    assert await edition.start(True) == (all(fits), 1)


async def test_a_later_group_that_cannot_load_the_tower_does_not_start(edition):
    first, beside = await asyncio.gather(*map(edition.start, (True, False)), return_exceptions=True)
    assert first == (True, 1) and isinstance(beside, StartupError)
    with pytest.raises(StartupError, match="no memory is left"):
        await edition.start(False)
    assert await edition.start(True) == (True, 1)


@pytest.mark.parametrize("method", ["unload", "fingerprint"])
async def test_a_rank_that_freezes_around_its_second_load_fails_the_start(
    edition, method, monkeypatch
):
    async def freeze(rank):
        has_loaded_again = rank.loads == 2
        return await asyncio.Future() if method == "unload" or has_loaded_again else "fp_0"

    def answer_at_once(call, who, timeout_s):
        return answer(call, who, timeout_s and 1e-3)

    monkeypatch.setattr(Rank, method, freeze, raising=False)
    monkeypatch.setattr(ranks, "answer", answer_at_once)
    edition.choice.voters = 2
    frozen, other = await asyncio.gather(*map(edition.start, (True, False)), return_exceptions=True)
    assert "rank 0 did not answer" in str(frozen) and other == (False, 1)
