"""The router's decisions, with no network and no clock: time is an argument."""

import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from lockstep.cluster.router.decisions.audits import Auditor
from lockstep.cluster.router.decisions.books import Flight, GroupAccount, Ticket
from lockstep.cluster.router.decisions.dispatch import Dispatcher, Outlet
from lockstep.cluster.router.decisions.errands import Errands
from lockstep.cluster.router.decisions.policies import POLICIES
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.views import AdaptersInUse, GroupInfo, RouterView
from lockstep.protos.config import GroupConfig, RouterConfig
from lockstep.protos.errors import (
    STOPPED_A_GROUP,
    GenerationError,
    InvalidRequestError,
    LockstepError,
    QueueFullError,
    UnavailableError,
)
from lockstep.protos.model import Adapter
from lockstep.protos.tenants import DEFAULT_TENANT, Tenant
from lockstep.protos.tokens.sequences import SequenceUpdate, StepReport, Submission, UpdateSink

logger = logging.getLogger(__name__)

TICK_S = 0.25
# A group that has missed this many heartbeats gets no more work until it is heard again. When a
# host is lost, its groups' requests then do not move from one of them to the next.
OVERDUE_HEARTBEATS = 2
# Each router's ids reach the groups in a range of their own. The step that was under way when the
# last router died could otherwise put its tokens into a new request's reply.
IDS_PER_INCARNATION = 1 << 44
# When others have filled the queue, a tenant may still use its own share of it, but only until the
# queue holds this many times its limits.
MOST_QUEUE_OVERFILL = 2


def heartbeat_s(config: RouterConfig) -> float:
    """How often a leader must report."""
    return min(1.0, config.heartbeat_timeout_s / 4)


class Links(Outlet, Protocol):
    """The streams to the groups. No method calls back into the router."""

    def open(self, info: GroupInfo) -> None:
        """Start a stream, whose reports go to `Router.on_report`."""

    def close(self, slot: int) -> None:
        """End a stream."""

    def report_failed(self, slot: int, epoch: int, reason: str) -> None:
        """Tell the supervisor. This is repeated for as long as it lists the group."""


class Router:
    """Gives each sequence's sink every position once and then one finish, whatever dies."""

    def __init__(
        self,
        config: RouterConfig,
        group_config: GroupConfig,
        incarnation: int,
        links: Links,
        ledger: Ledger,
    ) -> None:
        self._config = config
        self._step_tokens = group_config.scheduler.max_num_batched_tokens
        self._first_id = incarnation * IDS_PER_INCARNATION
        self._links = links
        self._ledger = ledger
        self._dispatcher = Dispatcher(
            POLICIES[config.routing_policy],
            links,
            group_config.cache.enable_prefix_caching,
            config.prefill_min_tokens or -(-self._step_tokens // 2),
        )
        self._audits = group_config.audit_fraction > 0
        errands = Errands(links, self._first_id + IDS_PER_INCARNATION // 2)
        fence = partial(self._fence, by_audit=True)
        self._auditor = Auditor(group_config.audit_fraction, incarnation, errands, fence, ledger)
        self._groups: dict[int, GroupAccount] = {}
        self._groups_version = -1
        self._flights: dict[int, Flight] = {}
        self._doomed: list[Ticket] = []
        self._last_tick: float | None = None
        self._down_since = 0.0
        self.serving = False
        self.patient = False  # new requests are queued even while no group serves

    def submit(
        self, submissions: Sequence[Submission], sink: UpdateSink, admitted: bool, now: float
    ) -> None:
        """As `TokenBackend.submit`. A known culprit raises `InvalidRequestError`."""
        ticket = Ticket(submissions[0], sink, now, resumed=admitted, is_later_round=admitted)
        flights = (Flight(submission, ticket, self._first_id) for submission in submissions)
        ticket.flights = {flight.id: flight for flight in flights}
        if not (admitted or self.serving or self.patient):
            raise UnavailableError("no group is able to serve")
        if self._audits:
            self._auditor.choose(ticket, admitted)
        if self._dispatcher.quarantine.is_culprit(ticket, now):
            if not admitted:
                raise InvalidRequestError(f"when it was last sent, {STOPPED_A_GROUP}", "prompt")
            self._doomed.append(ticket)  # its sink may not run before `submit` returns
        elif not self._dispatcher.place(ticket, now):
            if not admitted:
                self._check_room(ticket)
            self._dispatcher.enqueue(ticket, now)
        self._flights.update(ticket.flights)

    def check_queue(self, tenant: Tenant = DEFAULT_TENANT) -> None:
        """Raise `QueueFullError` if `submit` would, whatever this tenant's request."""
        if self._dispatcher.waiting:
            self._check_requests(tenant)

    def abort(self, sequence_ids: Sequence[int], now: float) -> None:
        """As `TokenBackend.abort`."""
        for sequence_id in sequence_ids:
            if (flight := self._flights.pop(self._first_id + sequence_id, None)) is None:
                continue
            group = flight.ticket.group
            self._retire(flight)
            if group is not None:
                self._links.abort(group.slot, (flight.id,))
        self._dispatcher.dispatch(now)

    def set_groups(self, version: int, infos: Sequence[GroupInfo], now: float) -> None:
        """Take the supervisor's whole list of groups, unless a later one came first."""
        if version <= self._groups_version:
            return
        self._groups_version = version
        epochs = {info.slot: info.epoch for info in infos}
        gone = [group for group in self._groups.values() if epochs.get(group.slot) != group.epoch]
        for group in gone:
            del self._groups[group.slot]
            self._fence(group, None, now)
        for info in infos:
            if info.slot not in self._groups:
                self._groups[info.slot] = GroupAccount(info, self._step_tokens)
                self._links.open(info)
            self._groups[info.slot].draining = info.draining
        self._regroup(now)

    def on_report(
        self, slot: int, epoch: int, report: StepReport, stalled_s: float, now: float
    ) -> None:
        """Deliver a group's tokens, and refill it."""
        if (group := self._live(slot, epoch)) is None:
            return
        group.silent_s = 0.0
        if report.load != group.load:
            group.load = report.load
            self._ledger.note_load(slot, epoch, report.load)
        if report.prefixes:
            group.learn(report.prefixes)
        self._deliver(group, report.updates, now)
        if stalled_s > self._config.step_timeout_s:
            self.on_failure(slot, epoch, f"it has finished no step for {stalled_s:.0f} s", now)
        elif group.connected:
            self._dispatcher.on_progress(group, now)
        else:
            group.connected = True
            self._regroup(now)
        if self._auditor.has_news:
            self._audit(now)

    def on_failure(self, slot: int, epoch: int, reason: str, now: float) -> None:
        """Fence a group for good, and continue its requests elsewhere."""
        if (group := self._live(slot, epoch)) is not None:
            self._fence(group, reason, now)
            self._regroup(now)

    def tick(self, now: float) -> None:
        """Act on time-outs. Called every `TICK_S`."""
        # Time in which the router itself did not run is not held against the groups.
        elapsed_s = 0.0 if self._last_tick is None else min(now - self._last_tick, 2 * TICK_S)
        self._last_tick = now
        timeout_s = self._config.heartbeat_timeout_s
        for group in self._groups.values():
            if group.silent_s > timeout_s:
                reason = group.failure or f"it has sent no heartbeat for {timeout_s:g} s"
                self._fence(group, reason, now)
            group.overdue = group.silent_s > OVERDUE_HEARTBEATS * heartbeat_s(self._config)
            group.silent_s += elapsed_s
        if self._audits:
            self._audit(now)
        self._regroup(now)
        self._dispatcher.rebalance(now)
        self._dispatcher.reclaim(now)
        timeout_s = self._config.failover_timeout_s
        if not self.serving and now - self._down_since >= timeout_s:
            self._fail_all(f"no group has been able to serve for {timeout_s:g} s")

    def close(self, reason: str) -> None:
        """End every sequence with `UnavailableError`, and leave the groups for good."""
        self.serving = self.patient = False
        self._groups_version = sys.maxsize
        self._dispatcher.set_serving(())
        self._fail_all(reason)
        for group in self._groups.values():
            if not group.fenced:
                group.fenced = True
                self._links.close(group.slot)

    def view(self) -> RouterView:
        """A snapshot of the gauges."""
        groups = self._groups.values()
        staying = [group for group in groups if group.serving and not group.draining]
        staying = [group for group in staying if not group.at_fault] or staying
        staying = [group for group in staying if group.role == "decode"] or staying
        pages = sum(group.capacity.num_pages for group in staying)
        seats = sum(group.capacity.max_num_seqs for group in staying)
        waiting, suspects = self._dispatcher.waiting, self._dispatcher.quarantine.suspects
        return RouterView(
            groups=tuple(group.view() for group in groups),
            queued_requests=len(waiting) + len(suspects),
            queued_tokens=waiting.tokens,
            kv_usage=sum(group.load.used_pages for group in staying) / (pages or 1),
            seat_usage=sum(group.assigned for group in staying) / (seats or 1),
            sequences=len(self._flights),
            audits=self._auditor.view() if self._audits else None,
        )

    def adapters(self) -> AdaptersInUse:
        """The adapters in use. `view` leaves them out, since this visits every running ticket."""
        tickets = [ticket for group in self._groups.values() for ticket in group.tickets]
        waiting = [*self._dispatcher.quarantine.suspects, *(j for j in tickets if not j.started)]
        return AdaptersInUse(
            running=_adapters_of(ticket for ticket in tickets if ticket.started),
            waiting=_adapters_of(waiting).union(self._dispatcher.waiting.adapters),
        )

    def _check_room(self, ticket: Ticket) -> None:
        self._check_requests(ticket.first.tenant)
        waiting, most = self._dispatcher.waiting, self._config.max_queued_tokens
        if (total := waiting.tokens + (tokens := ticket.queued_tokens)) <= most:
            return
        part, share = waiting.part_of(ticket.first.tenant)
        if part.tokens + tokens > share * most or total > MOST_QUEUE_OVERFILL * most:
            raise QueueFullError(
                f"the queue is full: {waiting.tokens} of at most {most} "
                f"tokens are waiting, and this request counts as {tokens}"
            )

    def _check_requests(self, tenant: Tenant) -> None:
        waiting, most = self._dispatcher.waiting, self._config.max_queued_requests
        if len(waiting) < most:
            return
        part, share = waiting.part_of(tenant)
        if part.requests >= share * most or len(waiting) >= MOST_QUEUE_OVERFILL * most:
            raise QueueFullError(
                f"every group is busy and the queue is full, with {len(waiting)} requests"
            )

    def _live(self, slot: int, epoch: int) -> GroupAccount | None:
        group = self._groups.get(slot)
        return group if group is not None and group.epoch == epoch and not group.fenced else None

    def _deliver(self, group: GroupAccount, updates: Sequence[SequenceUpdate], now: float) -> None:
        flights = self._flights
        for update in updates:
            flight = flights.get(update.sequence_id)
            if flight is None or flight.attempt != update.attempt:
                self._auditor.note_update(update)
                continue
            ticket = flight.ticket
            flight.output_ids += update.token_ids
            share = ticket.share
            share.had += len(update.token_ids) * share.price
            if flight.transcript:
                flight.transcript.add(group, update.marks)
            update.sequence_id = flight.submission.sequence_id
            update.queue_s += ticket.waited_s
            if not ticket.started:
                group.mark_started(ticket)
            if update.finish is not None:
                limit = group.capacity.max_sequence_tokens
                if update.finish != "stop" and flight.outgrows(limit):
                    self._outgrow(ticket, update, limit, now)
                    continue
                del flights[flight.id]
                self._retire(flight)
            self._hand_over(ticket, update)

    def _retire(self, flight: Flight) -> None:
        self._dispatcher.retire(flight)
        if flight.transcript:
            self._auditor.note_end(flight)

    def _audit(self, now: float) -> None:
        """No sink may be running, since a beam search submits its next round from its own."""
        self._auditor.advance(self._groups.values(), self._dispatcher.auditors(), now)
        if any(group.fenced for group in self._groups.values()):
            self._regroup(now)

    def _hand_over(self, ticket: Ticket, update: SequenceUpdate) -> None:
        try:
            ticket.sink(update)
        except Exception:
            logger.exception("A request failed while taking its tokens")
            self._fail(ticket, GenerationError("the reply could not be assembled"))

    def _outgrow(self, ticket: Ticket, update: SequenceUpdate, limit: int, now: float) -> None:
        """A group that started after the ticket was admitted has too small a pool to finish it."""
        moved = self._dispatcher.move_to_larger(ticket, now)
        if update.token_ids:
            self._hand_over(ticket, replace(update, finish=None, error=None))
        if not moved:
            reason = (
                f"this request moved to a group whose KV cache limits a sequence to {limit} "
                "tokens, and no group with a larger one could take it"
            )
            self._fail(ticket, UnavailableError(reason))

    def _fence(
        self, group: GroupAccount, failure: str | None, now: float, by_audit: bool = False
    ) -> None:
        """Stop listening to a group. With no `failure`, it is the supervisor that dropped it."""
        if failure is not None:
            group.failure, group.silent_s = failure, 0.0
            self._links.report_failed(group.slot, group.epoch, failure)
        if group.fenced:
            return
        group.fenced = True
        self._links.close(group.slot)
        died = not group.draining or (failure is not None and bool(group.tickets))
        if died:
            self._ledger.count_failover(len(group.tickets))
        died = died and not by_audit  # then none of its work is to blame
        quarantine = self._dispatcher.quarantine
        if self._auditor.lose_group(group, died) and group is quarantine.group:
            quarantine.in_doubt = True
        if (culprit := self._dispatcher.evacuate(group, died, now)) is not None:
            self._ledger.count_culprit()
            self._doomed.append(culprit)

    def _regroup(self, now: float) -> None:
        """Settle what follows from a change in the groups."""
        serving = [group for group in self._groups.values() if group.serving]
        if self.serving:
            self._down_since = now
        self.serving = bool(serving)
        self._dispatcher.set_serving([group for group in serving if not group.overdue])
        self._dispatcher.dispatch(now)
        while self._doomed:
            self._fail(self._doomed.pop(), GenerationError(STOPPED_A_GROUP))

    def _fail_all(self, reason: str) -> None:
        for ticket in dict.fromkeys(flight.ticket for flight in self._flights.values()):
            self._fail(ticket, UnavailableError(reason))

    def _fail(self, ticket: Ticket, error: LockstepError) -> None:
        while ticket.flights:  # the sink may abort the rest
            flight = next(iter(ticket.flights.values()))
            if ticket.group is not None:
                self._links.abort(ticket.group.slot, (flight.id,))
            del self._flights[flight.id]
            self._retire(flight)
            sequence_id = flight.submission.sequence_id
            try:
                ticket.sink(SequenceUpdate(sequence_id, flight.attempt, (), "error", error=error))
            except Exception:
                logger.exception("A request failed while taking its error")


def _adapters_of(tickets: Iterable[Ticket]) -> set[Adapter]:
    return {
        ticket.first.prompt.adapter for ticket in tickets if ticket.first.prompt.adapter is not None
    }
