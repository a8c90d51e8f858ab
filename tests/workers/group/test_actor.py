"""What a rank's actor makes of its plan, with stand-ins for Ray and the card."""

import logging
from unittest import mock

import pytest

from lockstep.options.args import EngineArgs
from lockstep.options.configure import cluster_config
from lockstep.workers.group import actor, nccl


@pytest.mark.parametrize("blamed", [set(), {"peer_to_peer"}])
@pytest.mark.parametrize(("disabled", "added"), [(True, {"one_shot"}), (None, set())])
def test_the_one_shot_all_reduce_can_be_turned_off(disabled, added, blamed, monkeypatch):
    # With an address, the cards may be on other hosts, so none is looked for.
    options = {"device": "cuda", "address": "auto", "tensor_parallel_size": 2}
    group = cluster_config(EngineArgs("m", disable_custom_all_reduce=disabled, **options)).group
    monkeypatch.setattr(actor, "ray", mock.MagicMock())
    monkeypatch.setattr(actor, "Member", mock.Mock())
    monkeypatch.setattr(nccl, "Nccl", card := mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        actor.RankActor(1).start(None, actor.RankPlan(group, None, 2, False, (), blamed, "secret"))
    assert card.call_args.args[2] == blamed | added


def test_a_cpu_accepts_the_option_and_says_that_it_has_no_effect(caplog):
    with caplog.at_level(logging.INFO, "lockstep"):
        cluster_config(EngineArgs("m", device="cpu", disable_custom_all_reduce=True))
    assert "disable_custom_all_reduce has no effect on a CPU" in caplog.text
