from collections import Counter

import pytest

from tests.support.simulation.chats import prompt_tokens
from tests.support.simulation.faults import FAULTS
from tests.support.simulation.neighbours import LOADS, check_fairness
from tests.support.simulation.network import Network
from tests.support.simulation.processes import Cluster, Shape
from tests.support.simulation.scenario import GROUP_DISASTERS, simulate


def test_200_seeds_lose_nothing_and_meet_every_kind_of_trouble():
    tally = sum(map(simulate, range(200)), Counter())
    assert set(tally) >= {
        *GROUP_DISASTERS,
        *("router", "stats", "disconnected", "abort", "error", "QueueFullError", "outgrown"),
        *("num_preemptions", "request_failovers", "request_culprits"),
        *("audits", "audits_dropped", "kv_pages_unsaved"),
        *(f"kv_pages_loaded/{source}" for source in ("memory", "folder", "groups")),
        *(f"kv_pages_not_loaded/{why}" for why in ("missing", "late", "damaged", "foreign")),
        *("lost its door", "TenantLimitError", "DuplicateRequestError"),
        *(f"audit_verdicts/{verdict}" for verdict in ("weights", "inconsistent", "outvoted")),
    }


def test_256_groups_lose_nothing():
    assert simulate(1, groups=256)["request_failovers"] > 0


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("num_pages", [160, 2000])
@pytest.mark.parametrize("load", LOADS)
def test_a_small_request_is_answered_beside_a_large_one(load, num_pages, groups):
    for seed in range(3):
        shape = Shape(groups, num_pages, seats=32, step_tokens=48, max_model_len=512)
        cluster = Cluster(Network(seed), shape)
        cluster.network.run(1.0)
        check_fairness(cluster, load)


@pytest.mark.parametrize("load", LOADS)
def test_a_small_request_is_answered_by_a_hybrid_that_has_few_slots(load):
    shape = Shape(1, 2000, seats=30, step_tokens=48, max_model_len=512, state_slots=40)
    cluster = Cluster(Network(0), shape)
    cluster.network.run(1.0)
    check_fairness(cluster, load)


def test_a_seed_repeats_itself():
    assert simulate(5) == simulate(5)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_names_its_seed(fault):
    with FAULTS[fault](), pytest.raises(AssertionError, match=r"^seed \d+: "):
        for seed in range(200):
            simulate(seed)


def test_cache_aware_routing_needs_half_the_tokens_of_round_robin_which_copies_most_of_its_own():
    computed, copied = prompt_tokens("round_robin")
    assert sum(prompt_tokens("cache_aware")) <= (computed + copied) / 2 <= copied
