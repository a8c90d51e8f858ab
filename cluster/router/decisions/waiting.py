"""The router's queue: by priority, then each call in turn, and yet nothing starves."""

from collections import Counter

from lockstep.cluster.router.decisions.books import Ticket
from lockstep.protos.model import Adapter
from lockstep.workers.engine.scheduling.turns import LineName, Turns

# Once the oldest ticket has waited this long, it gets one turn in `OVERDUE_TURN`.
OVERDUE_S = 10.0
OVERDUE_TURN = 4
# A ticket that a full group would make way for is looked for behind at most so many large calls.
_LARGE_CALLS = 16


class WaitingTickets:
    """Tickets that no group has room for. No operation visits them all."""

    def __init__(self) -> None:
        self.tokens = 0
        self.adapters: Counter[Adapter] = Counter()  # how many tickets wait with each
        self._entries: dict[Ticket, tuple[LineName, int]] = {}  # its line, and its queued tokens
        self._turns: Turns[Ticket] = Turns()
        self._pops = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, ticket: Ticket) -> None:
        """Queue a ticket. Streams that were interrupted go first."""
        line = ((not ticket.resumed, ticket.first.priority), ticket.first.caller)
        tokens = ticket.queued_tokens
        self._entries[ticket] = (line, tokens)
        self._turns.push(line, ticket, len(ticket.first.prompt.ids))
        self.tokens += tokens
        if (adapter := ticket.first.prompt.adapter) is not None:
            self.adapters[adapter] += 1

    def discard(self, ticket: Ticket, *, ends_turn: bool = False) -> None:
        """Forget a ticket, if it waits here. If that `ends_turn`, its call goes to the back."""
        if (entry := self._entries.pop(ticket, None)) is None:
            return
        line, tokens = entry
        self._turns.remove(line, ticket)
        if ends_turn:
            self._turns.end_turn(line)
        self.tokens -= tokens
        if (adapter := ticket.first.prompt.adapter) is not None:
            self.adapters[adapter] -= 1
            if not self.adapters[adapter]:
                del self.adapters[adapter]

    def pop(self, now: float) -> Ticket:
        """Take the ticket whose turn it is."""
        self._pops += 1
        ticket = self._turns.oldest()
        assert ticket is not None
        if self._pops % OVERDUE_TURN or now - ticket.arrived_at < OVERDUE_S:
            ticket = self._turns.best()
        self.discard(ticket, ends_turn=True)
        return ticket

    def contenders(self) -> list[Ticket]:
        """Those that may go to a full group: the next few calls' tickets, and the shortest."""
        tickets = []
        for ticket in self._turns:
            tickets.append(ticket)
            if len(tickets) > _LARGE_CALLS or not ticket.first.call_id:
                break
        if (shortest := self._turns.shortest()) is not None and shortest not in tickets:
            tickets.append(shortest)
        return tickets
