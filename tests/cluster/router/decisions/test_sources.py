"""Which group a ticket is told to fetch its pages from, and which prompts go to prefill groups."""

from dataclasses import replace

import pytest

from lockstep.protos.tokens.prefixes import prefix_keys
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import GroupLoad, HeldPrefixes, StepReport
from tests.cluster.router.decisions.test_core import LONG, Bench


class Pages(Bench):
    """Each group lends its pages at the address "gN". `infos` changes some of them, by slot."""

    def __init__(self, groups, infos=None, **options):
        self._infos = infos or {}
        super().__init__(groups, **{"seats": 8} | options)
        for slot in range(groups):
            self.holds(slot, ())

    def info_of(self, slot, draining):
        return replace(super().info_of(slot, draining), **self._infos.get(slot, {}))

    def holds(self, slot, prompt_ids, is_held=True):
        changes = dict.fromkeys(prefix_keys(TokenPrompt(prompt_ids)), is_held)
        report = StepReport((), GroupLoad(), HeldPrefixes(f"g{slot}", changes))
        self.router.on_report(slot, self.epochs[slot], report, 0.0, self.now)

    def route(self, i):
        return self.where(i), self.held[self.where(i)][i].source

    def lending(self):
        return [group.lending for group in self.router.view().groups]


def prefilling(groups=3, **options):
    """The last group is for prefill."""
    return Pages(groups, {groups - 1: {"role": "prefill"}}, **options)


def test_a_prompt_goes_where_it_is_held_and_not_where_it_once_was():
    bench = Pages(3)
    bench.advance(bench.send(LONG), finish="stop")
    bench.holds(2, LONG)
    bench.advance(i := bench.send(LONG))
    assert bench.route(i) == (2, "")
    bench.advance(i, finish="stop")
    bench.holds(2, LONG, is_held=False)
    assert bench.route(bench.send(LONG)) == (1, "")


@pytest.mark.parametrize(
    ("held", "infos", "source"),
    [(400, {}, "g2"), (112, {}, ""), (400, {2: {"fingerprint": "another card"}}, "")],
)
def test_a_long_prefix_that_is_held_elsewhere_is_fetched(held, infos, source):
    bench = Pages(3, infos, routing_policy="round_robin")
    bench.holds(1, LONG[:32])
    bench.holds(2, LONG[:held])
    assert bench.route(bench.send(LONG)) == (0, source)


def test_a_draining_group_lends_until_its_request_has_started_elsewhere():
    bench = Pages(2)
    bench.advance(i := bench.send((1,)), tuple(range(200)))
    bench.publish(draining=[0])
    assert bench.route(i) == (1, "g0") and bench.lending() == [1, 0]
    bench.advance(i)
    assert bench.lending() == [0, 0]


def test_only_what_is_long_and_cached_nowhere_goes_to_a_prefill_group():
    bench = prefilling()
    bench.holds(0, LONG)
    prompts = [LONG[1:256], LONG[2:258], (*LONG, *LONG[:100]), (*LONG, *LONG[::-1])]
    routes = [bench.route(bench.send(prompt)) for prompt in prompts]
    assert [slot == 2 for slot, _ in routes] == [False, True, False, True]
    assert routes[-1] == (2, "g0")


def test_it_is_handed_on_after_its_first_token_once_a_group_has_room_and_ahead_of_the_queue():
    bench = prefilling(2, seats=1)
    long, short, _, queued = bench.send(LONG), *(bench.send() for _ in range(3))
    bench.advance(long, (4,))
    bench.advance(long, (5,))
    assert bench.where(long) == 1
    bench.advance(short, finish="stop")
    assert bench.route(long) == (0, "g1") and bench.where(queued) is None
    assert bench.held[0][long].output_ids == (4, 5)


def test_a_failed_over_request_fetches_its_prompt_from_the_group_that_prefilled_it():
    bench = prefilling()
    i = bench.send(LONG)
    bench.holds(2, LONG)
    for _ in range(2):
        bench.advance(i)
    bench.kill(first := bench.where(i))
    assert bench.route(i) == (1 - first, "g2")


def test_either_kind_does_the_work_of_the_other_when_all_of_those_are_dead():
    bench = prefilling(2)
    long = bench.send(LONG)
    bench.kill(1)
    assert bench.route(long) == (0, "") and bench.where(bench.send(LONG[::-1])) == 0
    bench = prefilling(2)
    long = bench.send(LONG)
    bench.kill(0)
    bench.advance(long)
    assert bench.where(long) == bench.where(bench.send()) == 1


@pytest.mark.parametrize("next_event", ["a token", "a long prompt"])
def test_a_prefill_group_that_holds_a_trial_has_its_suspect_and_nothing_else(next_event):
    bench = prefilling()
    suspect = bench.send()
    for _ in range(2):
        bench.kill(bench.where(suspect))
    bench.rebuild(0)
    if next_event == "a token":
        bench.advance(suspect)
    else:
        bench.send(LONG)
    assert list(bench.held[2]) == [suspect]
