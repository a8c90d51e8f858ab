"""Audits and their verdicts, over simulated groups that run the real engine."""

from collections import Counter

import pytest

from lockstep.cluster.router.decisions import audits
from lockstep.protos.config import RouterConfig
from lockstep.protos.sequences import TokenSampling
from lockstep.protos.stats import Gauges
from tests.support.engine.fake_engine import POISON
from tests.support.simulation.clients import Client
from tests.support.simulation.network import Network
from tests.support.simulation.processes import Cluster, Shape

PROMPT = tuple(range(8, 30))
RULES = TokenSampling(6, seed=1, temperature=1.0, ignore_eos=True)


class Audited:
    """A cluster at rest, whose groups get the requests in turn, from g0 on."""

    def __init__(self, groups=2, fraction=1.0, **shape):
        router = RouterConfig(routing_policy="round_robin")
        shape = Shape(groups, router=router, audit_fraction=fraction, **shape)
        self.network = Network(0)
        self.cluster = Cluster(self.network, shape)
        self.network.run(1.0)
        self._epochs = self.epochs()

    def send(self, prompt=PROMPT, rules=RULES, **fields):
        client = Client(self.cluster, prompt, rules, **fields)
        client.send()
        return client

    def ask(self, *arguments, **fields):
        client = self.send(*arguments, **fields)
        self.settle()
        return client.outcome

    def settle(self, seconds=8):
        self.network.run(self.network.now + seconds)

    def corrupt(self, slot, corruption):
        self.cluster.listed[slot].model.corrupt(corruption)

    def epochs(self):
        return {slot: leader.info.epoch for slot, leader in self.cluster.listed.items()}

    def rebuilt(self):
        return {slot for slot, epoch in self.epochs().items() if epoch != self._epochs[slot]}

    def audit_tokens(self):
        return [g.engine.load.audit_tokens for _, g in sorted(self.cluster.listed.items())]

    def view(self):
        return self.cluster.router.core.view()

    def counts(self):
        values = self.cluster.router.ledger.report(Gauges(), 0.0).router.values
        return +Counter({name: n for name, n in values.items() if name.startswith("audit")})


def test_another_group_audits_and_only_work_is_counted():
    audited = Audited()
    assert audited.ask() == "length"
    assert audited.counts() == {"audits": 1}
    assert audited.audit_tokens() == [0, len(PROMPT) + 5]
    shown = audited.cluster.stats.shown
    assert (shown["prompt_tokens"], shown["generation_tokens"]) == (len(PROMPT), 6)
    assert shown["computed_tokens"] == 2 * shown["audit_tokens"] == 2 * (len(PROMPT) + 5)


def test_the_share_is_audited():
    audited = Audited(fraction=0.25)
    for _ in range(200):
        audited.send((8,), TokenSampling(1))
    audited.settle(30)
    assert 35 < audited.counts()["audits"] == audited.counts().total() < 65


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"n": 3}, 3),
        ({"n": 2, "rounds": 4}, 2),  # only a beam search's last round
        ({"stop_after": 2}, 1),
        ({"rules": TokenSampling(0, prompt_logprobs=1)}, 1),
        ({"prompt": (*PROMPT, POISON)}, 1),
    ],
    ids=str,
)
def test_every_ending_is_audited(fields, count):
    audited = Audited()
    audited.ask(**fields)
    assert audited.counts() == {"audits": count}


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize(
    ("corruption", "slot", "verdict"),
    [
        ("bad weight", 0, "weights"),
        ("bad weight", 1, "weights"),
        ("bad pages", 0, "inconsistent"),
        ("bad card", 0, "outvoted"),
        ("bad card", 1, "outvoted"),
    ],
)
def test_the_first_audit_finds_the_group_at_fault(groups, corruption, slot, verdict):
    audited = Audited(groups)
    for _ in range(groups):
        audited.ask()
    audited.corrupt(slot, corruption)
    assert audited.ask() == "length"
    found = {"audit_mismatches": 1, f"audit_verdicts/{verdict}": 1}
    assert audited.counts() == {"audits": groups + 1, **found}
    # With no third group to ask, the auditor is loaded afresh to decide.
    reloaded = {1} if (groups, verdict) == (2, "outvoted") else set()
    assert audited.rebuilt() == {slot} | reloaded
    (told,) = audited.view().audits.verdicts
    assert told.startswith(f"g{slot} ") and not audited.view().audits.open_cases


def test_a_lone_group_finds_its_own_bad_page():
    audited = Audited(groups=1)
    audited.ask()
    audited.corrupt(0, "bad pages")
    audited.ask()
    assert audited.rebuilt() == {0} and audited.counts()["audit_verdicts/inconsistent"] == 1


def test_a_convicted_group_s_requests_go_on_and_are_not_suspected():
    audited = Audited()
    audited.corrupt(0, "bad weight")
    audited.send(rules=TokenSampling(1))
    clients = [audited.send(rules=TokenSampling(40, ignore_eos=True)) for _ in range(2)]
    audited.network.run(60, done=lambda: audited.counts()["audit_verdicts/weights"])
    tickets = {flight.ticket for flight in audited.cluster.router.core._flights.values()}
    assert sorted((t.resumed, t.deaths) for t in tickets) == [(False, 0), (True, 0)]
    audited.settle()
    assert [client.outcome for client in clients] == ["length"] * 2


def test_the_part_of_a_reply_that_a_dead_group_spoiled_convicts_no_other():
    audited = Audited()
    audited.corrupt(0, "bad card")
    client = audited.send(rules=TokenSampling(30, ignore_eos=True))
    audited.network.run(60, done=lambda: client.counts["generation_tokens"] > 3)
    audited.cluster.listed[0].kill()
    audited.settle()
    assert audited.rebuilt() == {0} and audited.counts()["audit_verdicts/outvoted"] == 1


def test_groups_that_all_differ_convict_none():
    audited = Audited(groups=5)
    for slot in range(5):
        audited.corrupt(slot, "bad card")
    audited.ask()
    assert audited.counts()["audit_verdicts/undecided"] == 1 and not audited.rebuilt()


def test_groups_with_different_fingerprints_never_audit_each_other():
    audited = Audited(kinds_of_card=2)
    audited.ask()
    assert audited.audit_tokens()[1] == 0 and audited.counts() == {"audits": 1}
    client = audited.send(rules=TokenSampling(30, ignore_eos=True))
    audited.network.run(60, done=lambda: client.counts["generation_tokens"] > 3)
    audited.cluster.listed[1].kill()
    audited.settle()
    assert audited.counts() == {"audits": 1, "audits_dropped": 1}


def test_a_slot_that_keeps_failing_is_set_aside_until_it_may_be_rebuilt(monkeypatch):
    monkeypatch.setattr(audits, "REBUILD_WINDOW_S", 100.0)
    audited, epochs = Audited(), []
    for _ in range(audits.MAX_REBUILDS + 1):
        audited.corrupt(0, "bad weight")
        audited.ask()
        epochs.append(audited.epochs()[0])
    assert len(set(epochs)) == audits.MAX_REBUILDS and epochs[-1] == epochs[-2]
    assert "its next rebuild waits" in audited.view().audits.verdicts[-1]
    before = audited.cluster.listed[0].engine.load
    assert [audited.ask(), audited.ask()] == ["length"] * 2
    assert audited.cluster.listed[0].engine.load == before
    audited.settle(100)
    assert audited.epochs()[0] > epochs[-1]


@pytest.mark.parametrize(("limit", "value"), [("MAX_BACKLOG", 3), ("MAX_BACKLOG_TOKENS", 90)])
def test_the_backlog_is_bounded_and_shows_in_no_gauge(monkeypatch, limit, value):
    monkeypatch.setattr(audits, limit, value)
    audited = Audited(seats=16)
    client = audited.send(n=16)
    audited.network.run(60, done=lambda: client.outcome)
    view = audited.view()
    assert view.audits.pending == 3
    assert (view.sequences, view.queued_requests, view.queued_tokens, view.seat_usage) == (0,) * 4
    audited.network.run(60, done=lambda: audited.view().groups[1].load.audit_tokens)
    load = audited.view().groups[1].load
    assert (load.running, load.waiting, load.used_pages) == (0, 0, 0)
    audited.settle()
    assert audited.counts() == {"audits": 3, "audits_dropped": 13}


@pytest.mark.parametrize(("end", "count"), [("kill", "audits_dropped"), ("drain", "audits")])
def test_an_audit_moves_on_unless_it_may_have_killed_its_group(end, count):
    audited = Audited()
    client = audited.send(tuple(range(8, 60)))
    audited.network.run(60, done=lambda: client.outcome)
    leader = audited.cluster.listed[1]
    leader.stuck_at = audited.network.now
    leader.kill() if end == "kill" else audited.cluster.drain(leader)
    audited.settle()
    assert audited.rebuilt() == {1} and audited.counts() == {count: 1}


def test_with_no_fraction_nothing_is_audited():
    audited = Audited(fraction=0.0)
    assert audited.ask() == "length" and audited.audit_tokens() == [0, 0]
    assert not audited.counts() and audited.view().audits is None
