"""The router's queue: by priority, and yet nothing starves."""

import heapq
from collections import Counter, OrderedDict
from itertools import count
from typing import NamedTuple

from lockstep.cluster.router.decisions.books import Ticket
from lockstep.protos.model import Adapter

# Once the oldest ticket has waited this long, it gets one turn in `OVERDUE_TURN`.
OVERDUE_S = 10.0
OVERDUE_TURN = 4


class _Entry(NamedTuple):
    is_new: bool  # streams that were interrupted go first
    priority: int
    number: int
    ticket: Ticket
    tokens: int


class WaitingTickets:
    """Tickets that no group has room for. Every operation is O(log n), amortized."""

    def __init__(self) -> None:
        self.tokens = 0
        self.adapters: Counter[Adapter] = Counter()  # how many tickets wait with each
        self._by_age: OrderedDict[Ticket, _Entry] = OrderedDict()
        self._by_rank: list[_Entry] = []  # a heap, which may hold entries that were removed
        self._numbers = count()
        self._turns = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, ticket: Ticket) -> None:
        """Queue a ticket."""
        number = next(self._numbers)
        entry = _Entry(
            not ticket.resumed, ticket.first.priority, number, ticket, ticket.queued_tokens
        )
        self._by_age[ticket] = entry
        heapq.heappush(self._by_rank, entry)
        self.tokens += entry.tokens
        if (adapter := ticket.first.prompt.adapter) is not None:
            self.adapters[adapter] += 1

    def discard(self, ticket: Ticket) -> None:
        """Forget a ticket, if it waits here."""
        if (entry := self._by_age.pop(ticket, None)) is None:
            return
        self.tokens -= entry.tokens
        if (adapter := ticket.first.prompt.adapter) is not None:
            self.adapters[adapter] -= 1
            if not self.adapters[adapter]:
                del self.adapters[adapter]
        if len(self._by_rank) > 2 * len(self._by_age):
            self._by_rank = list(self._by_age.values())
            heapq.heapify(self._by_rank)

    def pop(self, now: float) -> Ticket:
        """Take the ticket whose turn it is."""
        self._turns += 1
        ticket = next(iter(self._by_age))
        if self._turns % OVERDUE_TURN or now - ticket.arrived_at < OVERDUE_S:
            while self._by_age.get((entry := heapq.heappop(self._by_rank)).ticket) is not entry:
                pass
            ticket = entry.ticket
        self.discard(ticket)
        return ticket
