"""The router's queue: by priority, then by tenants' shares, then each call in turn.

A worse priority that has waited long gets some of the turns, so that no request starves.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from lockstep.cluster.router.decisions.books import Ticket
from lockstep.cluster.router.decisions.shares import Shares
from lockstep.protos.model import Adapter
from lockstep.protos.tenants import Tenant
from lockstep.workers.engine.scheduling.turns import LineName, Turns

# Once the oldest ticket has waited this long, its priority gets one turn in `OVERDUE_TURN`.
OVERDUE_S = 10.0
OVERDUE_TURN = 4
# A ticket that a full group would make way for is looked for behind at most so many large calls.
_LARGE_CALLS = 16


@dataclass(slots=True)
class Part:
    """One tenant's part of the queue."""

    weight: float
    requests: int = 0
    tokens: int = 0
    turns: Turns[Ticket] = field(default_factory=Turns)


class WaitingTickets:
    """Tickets that no group has room for. No operation visits them all."""

    def __init__(self) -> None:
        self.tokens = 0
        self.adapters: Counter[Adapter] = Counter()  # how many tickets wait with each
        self.shares = Shares()
        self._entries: dict[Ticket, tuple[LineName, int]] = {}  # its line, and its queued tokens
        self._parts: dict[str, Part] = {}  # of the tenants that wait
        self._front_turns = count(-1, -1)
        self._pops = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, ticket: Ticket, *, at_front: bool = False) -> None:
        """Queue a ticket, perhaps `at_front` of its tenant's. Interrupted streams go before all."""
        line = ((not ticket.resumed, ticket.first.priority), ticket.first.caller)
        tokens, tenant = ticket.queued_tokens, ticket.first.tenant
        self._entries[ticket] = (line, tokens)
        if (part := self._parts.get(tenant.name)) is None:
            part = self._parts[tenant.name] = Part(tenant.weight)
        turn = next(self._front_turns) if at_front else None
        part.turns.push(line, ticket, len(ticket.first.prompt.ids), turn=turn)
        part.weight = tenant.weight
        part.requests += 1
        part.tokens += tokens
        self.tokens += tokens
        self.shares.wait(ticket, 1)
        if (adapter := ticket.first.prompt.adapter) is not None:
            self.adapters[adapter] += 1

    def discard(self, ticket: Ticket, *, ends_turn: bool = False) -> None:
        """Forget a ticket, if it waits here. If that `ends_turn`, its call goes to the back."""
        if (entry := self._entries.pop(ticket, None)) is None:
            return
        line, tokens = entry
        part = self._parts[ticket.first.tenant.name]
        part.turns.remove(line, ticket)
        if ends_turn:
            part.turns.end_turn(line)
        part.requests -= 1
        part.tokens -= tokens
        if not part.requests:
            del self._parts[ticket.first.tenant.name]
        self.tokens -= tokens
        self.shares.wait(ticket, -1)
        if (adapter := ticket.first.prompt.adapter) is not None:
            self.adapters[adapter] -= 1
            if not self.adapters[adapter]:
                del self.adapters[adapter]

    def best(self) -> Ticket:
        """The ticket whose turn it is, unless another is overdue."""
        return min([part.turns.best() for part in self._parts.values()], key=self._rank)

    def pop(self, now: float) -> Ticket:
        """Take the ticket whose turn it is."""
        self._pops += 1
        ticket = (None if self._pops % OVERDUE_TURN else self._overdue(now)) or self.best()
        self.discard(ticket, ends_turn=True)
        return ticket

    def contenders(self) -> list[Ticket]:
        """Those that may go to a full group: the next few calls' tickets, and the shortest.

        All are of the tenant whose turn it is, or short prompts would be a way past the shares.
        """
        if not self._entries:
            return []
        turns, tickets = self._parts[self.best().first.tenant.name].turns, []
        for ticket in turns:
            tickets.append(ticket)
            if len(tickets) > _LARGE_CALLS or not ticket.first.call_id:
                break
        if (shortest := turns.shortest()) is not None and shortest not in tickets:
            tickets.append(shortest)
        return tickets

    def part_of(self, tenant: Tenant) -> tuple[Part, float]:
        """What a tenant has queued, and its share of the queue among those that want it."""
        others = sum(part.weight for name, part in self._parts.items() if name != tenant.name)
        part = self._parts.get(tenant.name) or Part(tenant.weight)
        return part, tenant.weight / (tenant.weight + others)

    def _rank(self, ticket: Ticket) -> tuple[object, float]:
        return self._entries[ticket][0][0], ticket.share.standing

    def _overdue(self, now: float) -> Ticket | None:
        """The shares hold here too: waiting long lifts a priority, and not a tenant."""
        queues = [part.turns for part in self._parts.values()]
        oldest = min(filter(None, (q.oldest() for q in queues)), key=lambda t: t.arrived_at)
        if now - oldest.arrived_at < OVERDUE_S:
            return None
        urgency = self._entries[oldest][0][0]
        return min(filter(None, (q.best_at(urgency) for q in queues)), key=self._rank)
