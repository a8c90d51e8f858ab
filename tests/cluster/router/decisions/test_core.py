"""The router's decisions, one at a time. The simulation tests them together."""

from itertools import count

import pytest

from lockstep.cluster.router.decisions import quarantine, waiting
from lockstep.cluster.router.decisions.books import MOST_OVERFILL
from lockstep.cluster.router.decisions.core import IDS_PER_INCARNATION, TICK_S, Router
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.views import GroupInfo
from lockstep.protos.config import GroupConfig, RouterConfig
from lockstep.protos.errors import (
    GenerationError,
    InvalidRequestError,
    QueueFullError,
    UnavailableError,
)
from lockstep.protos.model import Adapter
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import (
    GroupCapacity,
    GroupLoad,
    SequenceUpdate,
    StepReport,
    Submission,
    TokenSampling,
)
from tests.support.counting import count_calls

LONG = tuple(range(400))


class Bench:
    """A router whose groups the test plays. A group of one seat has room for two sequences."""

    def __init__(self, groups=1, seats=1, incarnation=0, **config):
        self.router = Router(RouterConfig(**config), GroupConfig(), incarnation, self, Ledger(0))
        self.now = 0.0
        self.held = {}  # by slot, then by id
        self.failed = []
        self.updates = {}
        self.epochs = dict.fromkeys(range(groups), 1)
        self.limits = dict.fromkeys(range(groups), 4096)  # on a sequence's tokens
        self._seats = seats
        self._numbers, self._ids = count(), count()
        self.publish()

    def open(self, info):
        self.held[info.slot] = {}

    def close(self, slot):
        del self.held[slot]

    def report_failed(self, slot, epoch, reason):
        self.failed.append((slot, reason))

    def submit(self, slot, submissions):
        self.held[slot].update((s.sequence_id, s) for s in submissions)

    def abort(self, slot, sequence_ids):
        for sequence_id in sequence_ids:
            self.held[slot].pop(sequence_id, None)

    def info_of(self, slot, draining):
        capacity = GroupCapacity(4096, 16, self._seats, self.limits[slot])
        return GroupInfo(slot, self.epochs[slot], "", capacity, draining)

    def publish(self, draining=()):
        infos = [self.info_of(slot, slot in draining) for slot in self.epochs]
        self.router.set_groups(next(self._numbers), infos, self.now)
        for slot in list(self.held):
            self.report(slot)

    def send(self, prompt_ids=(1,), admitted=False, seed=0, sink=None, rules=None, **fields):
        i = next(self._ids)
        self.updates[i] = []
        scope = {name: fields.pop(name) for name in ("cache_salt", "adapter") if name in fields}
        prompt = TokenPrompt(prompt_ids, **scope)
        submission = Submission(i, prompt, TokenSampling(1000, seed, **rules or {}), **fields)
        self.router.submit([submission], sink or self.updates[i].append, admitted, self.now)
        return i

    def report(self, slot, *updates, stalled_s=0.0, **load):
        report = StepReport(updates, GroupLoad(**load))
        self.router.on_report(slot, self.epochs[slot], report, stalled_s, self.now)

    def advance(self, i, tokens=(9,), finish=None):
        slot = self.where(i)
        attempt = (self.held[slot].pop(i) if finish else self.held[slot][i]).attempt
        self.report(slot, SequenceUpdate(i, attempt, tokens, finish))

    def where(self, i):
        return next((slot for slot, held in self.held.items() if i in held), None)

    def kill(self, slot):
        self.router.on_failure(slot, self.epochs[slot], "killed", self.now)

    def rebuild(self, slot):
        self.epochs[slot] += 1
        self.publish()

    def wait(self, seconds, beating=True, **load):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for slot in list(self.held) if beating else ():
                self.report(slot, **load)
            self.router.tick(self.now)

    def error(self, i):
        return self.updates[i][-1].error if self.updates[i] else None


def test_work_waits_in_the_router_for_whichever_group_frees_first():
    bench = Bench(groups=2)
    ids = [bench.send() for _ in range(5)]
    assert [bench.where(i) for i in ids] == [0, 1, 0, 1, None]
    bench.now = 3.0
    bench.advance(ids[1], finish="stop")
    assert bench.where(ids[4]) == 1
    bench.advance(ids[4])
    assert bench.updates[ids[4]][0].queue_s == 3.0


def test_a_group_gets_a_few_steps_of_prompts_ahead_and_no_more():
    bench = Bench(seats=256)
    ids = [bench.send(tuple(range(i, i + 1000))) for i in range(5)]
    assert list(bench.held[0]) == ids[:2]
    bench.advance(ids[0])
    assert list(bench.held[0]) == ids[:3]


def test_cached_prompts_do_not_count_as_backlog():
    bench = Bench(seats=256)
    assert len([bench.send(LONG) for _ in range(50)]) == len(bench.held[0])


def test_a_group_out_of_pages_is_sent_one_ticket_at_a_time():
    bench = Bench(seats=256)
    bench.report(0, preempted=1)
    assert [bench.where(bench.send()) for _ in range(2)] == [0, None]


def test_an_idle_group_takes_a_ticket_that_waits_inside_another():
    bench = Bench(groups=2)
    first, other, stuck = (bench.send() for _ in range(3))
    bench.advance(first)
    bench.advance(other, finish="stop")
    bench.wait(1, running=1, waiting=1)
    assert (bench.where(first), bench.where(stuck)) == (0, 1)


@pytest.mark.parametrize("limit", [{"max_queued_requests": 2}, {"max_queued_tokens": 25}])
def test_a_full_queue_refuses_at_once_but_never_admitted_work(limit):
    bench = Bench(**limit)
    ids = [bench.send((1,) * 10) for _ in range(4)]
    with pytest.raises(QueueFullError):
        bench.send((1,) * 10)
    bench.router.abort([bench.send((1,) * 10, admitted=True), ids[-1]], bench.now)
    bench.send((1,) * 10)
    view = bench.router.view()
    assert (view.queued_requests, view.queued_tokens, view.sequences) == (2, 20, 4)


@pytest.mark.parametrize(
    "rules",
    [
        {"allowed_token_ids": tuple(range(99))},
        {"stop_token_ids": tuple(range(99))},
        {"logit_bias": ((1, 1.0),) * 49, "stop_token_ids": (1,)},
        {"bad_words": ((1, 2, 3),) * 33},
        {"grammar": "x" * 396},
    ],
    ids=lambda rules: next(iter(rules)),
)
def test_what_a_request_holds_besides_its_prompt_counts_against_the_queue(rules):
    bench = Bench(max_queued_tokens=199)
    for _ in range(3):
        bench.send(rules=rules)
    with pytest.raises(QueueFullError, match=r"100 of at most 199 .* counts as 100"):
        bench.send(rules=rules)
    bench.send((1,) * 99)


def test_further_choices_count_against_the_queue():
    bench = Bench(max_queued_tokens=1000)
    bench.send(), bench.send()
    choices = [Submission(10 + i, TokenPrompt((1,)), TokenSampling(1), choice=i) for i in range(33)]
    with pytest.raises(QueueFullError):
        bench.router.submit(choices, print, False, bench.now)
    bench.router.submit(choices[:32], print, False, bench.now)


def test_a_queue_of_no_length_still_lets_groups_fill():
    bench = Bench(max_queued_requests=0)
    bench.router.check_queue()
    assert [bench.where(bench.send()) for _ in range(2)] == [0, 0]
    with pytest.raises(QueueFullError):
        bench.send()


def test_priority_orders_the_queue_and_yet_nothing_starves():
    bench = Bench()
    bench.send(), bench.send()
    low = bench.send(priority=2**31 - 1)
    while bench.where(low) is None:
        urgent = bench.send(priority=-1)
        bench.now += 1
        bench.advance(next(iter(bench.held[0])), finish="stop")
        assert bench.where(urgent) == 0 or bench.where(low) == 0
    assert waiting.OVERDUE_S <= bench.now <= waiting.OVERDUE_S + waiting.OVERDUE_TURN


def test_calls_take_turns_in_the_queue():
    bench = Bench()
    bench.send(), bench.send()
    ids = [bench.send(call_id=call_id) for call_id in "aaaabb"] + [bench.send()]
    order = []
    while bench.held[0]:
        order.append(next(iter(bench.held[0])))
        bench.advance(order[-1], finish="stop")
    assert [ids.index(i) for i in order[2:]] == [0, 4, 6, 1, 5, 2, 3]


@pytest.mark.parametrize("load", [{"call_id": "large"}, {"priority": 1}], ids=str)
def test_a_full_group_is_sent_as_much_as_it_would_put_first(load):
    bench = Bench(seats=32)
    large = [bench.send(**load) for _ in range(2048)]
    assert list(bench.held[0]) == large[:34]
    small = [bench.send() for _ in range(50)]
    assert list(bench.held[0])[34:] == small[: 34 if "priority" in load else 32]


def test_ever_better_priorities_meet_the_limit_of_the_queue():
    bench = Bench(max_queued_requests=3)
    with pytest.raises(QueueFullError):
        for priority in range(100):
            bench.send(priority=-priority)
    assert len(bench.held[0]) == 2 * MOST_OVERFILL
    bench.advance(0, finish="stop")
    assert list(bench.held[0])[-1] == priority - 1


def test_a_short_prompt_passes_long_ones_in_the_queue():
    bench = Bench(seats=256)
    long = [bench.send(tuple(range(i, i + 4000))) for i in range(5)]
    short = bench.send()
    assert list(bench.held[0]) == [*long[:2], short]


def test_serving_a_request_takes_no_more_calls_with_10_000_waiting():
    def calls(queued):
        bench = Bench()
        for _ in range(queued):
            bench.send()

        def serve():
            for _ in range(20):
                bench.router.abort([bench.send()], bench.now)
                bench.advance(next(iter(bench.held[0])), finish="stop")
                bench.wait(TICK_S)
                bench.router.view()

        return count_calls(serve)

    assert calls(10_000) <= calls(100)


def test_a_family_returns_to_its_group_even_when_that_is_full():
    bench = Bench(groups=2, routing_policy="round_robin")
    bench.advance(bench.send(family=77), finish="length")
    for _ in range(5):
        bench.send()
    assert bench.where(bench.send(family=77, admitted=True)) == 0


@pytest.mark.parametrize(
    ("policy", "salt", "slots"),
    [
        ("cache_aware", "", [0, 0, 0, 0, 0, 1]),
        ("cache_aware", "another tenant", [0, 1]),
        ("least_loaded", "", [0, 1, 0, 1]),
        ("round_robin", "", [0, 1, 0, 1]),
    ],
)
def test_a_prefix_draws_requests_until_its_group_is_overloaded(policy, salt, slots):
    bench = Bench(groups=2, seats=64, routing_policy=policy)
    ids = [bench.send(LONG), *(bench.send((*LONG, 1), cache_salt=salt) for _ in slots[1:])]
    assert [bench.where(i) for i in ids] == slots


def test_failover_resumes_from_the_last_delivered_token_ahead_of_the_queue():
    bench = Bench(groups=2)
    moved, other, *_, queued = (bench.send() for _ in range(5))
    bench.advance(moved, (4, 5))
    bench.kill(0)
    bench.report(0, SequenceUpdate(moved, 0, (6,)))
    bench.advance(other, finish="stop")
    assert (bench.held[1][moved].output_ids, bench.held[1][moved].attempt) == ((4, 5), 1)
    assert bench.where(queued) is None
    assert [update.token_ids for update in bench.updates[moved]] == [(4, 5)]


def on_a_smaller_pool(groups, prompt_ids=(1,)):
    """A request whose group came back with room for 3 tokens, while the others were away."""
    bench = Bench(groups)
    i = bench.send(prompt_ids)
    for slot in reversed(range(groups)):
        bench.kill(slot)
    bench.limits[0] = 3
    for slot in range(groups):
        bench.rebuild(slot)
    assert bench.where(i) == 0
    return bench, i


def test_a_reply_that_outgrows_a_smaller_pool_goes_on_in_a_larger_one():
    bench, i = on_a_smaller_pool(groups=2)
    bench.advance(i, (4, 5), finish="length")
    assert bench.held[1][i].output_ids == (4, 5)
    assert [(update.token_ids, update.finish) for update in bench.updates[i]] == [((4, 5), None)]


def test_so_does_a_prompt_that_it_refuses():
    bench, i = on_a_smaller_pool(groups=2, prompt_ids=(1, 2, 3))
    bench.advance(i, (), finish="error")
    assert (bench.where(i), bench.updates[i]) == (1, [])


@pytest.mark.parametrize(("finish", "outcome"), [("length", "error"), ("stop", "stop")])
def test_with_no_larger_pool_a_cut_reply_is_an_error_and_a_whole_one_is_not(finish, outcome):
    bench, i = on_a_smaller_pool(groups=1)
    bench.advance(i, (4, 5), finish)
    assert (bench.updates[i][0].token_ids, bench.updates[i][-1].finish) == ((4, 5), outcome)
    assert isinstance(bench.error(i), UnavailableError) == (outcome == "error")
    assert bench.router.view().sequences == 0


def test_adapters_are_told_as_running_or_waiting_wherever_their_requests_are():
    bench, (a, b, c) = Bench(), (Adapter(name, None, name) for name in "abc")
    ids = [bench.send(adapter=adapter) for adapter in (a, b, c, c, None)]
    bench.advance(ids[0])
    bench.router.abort([ids[2]], bench.now)
    assert bench.router.adapters() == ({a}, {b, c})
    bench.router.abort(ids[::-1], bench.now)
    assert bench.router.adapters() == (set(), set())


def test_silence_fences_a_group_and_the_supervisor_is_told_until_it_acts():
    bench = Bench(heartbeat_timeout_s=2)
    bench.wait(10)
    assert not bench.failed
    bench.wait(5, beating=False)
    assert bench.failed == [(0, "it has sent no heartbeat for 2 s")] * 2
    bench.report(0)
    assert not bench.router.serving


def test_a_timeout_shorter_than_a_tick_fences_no_live_group():
    bench = Bench(heartbeat_timeout_s=TICK_S / 2)
    bench.wait(5)
    assert not bench.failed


def test_a_group_with_late_heartbeats_gets_no_work_until_it_is_heard():
    bench = Bench()
    bench.wait(3, beating=False)
    i = bench.send()
    assert bench.where(i) is None
    bench.wait(TICK_S)
    assert bench.where(i) == 0


def test_a_pause_of_the_router_itself_fences_nothing():
    bench = Bench(heartbeat_timeout_s=2)
    bench.wait(1)
    bench.router.tick(bench.now + 3600)
    assert bench.router.serving


def test_a_stuck_engine_is_fenced_though_its_heartbeats_go_on():
    bench = Bench(step_timeout_s=120)
    bench.report(0, stalled_s=119)
    assert not bench.failed
    bench.report(0, stalled_s=121)
    assert bench.failed == [(0, "it has finished no step for 121 s")]


def test_with_no_group_new_requests_are_refused_and_admitted_ones_wait_to_a_limit():
    bench = Bench(failover_timeout_s=30)
    i = bench.send()
    bench.kill(0)
    with pytest.raises(UnavailableError):
        bench.send()
    bench.wait(29)
    bench.rebuild(0)
    assert bench.where(i) == 0
    bench.kill(0)
    bench.wait(29)
    assert bench.error(i) is None
    bench.wait(2)
    assert isinstance(bench.error(i), UnavailableError)


def suspects_of_two_deaths(prompts):
    bench = Bench(groups=2, seats=8)
    bench.kill(1)
    ids = [bench.send(prompt) for prompt in prompts]
    for _ in range(2):
        bench.kill(0)
        bench.rebuild(0)
    bench.rebuild(1)
    return bench, ids


def test_suspects_are_tried_apart_on_one_slot_and_the_culprit_is_remembered():
    bench, (before, culprit, after) = suspects_of_two_deaths([(1,), (2,), (3,)])
    assert bench.where(bench.send()) == 1
    assert list(bench.held[0]) == [before]
    bench.advance(before, (9,) * quarantine.TRIAL_TOKENS)
    assert (list(bench.held[0]), bench.where(before)) == ([culprit], 1)

    bench.kill(0)
    assert (bench.error(culprit), bench.where(after)) == (None, None)
    bench.rebuild(0)
    bench.advance(after, finish="stop")
    bench.kill(0)
    assert isinstance(bench.error(culprit), GenerationError)
    bench.rebuild(0)
    assert bench.where(bench.send((2,), cache_salt="another tenant")) == 0
    with pytest.raises(InvalidRequestError, match="stopped a group"):
        bench.send((2,), seed=123)
    follow_up = bench.send((2,), admitted=True)
    bench.wait(TICK_S)
    assert isinstance(bench.error(follow_up), GenerationError)
    bench.now += quarantine.CULPRIT_MEMORY_S
    assert bench.where(bench.send((2,))) is not None


@pytest.mark.parametrize("kills", range(1, quarantine.MAX_DEATHS_ON_TRIAL))
def test_kills_that_a_request_does_not_repeat_leave_it_free(kills):
    bench, (harmless,) = suspects_of_two_deaths([(1,)])
    for _ in range(kills):
        bench.kill(0)
        bench.rebuild(0)
        bench.advance(harmless, (9,))
    bench.advance(harmless, (9,) * quarantine.TRIAL_TOKENS)
    assert bench.error(harmless) is None
    assert {bench.where(bench.send((1,), seed=seed)) for seed in range(16)} == {0, 1}


def test_a_fault_that_wanders_costs_only_so_many_groups():
    bench, (culprit,) = suspects_of_two_deaths([(1,)])
    for _ in range(quarantine.MAX_DEATHS_ON_TRIAL):
        bench.advance(culprit, (9,))
        bench.kill(0)
        bench.rebuild(0)
    assert isinstance(bench.error(culprit), GenerationError)


def test_a_death_that_a_cancelled_suspect_may_have_caused_convicts_no_one():
    bench, (cancelled, innocent) = suspects_of_two_deaths([(1,), (2,)])
    bench.router.abort([cancelled], bench.now)
    for _ in range(2):
        bench.kill(0)
        bench.rebuild(0)
    assert (bench.error(innocent), bench.where(innocent)) == (None, 0)


def test_trials_move_on_if_their_slot_never_returns():
    bench, (_, other) = suspects_of_two_deaths([(1,), (2,)])
    bench.kill(0)
    bench.wait(quarantine.REBUILD_WAIT_S + 1)
    assert bench.where(other) == 1


def test_only_so_many_culprits_are_remembered(monkeypatch):
    monkeypatch.setattr(quarantine, "MAX_CULPRITS", 1)
    bench, _ = suspects_of_two_deaths([(1,), (2,)])
    for _ in range(4):
        bench.kill(0)
        bench.rebuild(0)
    assert bench.where(bench.send((1,))) is not None
    with pytest.raises(InvalidRequestError):
        bench.send((2,))


def test_a_draining_group_keeps_its_streams_flowing_until_they_can_move():
    bench = Bench(groups=2)
    ids = [bench.send() for _ in range(4)]
    bench.publish(draining=[0])
    bench.advance(ids[0], (4,))
    for i in ids[1::2]:
        bench.advance(i, finish="stop")
    assert [group.assigned for group in bench.router.view().groups] == [0, 2]
    assert bench.held[1][ids[0]].output_ids == (4,)
    assert bench.where(bench.send()) is None


def test_a_late_list_of_groups_is_ignored():
    bench = Bench()
    bench.router.set_groups(0, [], bench.now)
    assert bench.router.serving


def test_tokens_meant_for_the_last_router_reach_no_request_of_this_one():
    bench = Bench(incarnation=2)
    i = bench.send()
    bench.report(0, SequenceUpdate(IDS_PER_INCARNATION + i, 0, (4,)))
    bench.advance(2 * IDS_PER_INCARNATION + i, (5,))
    assert bench.updates[i] == [SequenceUpdate(i, 0, (5,))]


def test_a_sink_that_raises_fails_its_own_request_only():
    bench = Bench()
    broken, other = bench.send(sink=lambda update: 1 / 0), bench.send()
    bench.report(0, SequenceUpdate(broken, 0, (4,)), SequenceUpdate(other, 0, (5,)))
    assert list(bench.held[0]) == [other]
    assert bench.updates[other][0].token_ids == (5,)
