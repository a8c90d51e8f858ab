"""One seed's cluster, traffic and disasters, and what must hold when they are over."""

import logging
from collections import Counter
from unittest import mock

from lockstep.cluster.router.decisions import audits, dispatch, verdicts
from lockstep.cluster.stats import catalog
from lockstep.protos.config import RouterConfig
from lockstep.protos.tenants import Sender
from lockstep.protos.tokens.sequences import TokenSampling
from lockstep.workers.pages import saver
from tests.support.engine.fake_engine import POISON, VOCAB_SIZE
from tests.support.simulation.clients import Client
from tests.support.simulation.corruption import CORRUPTIONS
from tests.support.simulation.doors import Doors
from tests.support.simulation.neighbours import LOADS, check_fairness
from tests.support.simulation.network import Network
from tests.support.simulation.pages import check_what_the_router_knows, small_moves
from tests.support.simulation.processes import KILLER, PERIOD_S, Cluster, Shape
from tests.support.simulation.tenants import TEAM

TRAFFIC_S = 2.0
PATIENCE_S = 300.0
AUDIT_WAIT_S = 20.0  # for a group that may never come
GROUP_DISASTERS = ("kill", "kill", "freeze", "stick", "cut_off", "drain", "drain")


def simulate(seed, groups=None):
    """Run one seed and return a tally of what happened. A failure names the seed."""
    try:
        # The router survives a sink that raises, but here that is how a sink reports a fault.
        core_logger = logging.getLogger("lockstep.cluster.router.decisions.core")
        with (
            mock.patch.object(core_logger, "exception", _raise),
            mock.patch.object(audits.logger, "disabled", True),
            mock.patch.object(saver.logger, "disabled", True),
            small_moves(),
            mock.patch.object(audits, "MAX_WAIT_S", AUDIT_WAIT_S),
            mock.patch.object(dispatch, "RECLAIM_AFTER_S", 0.05),  # replies here are short
            mock.patch.object(verdicts, "CASE_TIMEOUT_S", AUDIT_WAIT_S),
        ):
            return _run(Network(seed), groups)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error


def _raise(message):
    raise


def _run(network, groups):
    rng = network.rng
    cluster = Cluster(network, _shape(rng, groups or rng.randint(1, 4)))
    network.run(0.1)
    network.hostile = True
    scale = max(1, cluster.shape.groups // 3)
    stems = [_tokens(rng, rng.randint(1, 36)) for _ in range(3 * scale)]
    doors = Doors(cluster, rng.choice((1, 1, 2, 4)) if groups is None else 1 + groups // 16)
    tenants = TEAM[: rng.choice((1, 2, len(TEAM)))]
    clients = [
        _client(cluster, stems, doors, Sender(rng.choice(tenants), visit))
        for visit in range(rng.randint(8, 24) * scale)
    ]
    for _ in range(rng.choice((0, 0, 1, 2))):
        network.after(rng.uniform(0, TRAFFIC_S), doors.kill_one)
    disasters = rng.choices((*GROUP_DISASTERS, "router", "stats"), k=rng.randint(0, 5))
    disasters += rng.choices(GROUP_DISASTERS, k=scale - 1)
    if cluster.shape.audit_fraction:
        disasters += rng.choices((*CORRUPTIONS, "refuse"), k=rng.randint(0, 3))
    for disaster in disasters:
        network.after(rng.uniform(0, TRAFFIC_S), _strike, cluster, disaster)
    network.run(TRAFFIC_S + 0.1)
    network.hostile = False

    # A client whose door or router died has seen its connection break: that is its outcome.
    waiting = list(clients)
    while waiting := [c for c in waiting if c.outcome is None and c.door.alive]:
        assert network.now < PATIENCE_S, f"{len(waiting)} requests have no outcome"
        network.run(network.now + 2 * PERIOD_S)
    while doors.under_way or not _is_quiet(cluster):
        assert network.now < PATIENCE_S, "the cluster did not come to rest"
        network.run(network.now + 2 * PERIOD_S)
    network.run(network.now + 2.5 * PERIOD_S)
    _check_rest(cluster)
    check_what_the_router_knows(cluster)
    doors.check_rest()
    _check_counters(cluster, clients)
    if cluster.shape.audit_fraction:
        _check_audits(cluster)
    check_fairness(cluster, rng.choice(list(LOADS)))
    tally = Counter(client.outcome or "disconnected" for client in clients) + Counter(disasters)
    tally += Counter("lost its door" for c in clients if c.router.alive and not c.outcome)
    tally += Counter("outgrown" for client in clients if client.outgrown)
    counters = (catalog.FAILOVERS, catalog.CULPRITS, catalog.WORK["preemptions"])
    shown = cluster.stats.shown.items()
    tally += Counter({k: n for k, n in shown if k.startswith(("audit", "kv_pages"))})
    return tally + Counter({c.name: cluster.stats.shown[c.name] for c in counters})


def _shape(rng, groups):
    router = RouterConfig(
        max_queued_requests=rng.choice((3, 100_000, 100_000)),
        routing_policy=rng.choice(("cache_aware", "least_loaded", "round_robin")),
        prefill_min_tokens=16,
        heartbeat_timeout_s=1.5,
        step_timeout_s=1.5,
        failover_timeout_s=rng.choice((0.75, 100, 100)),
    )
    pages, seats, smaller = map(rng.choice, ((16, 24, 64), (2, 8, 8), (None, None, 6)))
    windows = rng.choice(((None,), (None,), (None, 6, 6), (None, 13), (8,)))
    return Shape(
        groups,
        pages,
        seats=seats,
        odd_epoch_pages=smaller,
        router=router,
        windows=windows,
        audit_fraction=rng.choice((0.0, 0.0, 0.3, 1.0)),
        kinds_of_card=rng.choice((1, 1, 1, 2)),
        state_slots=rng.choice((0, 0, 2 * seats, 8 * seats)),
        prefill_groups=rng.choice((0, 0, groups // 2)),
        memory_bytes=rng.choice((0, 0, 10_000, 100_000)),
        has_folder=rng.random() < 0.3,
    )


def _tokens(rng, length):
    return tuple(rng.choices(range(8, VOCAB_SIZE), k=length))


def _client(cluster, stems, doors, sender):
    network, rng = cluster.network, cluster.network.rng
    prompt_ids = rng.choice(stems) + _tokens(rng, rng.randint(0, 4))
    if (chance := rng.random()) < 0.03:
        prompt_ids = (*prompt_ids, POISON)
    elif chance < 0.03 + 0.045 / len(stems):  # about one run in five has one
        prompt_ids = KILLER + prompt_ids
    rounds = rng.choice((1, 1, 1, 1, 3))
    max_tokens = rng.choice((0, 1, 3, 5, 8, 20)) if rounds == 1 else 1
    max_tokens = min(max_tokens, cluster.shape.max_model_len - len(prompt_ids))  # as a door does
    client = Client(
        cluster,
        prompt_ids,
        TokenSampling(max_tokens, seed=rng.getrandbits(64), temperature=rng.choice((0.0, 1.0))),
        n=rng.choice((1, 1, 1, 3)),
        rounds=rounds,
        stop_after=rng.choice((None, None, None, 2)),
        priority=rng.choice((0, 0, -1, 5)),
        cache_salt=rng.choice(("", "", "tenant")),
        call_id=rng.choice(("", "", "", "call")),
        sender=sender,
        request_id="twin" if rng.random() < 0.1 else str(sender.visit),
    )
    # Bursts fill the queues.
    sent_s = network.now + rng.choice((0.0, TRAFFIC_S / 2, rng.uniform(0, TRAFFIC_S)))
    network.at(sent_s, client.send, doors)
    if rng.random() < 0.15:
        network.at(sent_s + rng.uniform(0, 0.5), client.cancel)
    return client


def _strike(cluster, disaster):
    if disaster == "router":
        cluster.restart_router()
    elif disaster == "stats":
        cluster.stats.restart()
    elif cluster.listed:
        leader = cluster.network.rng.choice(list(cluster.listed.values()))
        if disaster == "drain":
            cluster.drain(leader)
        elif disaster in CORRUPTIONS:
            leader.model.corrupt(disaster)
        elif disaster == "refuse":
            leader.refuses_until = cluster.network.now + 2 * verdicts.RETRY_S
        elif disaster == "freeze":
            leader.frozen = True
        elif disaster == "stick":
            leader.stuck_at = cluster.network.now
        else:
            getattr(leader, disaster)()


def _is_quiet(cluster):
    """Whether every group is rebuilt and idle, and the router has heard so."""
    view = cluster.router.core.view()
    if view.audits and (view.audits.pending or view.audits.open_cases):
        return False
    heard = {(group.epoch, group.load) for group in view.groups if group.serving}
    return len(cluster.listed) == cluster.shape.groups and all(
        (leader.info.epoch, leader.engine.load) in heard
        and leader.alive
        and not (leader.info.draining or leader.is_cut_off)
        and not (leader.engine.has_work or leader.frozen or leader.stuck_at)
        for leader in cluster.listed.values()
    )


def _check_rest(cluster):
    view = cluster.router.core.view()
    assert (view.sequences, view.queued_requests, view.queued_tokens) == (0, 0, 0)
    assert not any(group.assigned for group in view.groups), "a seat leaked"
    assert not any(g.engine.load.used_pages for g in cluster.listed.values()), "a page leaked"


def _check_audits(cluster):
    """That no sound group is convicted is checked at every tick. The groups are healed after."""
    models = [leader.model for leader in cluster.leaders.values()]
    if not any(model.was_corrupted for model in models):
        assert not cluster.stats.shown["audit_mismatches"], "an audit raised a false alarm"
    for model in models:
        model.heal()


def _check_counters(cluster, clients):
    shown = cluster.stats.shown
    true = sum((client.counts for client in clients), Counter())
    # A router that dies takes with it what was not yet acknowledged, and no more. A door takes
    # what it had not yet told the router.
    least = sum((client.counts for client in clients if client.door.alive), Counter())
    least = sum((dead.acknowledged for dead in cluster.routers[:-1]), least)
    finishes = [catalog.FINISHED.key(reason) for reason in catalog.FINISHED.label_values]
    usage = [c.key(tenant.name) for c in catalog.TENANT_USAGE.values() for tenant in TEAM]
    for key in ("prompt_tokens", "generation_tokens", *finishes, *usage):
        assert least[key] <= shown[key] <= true[key], f"{key} is {shown[key]}, not {true[key]}"
    events = shown[catalog.PER_REQUEST["e2e_s"].key_for(0.0)]
    assert events == sum(shown[key] for key in finishes), "an event was lost or counted twice"
    live, ever = (
        sum(leader.engine.load.computed_tokens for leader in leaders.values())
        for leaders in (cluster.listed, cluster.leaders)
    )
    assert live <= shown["computed_tokens"] <= ever, "the leaders' work was miscounted"
