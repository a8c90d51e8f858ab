"""Tenants' shares, with the real router and the real engine on a simulated clock."""

import pytest

from lockstep.protos.config import RouterConfig
from lockstep.protos.tenants import Tenant
from tests.support.simulation.network import Network
from tests.support.simulation.processes import Cluster, Shape
from tests.support.simulation.tenants import HEAVY, LIGHT, Load, served_during

SIZES = {
    "small": lambda rng: (4, 4),
    "long prompts": lambda rng: (200, 2),
    "long replies": lambda rng: (4, 100),
    "mixed": lambda rng: (rng.choice((2, 20, 150)), rng.choice((1, 10, 80))),
}
QUICK = [("small", "long replies"), ("long replies", "small"), ("small", "long prompts")]


def started(groups=1, **router):
    config = RouterConfig(**router)
    shape = Shape(groups, 512, 16, seats=8, step_tokens=64, max_model_len=1024, router=config)
    cluster = Cluster(Network(0), shape)
    cluster.network.run(0.5)
    return cluster


@pytest.mark.parametrize(
    ("heavy", "light"),
    [
        pytest.param(a, b, marks=() if (a, b) in QUICK else pytest.mark.slow)
        for a in SIZES
        for b in SIZES
    ],
)
def test_weights_of_3_and_1_get_tokens_in_that_ratio_whatever_their_sizes(heavy, light):
    cluster = started()
    loads = [Load(cluster, LIGHT, 40, SIZES[light]), Load(cluster, HEAVY, 40, SIZES[heavy])]
    served_during(cluster, loads, 5)
    few, many = served_during(cluster, loads, 40)
    assert many / few == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("fields", [{"call_id": "one"}, {"n": 4}], ids=str)
def test_the_ratio_holds_when_one_tenant_sends_large_calls(fields):
    cluster = started(groups=2)
    sizes = SIZES["small"]
    loads = [Load(cluster, HEAVY, 60, sizes, **fields), Load(cluster, LIGHT, 60, sizes)]
    served_during(cluster, loads, 1)
    many, few = served_during(cluster, loads, 6)
    assert many / few == pytest.approx(3, rel=0.1)


def test_idle_capacity_goes_to_whoever_wants_it_and_is_neither_owed_nor_saved_up():
    cluster, sizes = started(), SIZES["small"]
    trickle, light = Load(cluster, HEAVY, 1, sizes), Load(cluster, LIGHT, 40, sizes)
    few, many = served_during(cluster, [trickle, light], 8)
    assert many > 5 * few
    heavy = Load(cluster, HEAVY, 40, sizes)
    *heavys, lights = served_during(cluster, [trickle, heavy, light], 5)
    assert sum(heavys) / lights == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("streams", [8, 9, 40], ids="{} streams".format)
def test_long_replies_give_seats_back_to_a_tenant_that_is_kept_out_and_lose_no_token(streams):
    cluster = started()
    hog = Load(cluster, LIGHT, streams, lambda rng: (4, 400))
    hog.stopped = True
    served_during(cluster, [hog], 1)
    newcomer = Load(cluster, HEAVY, 1, lambda rng: (4, 20))
    newcomer.stopped = True
    served_during(cluster, [hog], 3)
    assert [client.outcome for client in newcomer.clients] == ["length"]
    assert not any(client.outcome for client in hog.clients)
    for client in hog.clients[8:]:
        client.cancel()
    served_during(cluster, [hog], 20)
    assert {client.outcome for client in hog.clients[:8]} == {"length"}  # each checks its tokens


def test_a_better_priority_goes_first_whatever_the_weights():
    cluster, sizes = started(), SIZES["small"]
    loads = [Load(cluster, HEAVY, 40, sizes, priority=1), Load(cluster, LIGHT, 40, sizes)]
    served_during(cluster, loads, 1)
    patient, urgent = served_during(cluster, loads, 3)
    assert urgent > 10 * patient


def test_a_queue_that_one_tenant_has_filled_still_takes_the_others_within_twice_its_limit():
    cluster, sizes = started(max_queued_requests=12), lambda rng: (4, 400)
    tenants = [LIGHT, HEAVY, *(Tenant(f"t{n}", weight=1000 * 2**n) for n in range(4))]
    loads = [Load(cluster, tenant, 40, sizes) for tenant in tenants]
    admitted = [sum(client.outcome is None for client in load.clients) for load in loads]
    assert admitted[:2] == [9 + 12, 9]
    assert cluster.router.core.view().queued_requests == 24
