"""Where each ticket is, and when it moves: from the queue to a group, or between groups."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

from lockstep.cluster.router.decisions.books import Flight, GroupAccount, Ticket
from lockstep.cluster.router.decisions.policies import Policy
from lockstep.cluster.router.decisions.quarantine import DEATHS_TO_SUSPECT, Quarantine
from lockstep.cluster.router.decisions.sources import best_source, choose_prefiller
from lockstep.cluster.router.decisions.waiting import WaitingTickets
from lockstep.protos.tokens.prefixes import prefix_keys
from lockstep.protos.tokens.sequences import Submission

MAX_FAMILIES = 65_536
# A ticket that has waited this long inside one group may be taken by a group that is idle.
STEAL_AFTER_S = 0.5
# A tenant that has waited this long for any seat takes one from a tenant with more than its share.
RECLAIM_AFTER_S = 1.0
_RECLAIMS_PER_TICK = 64


class Outlet(Protocol):
    """Takes orders for the groups, and delivers each group's in order."""

    def submit(self, slot: int, submissions: Sequence[Submission]) -> None: ...

    def abort(self, slot: int, sequence_ids: Sequence[int]) -> None: ...


class Dispatcher:
    """A ticket is in one place: `waiting`, the quarantine's suspects, or a group.

    No method calls a ticket's sink, so a sink may call any of them.
    """

    def __init__(
        self, policy: Policy, outlet: Outlet, prefix_caching: bool, long_tokens: int
    ) -> None:
        self.waiting = WaitingTickets()
        self.quarantine = Quarantine()
        self._policy = policy
        self._outlet = outlet
        self._prefix_caching = prefix_caching
        self._long_tokens = long_tokens  # a prompt with so many to compute is for a prefill group
        self._serving: Sequence[GroupAccount] = ()
        self._prefillers: list[GroupAccount] = []
        self._prefilled: dict[Ticket, None] = {}  # they go on there until another group has room
        self._usable: list[GroupAccount] = []
        self._leaving: list[GroupAccount] = []
        self._homes: OrderedDict[int, int] = OrderedDict()  # each recent family's slot
        self._turns = 0

    def set_serving(self, groups: Sequence[GroupAccount]) -> None:
        """Name the groups that answer.

        One that is for prefill, drains or is convicted decodes only if no other group can.
        """
        self._serving = groups
        sound = [group for group in groups if not group.at_fault] or list(groups)
        staying = [group for group in sound if not group.draining]
        decoders = [group for group in staying if group.role == "decode"]
        self._usable = decoders or staying or sound
        self._prefillers = [group for group in staying if decoders and group.role == "prefill"]
        if not self._prefillers:
            self._prefilled.clear()
        kept = {*self._usable, *self._prefillers}
        self._leaving = [group for group in groups if group not in kept]

    def targets(self) -> list[GroupAccount]:
        """The groups that take work."""
        kept = self.quarantine.group
        return self._usable if kept is None else [g for g in self._usable if g is not kept]

    def auditors(self) -> list[GroupAccount]:
        """The groups that take errands. A replay is a prompt's work, so prefill groups do too."""
        return self.targets() + self._free_prefillers()

    def place(self, ticket: Ticket, now: float) -> bool:
        """Send a new ticket to a group, if it need not wait its turn."""
        if self.waiting and not ticket.resumed:
            return False
        targets = self.targets()
        group = self._home(ticket, targets) if ticket.resumed else None
        if group is None and (self.waiting or not _any_room(targets)):
            return False
        self._send(ticket, group or self._choose(ticket, targets), now)
        return True

    def dispatch(self, now: float) -> None:
        """Hand out all the work that the groups have room for."""
        if self.quarantine.suspects or self.quarantine.group is not None:
            self._run_trials(now)
        if not (self.waiting or self._leaving or self._prefilled):
            return
        targets = self.targets()
        while self._prefilled and _any_room(targets):
            self._recall(ticket := next(iter(self._prefilled)))
            self._send(ticket, self._home(ticket, targets) or self._policy(ticket, targets), now)
        # A draining group's streams flow on until there is room for them elsewhere.
        for group in self._leaving:
            while group.tickets and group is not self.quarantine.group and _any_room(targets):
                ticket = next(iter(group.tickets))
                self._recall(ticket)
                self._send(ticket, self._choose(ticket, targets), now)
        while self.waiting and _any_room(targets):
            ticket = self.waiting.pop(now)
            self._send(ticket, self._choose(ticket, targets), now)

    def on_progress(self, group: GroupAccount, now: float) -> None:
        """Follow up on a group's report."""
        if group.role == "prefill" and group in self._free_prefillers():
            for ticket in group.tickets:
                if ticket.started and all(flight.output_ids for flight in ticket.flights.values()):
                    self._prefilled[ticket] = None
        if group is self.quarantine.group or group.has_room or self._prefilled:
            self.dispatch(now)
        if self.waiting and group in self._usable and group is not self.quarantine.group:
            while any(self._overtake(t, [group], now) for t in self.waiting.contenders()):
                pass

    def enqueue(self, ticket: Ticket, now: float) -> None:
        """Queue a new ticket that `place` did not send, unless a full group makes way for it."""
        self.waiting.add(ticket)
        if ticket in self.waiting.contenders():
            self._overtake(ticket, self.targets(), now)

    def rebalance(self, now: float) -> None:
        """Give each idle group a ticket that waits inside a busy one."""
        targets = self.targets()
        idle = [group for group in targets if not group.tickets]
        for group in targets:
            for ticket in group.waiting_tickets() if idle else ():
                may_move = not ticket.resumed and now - ticket.sent_at > STEAL_AFTER_S
                if may_move and idle and len(group.tickets) > 1:
                    self._recall(ticket)
                    self._send(ticket, idle.pop(), now)

    def reclaim(self, now: float) -> None:
        """Take seats back from tenants whose long replies keep another out.

        A ticket that gives way goes to the front of its tenant's, and later carries on.
        """
        shares, waiting = self.waiting.shares, self.waiting
        if not shares.are_contended:
            return
        for group in self.targets():
            if stuck := [t for t in group.waiting_tickets() if now - t.sent_at >= RECLAIM_AFTER_S]:
                self._make_way(min(stuck, key=lambda ticket: ticket.share.standing), now)
        if waiting and now - shares.last_start(waiting.best()) >= RECLAIM_AFTER_S:
            for _ in range(_RECLAIMS_PER_TICK):
                if not (waiting and self._make_way(waiting.best(), now)):
                    break

    def _make_way(self, claimant: Ticket, now: float) -> bool:
        shares = self.waiting.shares
        if (victim := shares.victim_for(claimant)) is None:
            return False
        assert victim.group is not None
        # The seat would otherwise go to one of the same tenant's that waits inside the group.
        unstarted = [t for t in victim.group.backlog if t.share is victim.share]
        for ticket in (*reversed(unstarted), victim):
            if not ticket.is_later_round:
                self._recall(ticket)
                shares.stop(ticket)
                ticket.resumed = False
                self.waiting.add(ticket, at_front=True)
        self.dispatch(now)
        return claimant.group is not None

    def move_to_larger(self, ticket: Ticket, now: float) -> bool:
        """Move a ticket to the group that holds the longest sequence, unless its own is as good."""
        assert ticket.group is not None
        if ticket is self.quarantine.on_trial:  # it may not be let loose on another group
            return False
        largest = max(
            (ticket.group, *sorted(self.targets(), key=lambda group: group.assigned)),
            key=lambda group: group.capacity.max_sequence_tokens,
        )
        if largest is ticket.group:
            return False
        self._recall(ticket)
        self._send(ticket, largest, now)
        return True

    def retire(self, flight: Flight) -> None:
        """Forget a sequence that has ended, and its ticket with the last one."""
        ticket = flight.ticket
        del ticket.flights[flight.id]
        if ticket.group is not None:
            ticket.group.assign(ticket, -1)
        if not ticket.flights:
            if ticket.group is not None:
                ticket.group.remove(ticket)
            self.waiting.discard(ticket)
            self.quarantine.discard(ticket)
            self._prefilled.pop(ticket, None)
        self.waiting.shares.retire(flight)

    def evacuate(self, group: GroupAccount, died: bool, now: float) -> Ticket | None:
        """Take back a lost group's tickets. Return the one that killed it, if that is known."""
        culprit = None
        if group is self.quarantine.group:
            culprit = self.quarantine.lose_group(died, now)
        for ticket in list(group.tickets):
            self._recall(ticket)
            ticket.deaths += died
            if ticket is not culprit:
                self._requeue(ticket)
        return culprit

    def _overtake(self, ticket: Ticket, groups: Sequence[GroupAccount], now: float) -> bool:
        """Send a waiting ticket to one of these groups, if any would soon start it."""
        willing = [group for group in groups if group.makes_way_for(ticket)]
        if not willing or (home := self._home(ticket, self.targets())) not in (None, *willing):
            return False
        self.waiting.discard(ticket, ends_turn=True)
        group = min(willing, key=lambda group: group.assigned)
        self._send(ticket, home or self._or_prefiller(ticket, group), now)
        return True

    def _home(self, ticket: Ticket, targets: Sequence[GroupAccount]) -> GroupAccount | None:
        slot = None if ticket.first.family is None else self._homes.get(ticket.first.family)
        return None if slot is None else next((g for g in targets if g.slot == slot), None)

    def _choose(self, ticket: Ticket, targets: Sequence[GroupAccount]) -> GroupAccount:
        self._hash_prompt(ticket)
        home = self._home(ticket, targets)
        return home or self._or_prefiller(ticket, self._policy(ticket, targets))

    def _or_prefiller(self, ticket: Ticket, group: GroupAccount) -> GroupAccount:
        """The group that was chosen, unless it would have much to compute and need not."""
        if not self._prefillers or ticket.tokens < self._long_tokens:
            return group
        self._hash_prompt(ticket)
        if ticket.tokens - best_source(ticket, group, self._serving).tokens < self._long_tokens:
            return group
        return choose_prefiller(ticket, group, self._free_prefillers()) or group

    def _free_prefillers(self) -> list[GroupAccount]:
        """One that began a trial while no other group served keeps its suspect, and only that."""
        return [group for group in self._prefillers if group is not self.quarantine.group]

    def _hash_prompt(self, ticket: Ticket) -> list[int]:
        if ticket.prefix_keys is None:
            reads_cache = self._prefix_caching and ticket.first.task.prompt_logprobs is None
            ticket.prefix_keys = prefix_keys(ticket.first.prompt) if reads_cache else []
        return ticket.prefix_keys

    def _send(self, ticket: Ticket, group: GroupAccount, now: float) -> None:
        self._hash_prompt(ticket)
        cached, lender = best_source(ticket, group, self._serving)
        group.add(ticket, ticket.tokens - cached, lender)
        self.waiting.shares.start(ticket, now)
        group.last_turn = self._turns = self._turns + 1
        ticket.waited_s = now - ticket.arrived_at
        if (family := ticket.first.family) is not None:
            self._homes[family] = group.slot
            self._homes.move_to_end(family)
            if len(self._homes) > MAX_FAMILIES:
                self._homes.popitem(last=False)
        source = lender.page_address if lender else ""
        self._outlet.submit(
            group.slot, [flight.continuation(source) for flight in ticket.flights.values()]
        )

    def _recall(self, ticket: Ticket) -> None:
        """Take a ticket off its group. What that group still sends for it will be dropped."""
        group = ticket.group
        assert group is not None
        group.remove(ticket)
        self._prefilled.pop(ticket, None)
        if group.serving:
            self._outlet.abort(group.slot, list(ticket.flights))
        for flight in ticket.flights.values():
            flight.attempt += 1
        ticket.resumed = True

    def _requeue(self, ticket: Ticket) -> None:
        if ticket.deaths >= DEATHS_TO_SUSPECT:
            self.quarantine.suspects[ticket] = None
        else:
            self.waiting.add(ticket)

    def _run_trials(self, now: float) -> None:
        quarantine = self.quarantine
        cleared = quarantine.acquit()
        if quarantine.on_trial is not None:
            return
        if not quarantine.suspects:
            quarantine.group = None
            return
        if cleared is not None:
            self._recall(cleared)
            self._requeue(cleared)
        if quarantine.group not in self._usable:
            quarantine.group = quarantine.choose_group(self._usable, now)
            if quarantine.group is None:
                return
            quarantine.in_doubt = bool(quarantine.group.tickets)
            for ticket in list(quarantine.group.tickets):
                self._recall(ticket)
                self._requeue(ticket)
        assert quarantine.group is not None
        self._send(quarantine.begin_trial(), quarantine.group, now)


def _any_room(groups: Sequence[GroupAccount]) -> bool:
    return any(group.has_room for group in groups)
