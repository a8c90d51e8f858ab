from collections import Counter

import pytest

from tests.support.simulation.chats import computed_prompt_tokens
from tests.support.simulation.faults import FAULTS
from tests.support.simulation.scenario import GROUP_DISASTERS, simulate


def test_200_seeds_lose_nothing_and_meet_every_kind_of_trouble():
    tally = sum(map(simulate, range(200)), Counter())
    assert set(tally) >= {
        *GROUP_DISASTERS,
        *("router", "stats", "disconnected", "abort", "error", "QueueFullError", "outgrown"),
        *("num_preemptions", "request_failovers", "request_culprits"),
    }


def test_256_groups_lose_nothing():
    assert simulate(1, groups=256)["request_failovers"] > 0


def test_a_seed_repeats_itself():
    assert simulate(5) == simulate(5)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_names_its_seed(fault):
    with FAULTS[fault](), pytest.raises(AssertionError, match=r"^seed \d+: "):
        for seed in range(200):
            simulate(seed)


def test_cache_aware_routing_computes_at_most_half_the_prompt_tokens_of_round_robin():
    assert computed_prompt_tokens("cache_aware") <= computed_prompt_tokens("round_robin") / 2
