"""Audits and their verdicts, over simulated groups that run the real engine."""

from collections import Counter

import pytest

from lockstep.cluster.router.decisions import audits, verdicts
from lockstep.cluster.views import GroupInfo
from lockstep.protos.config import RouterConfig
from lockstep.protos.stats import Gauges
from lockstep.protos.tokens.sequences import TokenSampling
from tests.support.engine.fake_engine import POISON
from tests.support.simulation import processes
from tests.support.simulation.clients import Client
from tests.support.simulation.network import Network
from tests.support.simulation.processes import KILLER, Cluster, Shape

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

    def dispute(self, slot, corruption, refusing=()):
        """Run until g1 has found a mismatch in a reply of g0. Some groups then refuse replays."""
        for _ in self.cluster.listed:
            self.ask()
        self.corrupt(slot, corruption)
        self.send()
        self.network.run(self.network.now + 8, done=lambda: self.view().audits.open_cases)
        for each in refusing:
            self.cluster.listed[each].refuses_until = float("inf")

    def verdicts(self):
        return {name.partition("/")[2] for name in self.counts() if "/" in name}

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


def test_a_prefill_group_audits_a_lone_group():
    audited = Audited(prefill_groups=1)
    assert audited.ask(PROMPT[:2]) == "length"
    assert audited.counts() == {"audits": 1} and audited.audit_tokens()[1]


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
        ({"n": 2, "rounds": 4}, 4),  # only a beam search's first and last rounds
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


@pytest.mark.parametrize("relents", [True, False])
@pytest.mark.parametrize(
    ("groups", "slot", "corruption", "refusing", "verdict"),
    [(2, 0, "bad pages", 0, "inconsistent"), (3, 1, "bad card", 2, "outvoted")],
)
def test_a_refused_replay_decides_nothing_and_is_tried_again(
    monkeypatch, groups, slot, corruption, refusing, verdict, relents
):
    monkeypatch.setattr(verdicts, "CASE_TIMEOUT_S", 30.0)
    audited = Audited(groups)
    audited.dispute(slot, corruption, [refusing])
    audited.settle(20)
    assert not audited.rebuilt() and not audited.verdicts()
    if relents:
        audited.cluster.listed[refusing].refuses_until = 0.0
    audited.settle(15)
    expected = ({slot}, {verdict}) if relents else (set(), {"undecided"})
    assert (audited.rebuilt(), audited.verdicts()) == expected


@pytest.mark.parametrize("refusing", [(0,), (0, 1), (2,), (3,)], ids=str)
def test_groups_that_refuse_do_not_hold_up_a_vote(refusing):
    audited = Audited(4)
    audited.dispute(0, "bad card", refusing)
    audited.settle()
    assert (audited.rebuilt(), audited.verdicts()) == ({0}, {"outvoted"})


def test_a_case_s_replays_go_ahead_of_audits():
    audited = Audited()
    audited.dispute(0, "bad pages")
    for stream in audited.cluster.router._streams.values():
        assert [s.priority for s in stream.held.values() if s.replayed_ids] == [-1]


def test_the_only_group_that_stays_is_not_reloaded(monkeypatch):
    audited = Audited()
    audited.dispute(0, "bad card")
    monkeypatch.setattr(audited.cluster, "_replace", lambda slot: None)  # it is slow to leave
    audited.cluster.drain(audited.cluster.listed[0])
    audited.settle()
    assert all(group.serving for group in audited.view().groups)


def test_the_group_that_is_kept_for_trials_is_no_witness(monkeypatch):
    audited = Audited(3)
    audited.dispute(0, "bad card")
    core, before = audited.cluster.router.core, audited.audit_tokens()[2]
    monkeypatch.setattr(core._dispatcher, "_run_trials", lambda now: None)
    core._dispatcher.quarantine.group = core._groups[2]
    audited.settle()
    assert audited.audit_tokens()[2] == before and not audited.rebuilt()
    core._dispatcher.quarantine.group = None
    audited.settle()
    assert audited.rebuilt() == {0}


@pytest.mark.parametrize("has_errand", [True, False])
def test_a_death_with_an_errand_open_is_not_held_against_the_request_on_trial(has_errand):
    audited = Audited()
    core, network = audited.cluster.router.core, audited.network
    quarantine = core._dispatcher.quarantine
    audited.send(KILLER)
    network.run(60, done=lambda: quarantine.on_trial)
    if has_errand:
        core._auditor._errands.send(quarantine.group, verdicts.WEIGHT_CHECK, network.now)
    network.run(60, done=lambda: not quarantine.on_trial)
    assert bool(quarantine._fell_at) != has_errand


def test_a_lone_group_finds_its_own_bad_page():
    audited = Audited(groups=1)
    audited.ask()
    audited.corrupt(0, "bad pages")
    audited.ask()
    assert audited.rebuilt() == {0} and audited.counts()["audit_verdicts/inconsistent"] == 1


def test_a_conviction_reaches_the_groups_that_were_no_party_to_it():
    audited = Audited(4)
    for _ in range(4):
        audited.ask()
    audited.corrupt(2, "bad pages")  # as if it had taken them from g0
    audited.corrupt(3, "bad weight")
    audited.corrupt(0, "bad pages")
    audited.ask()
    assert audited.rebuilt() == {0, 3} and audited.verdicts() == {"inconsistent", "weights"}
    for _ in range(4):
        audited.ask()
    assert audited.counts()["audit_mismatches"] == 1


def test_a_mismatch_purges_the_pages_of_its_two_groups_even_with_no_conviction():
    audited = Audited(groups=5)
    for slot in range(5):
        audited.corrupt(slot, "bad card")
    audited.ask()
    purged = {slot for slot, leader in audited.cluster.listed.items() if leader.store.is_wary}
    assert (purged, audited.verdicts()) == ({0, 1}, {"undecided"})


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
    assert {group.slot for group in audited.view().groups if group.at_fault} == {0}
    client = audited.send()
    audited.network.run(audited.network.now + 8, done=lambda: audited.view().sequences)
    assert audited.view().seat_usage == 1 / Shape.seats
    audited.settle()
    assert client.outcome == "length"
    before = audited.cluster.listed[0].engine.load
    assert [audited.ask(), audited.ask()] == ["length"] * 2
    assert audited.cluster.listed[0].engine.load == before
    audited.settle(100)
    assert audited.epochs()[0] > epochs[-1]


def test_the_replies_of_weights_that_were_replaced_wait_for_no_audit(monkeypatch):
    audited = Audited(groups=1, seats=16)
    client = audited.send(n=16)
    audited.network.run(60, done=lambda: client.outcome)
    monkeypatch.setattr(
        processes, "GroupInfo", lambda *fields, **_: GroupInfo(*fields, fingerprint="new")
    )
    audited.cluster.listed[0].kill()
    audited.settle(30)
    assert (audited.counts(), audited.view().audits.pending) == ({"audits_dropped": 16}, 0)
    audited.ask()
    assert audited.counts()["audits"] == 1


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
