from collections import Counter

import pytest

from tests.support.simulation.team.faults import TEAM_FAULTS
from tests.support.simulation.team.scenario import CHANGES, simulate_team


def test_40_seeds_fail_no_request_and_meet_every_kind_of_change():
    tally = sum(map(simulate_team, range(40)), Counter())
    assert set(tally) >= {
        *CHANGES,
        *("new model", "paused", "parked", "rank killed", "router killed"),
        *("answered", "unknown model", "tenant's limit", "aborted while held"),
    }


def test_a_seed_repeats_itself():
    assert simulate_team(5) == simulate_team(5)


@pytest.mark.parametrize(
    "fault",
    [
        # This one needs a rank to be killed at just the wrong time, which few seeds do.
        pytest.param(fault, marks=[pytest.mark.slow] * (fault == "refuse-in-a-rollout"))
        for fault in TEAM_FAULTS
    ],
)
def test_a_planted_fault_is_caught_and_names_its_seed(fault):
    with TEAM_FAULTS[fault](), pytest.raises(AssertionError, match=r"^seed \d+: "):
        for seed in range(300):
            simulate_team(seed)
