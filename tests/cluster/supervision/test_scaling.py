import pytest

from lockstep.cluster.supervision.scaling import (
    GROW_AFTER_S,
    SHRINK_AFTER_S,
    Autoscaler,
    ReplicaRange,
)
from lockstep.cluster.views import GroupView, RouterView
from lockstep.protos.config import DeploymentConfig
from lockstep.protos.errors import ConfigError
from lockstep.protos.tokens.sequences import GroupCapacity, GroupLoad


def view(serving, queued=0, kv=0.0, seats=0.0, waiting=0, convicted=0):
    capacity = GroupCapacity(100, 16, 8, 1024)
    load = GroupLoad(waiting=waiting)
    groups = tuple(
        GroupView(slot, 1, True, False, 0, capacity, load, slot < convicted)
        for slot in range(serving)
    )
    return RouterView(groups, queued, 10 * queued, kv, seats)


def scaler(**config):
    return Autoscaler(ReplicaRange.of(DeploymentConfig(**config)))


def after(seconds, scaler, seen, replicas):
    """The count after `seconds` of the same view, asked once a second."""
    for now_s in range(1000, 1001 + int(seconds)):
        wanted = scaler.decide(now_s, seen, replicas)
    return wanted


@pytest.mark.parametrize("pressure", [{"queued": 1}, {"kv": 0.95}, {"waiting": 3}])
def test_lasting_pressure_adds_one_group_up_to_the_limit(pressure):
    assert after(GROW_AFTER_S - 1, scaler(max_replicas=3), view(2, **pressure), 2) == 2
    assert after(GROW_AFTER_S, scaler(max_replicas=3), view(2, **pressure), 2) == 3
    assert after(600, scaler(max_replicas=3), view(3, **pressure), 3) == 3


def test_bursts_change_nothing():
    autoscaler = scaler(max_replicas=4)
    assert {autoscaler.decide(s, view(2, queued=9 * (s % 6 < 3)), 2) for s in range(600)} == {2}


def test_a_group_that_still_starts_is_waited_for():
    assert after(600, scaler(max_replicas=4), view(1, queued=50), 2) == 2


def test_a_convicted_group_is_no_capacity_and_is_not_waited_for():
    assert after(600, scaler(max_replicas=4), view(2, queued=50, convicted=1), 2) == 3
    assert after(600, scaler(max_replicas=4), view(2, seats=0.4, convicted=1), 2) == 1
    assert after(600, scaler(max_replicas=4), view(2, seats=0.4, convicted=2), 2) == 2


def test_a_lull_removes_one_group_down_to_the_limit():
    limits = {"min_replicas": 2, "max_replicas": 4}
    assert after(SHRINK_AFTER_S - 1, scaler(**limits), view(3), 3) == 3
    assert after(SHRINK_AFTER_S, scaler(**limits), view(3), 3) == 2
    assert after(600, scaler(**limits), view(2), 2) == 2


@pytest.mark.parametrize("load", [{"seats": 0.3}, {"kv": 0.3}])
def test_no_group_goes_if_the_rest_would_be_busy(load):
    assert after(600, scaler(max_replicas=4), view(2, **load), 2) == 2
    assert after(600, scaler(max_replicas=4), view(4, **load), 4) == 3


def test_each_step_waits_anew():
    autoscaler = scaler(max_replicas=4)
    assert after(GROW_AFTER_S, autoscaler, view(1, queued=1), 1) == 2
    assert autoscaler.decide(1006, view(2, queued=1), 2) == 2


def test_a_fixed_count_never_moves():
    assert after(600, scaler(replicas=2), view(2, queued=99), 2) == 2
    assert after(600, scaler(replicas=2), view(2), 2) == 2


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"min_replicas": 2}, (2, 2, 2)),
        ({"max_replicas": 4}, (1, 1, 4)),
        ({"replicas": 3, "min_replicas": 1}, (3, 1, 3)),
        ({"replicas": 3, "min_replicas": 2, "max_replicas": 5}, (3, 2, 5)),
    ],
)
def test_a_missing_bound_comes_from_replicas(config, expected):
    limits = ReplicaRange.of(DeploymentConfig(**config))
    assert (limits.start, limits.least, limits.most) == expected


@pytest.mark.parametrize(
    "config", [{"replicas": 0}, {"max_replicas": 257}, {"min_replicas": 3, "max_replicas": 2}]
)
def test_impossible_counts_are_refused_by_name(config):
    with pytest.raises(ConfigError, match=next(iter(config))):
        ReplicaRange.of(DeploymentConfig(**config))
