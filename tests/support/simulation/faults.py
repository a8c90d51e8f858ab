"""Faults to plant in the real code, to show that the simulation catches their kind."""

from dataclasses import replace
from unittest import mock

from lockstep.cluster.router.decisions.books import Flight, GroupAccount
from lockstep.cluster.router.decisions.dispatch import Dispatcher
from lockstep.cluster.router.decisions.register import Register
from lockstep.cluster.router.decisions.verdicts import Case, Verdict
from lockstep.cluster.stats.aggregator import Aggregator
from lockstep.workers.engine.cache.holdings import Holdings
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.cache.prefix import PrefixCache
from lockstep.workers.engine.cache.states import StateSlots
from lockstep.workers.engine.scheduling.places import Places
from lockstep.workers.pages.form import Records
from lockstep.workers.pages.load import Load


def _wrap(cls, name, wrapper):
    real = getattr(cls, name)
    return mock.patch.object(cls, name, lambda self, *args: wrapper(real, self, *args))


def _resume_one_token_early(real, flight, source):
    submission = real(flight, source)
    return replace(submission, output_ids=submission.output_ids[:-1])


def _accept_old_attempts(real, dispatcher, job):
    real(dispatcher, job)
    for flight in job.flights.values():
        flight.attempt -= 1


def _forget_a_suspect(real, dispatcher, job):
    if job.deaths < 2:
        real(dispatcher, job)


def _leak_a_page(real, cache, sequence):
    if not sequence.done:  # it is being preempted
        sequence.pages.pop()
    real(cache, sequence)


def _lose_a_given_back_page(real, cache, sequence, computed):
    with mock.patch.object(cache.pool, "release"):
        real(cache, sequence, computed)


def _give_back_early(real, layout, window, computed):
    return real(layout, window and window - 2, computed)


def _mix_up_tables(real, prefixes, sequence):
    count, runs = real(prefixes, sequence)
    return count, [*runs[:1], *reversed(runs[1:])]


def _lose_a_state_slot(real, states, sequence):
    with mock.patch.object(states.pool, "release"):
        real(states, sequence)


def _write_over_a_saved_state(real, states, sequence, start, shared):
    real(states, sequence, start, shared)
    if (holding := states._holdings[sequence]).source >= 0:
        states.pool.release([holding.own])
        holding.own = holding.source


def _trust_any_record(real, records, name, record):
    return None if len(record) == records.form.record_bytes(name.kind) else "damaged"


def _blame_the_author(real, case, group, now):
    return real(case, group, now) and Verdict("weights", case.author, "")


def _count_events_again(real, aggregator, report):
    aggregator._next_event = 0
    real(aggregator, report)


def _trust_the_latest_totals(real, aggregator, totals):
    real(aggregator, totals)
    if aggregator._highest[totals.slot].incarnation == totals.incarnation:
        aggregator._highest[totals.slot].values.update(totals.values)


# Each makes a context manager, inside which the fault is in place.
FAULTS = {
    "resume-one-token-early": lambda: _wrap(Flight, "continuation", _resume_one_token_early),
    "accept-old-attempts": lambda: _wrap(Dispatcher, "_recall", _accept_old_attempts),
    "forget-a-suspect": lambda: _wrap(Dispatcher, "_requeue", _forget_a_suspect),
    "accept-a-cut-reply": lambda: _wrap(Flight, "outgrows", lambda *_: False),
    "leak-a-page": lambda: _wrap(CacheManager, "release", _leak_a_page),
    "lose-a-given-back-page": lambda: _wrap(CacheManager, "_give_back", _lose_a_given_back_page),
    "give-back-early": lambda: _wrap(PoolLayout, "first_page", _give_back_early),
    "mix-up-tables": lambda: _wrap(PrefixCache, "find", _mix_up_tables),
    "lose-a-state-slot": lambda: _wrap(StateSlots, "release", _lose_a_state_slot),
    "write-over-a-saved-state": lambda: _wrap(StateSlots, "admit", _write_over_a_saved_state),
    "read-a-state-too-soon": lambda: _wrap(StateSlots, "must_wait", lambda *_: False),
    "trust-any-record": lambda: _wrap(Records, "fault", _trust_any_record),
    "write-after-giving-up": lambda: _wrap(Load, "stop", lambda *_: None),
    "hide-an-eviction": lambda: _wrap(Holdings, "check", lambda *_: None),
    "never-overtake": lambda: _wrap(GroupAccount, "makes_way_for", lambda *_: False),
    "own-every-place": lambda: _wrap(Places, "must_borrow", lambda *_: False),
    "blame-the-author": lambda: _wrap(Case, "_examine", _blame_the_author),
    "audit-across-cards": lambda: _wrap(GroupAccount, "may_audit", lambda _, g, __: g.serving),
    "keep-a-dead-doors-ids": lambda: _wrap(Register, "lose_door", lambda *_: None),
    "ignore-tenants-limits": lambda: _wrap(Register, "_check_limits", lambda *_: None),
    "count-events-again": lambda: _wrap(Aggregator, "add", _count_events_again),
    "trust-the-latest-totals": lambda: _wrap(Aggregator, "_add_totals", _trust_the_latest_totals),
}
