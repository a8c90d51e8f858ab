"""Tenants' shares of one model: of those that wait, the one that has had least goes next.

What a tenant has had is its tokens, prompt and reply alike, divided by its weight. Each priority
keeps books of its own, so that urgent work is no debt against the rest.
"""

from dataclasses import dataclass, field

from lockstep.cluster.router.decisions.books import Flight, Share, Ticket

# A reply's length is first guessed at this, and then from so many of its tenant's latest.
_FIRST_GUESS_TOKENS = 256.0
_REMEMBERED_REPLIES = 8


@dataclass(slots=True)
class _Level:
    """The tenants that use one priority."""

    shares: dict[str, Share] = field(default_factory=dict)
    waiting: dict[Share, int] = field(default_factory=dict)  # how many tickets each has queued
    tickets: int = 0
    # One that begins to wait starts from here, so idle time is neither saved up nor paid for.
    floor: float = 0.0
    started_at: float = 0.0  # when a ticket last went to a group


class Shares:
    """Follows each ticket from its first `wait` or `start` to the `retire` of its last sequence."""

    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}

    @property
    def are_contended(self) -> bool:
        """Whether any priority has more than one tenant."""
        return any(len(level.shares) > 1 for level in self._levels.values())

    def wait(self, ticket: Ticket, change: int) -> None:
        """A ticket has joined the queue (1) or left it (-1)."""
        level, share = self._join(ticket)
        if tickets := level.waiting.pop(share, 0) + change:
            level.waiting[share] = tickets

    def start(self, ticket: Ticket, now: float) -> None:
        """A ticket is sent to a group. Its prompt is charged once, however often it moves."""
        level, share = self._join(ticket)
        level.started_at = now
        level.floor = max(level.floor, min(each.had for each in (share, *level.waiting)))
        if not (ticket.is_charged or ticket.is_later_round):
            share.had += len(ticket.first.prompt.ids) * share.price
        ticket.is_charged = True
        if ticket not in share.running:
            # On average, half of a running reply is still to come.
            reply_tokens = min(ticket.first.task.max_tokens, share.reply_tokens)
            share.running[ticket] = reply_tokens / 2
            _seat(share, ticket, len(ticket.flights))

    def stop(self, ticket: Ticket) -> None:
        """A ticket has given way to another tenant's."""
        _seat(ticket.share, ticket, -len(ticket.flights))
        del ticket.share.running[ticket]

    def retire(self, flight: Flight) -> None:
        """A sequence has ended, and has left its ticket."""
        ticket, share = flight.ticket, flight.ticket.share
        if ticket in share.running:
            _seat(share, ticket, -1)
            tokens = len(flight.output_ids) - len(flight.submission.output_ids)
            share.reply_tokens += (tokens - share.reply_tokens) / _REMEMBERED_REPLIES
        if not ticket.flights and share.is_booked:
            share.running.pop(ticket, None)
            level = self._levels[ticket.first.priority]
            level.tickets -= 1
            if not level.tickets:
                del self._levels[ticket.first.priority]

    def last_start(self, ticket: Ticket) -> float:
        """When a ticket of this one's priority last went to a group."""
        return self._levels[ticket.first.priority].started_at

    def victim_for(self, claimant: Ticket) -> Ticket | None:
        """The running ticket that should give way to one that gets no seat, if there is one.

        The claimant's tenant must hold less than its share of the seats. The other must have had
        more tokens, and keep its own share of the seats, so it has no claim to take this one back.
        """
        level, own = self._levels[claimant.first.priority], claimant.share
        active = [each for each in level.shares.values() if each.running or each in level.waiting]
        seats_per_weight = sum(each.seats for each in active) / sum(1 / e.price for e in active)
        held = own.seats - (len(claimant.flights) if claimant in own.running else 0)
        if held and held + len(claimant.flights) > seats_per_weight / own.price:
            return None
        for share in sorted(active, key=lambda each: -each.seats * each.price):
            if share is own or share.had <= own.had:
                continue
            # Its tickets that have not started hold no seat yet, and give way as well.
            spare = sum(len(t.flights) for t in share.running if t.started)
            spare -= max(1, int(seats_per_weight / share.price))
            for ticket in reversed(share.running) if spare > 0 else ():
                is_near = ticket.group is not None and claimant.group in (None, ticket.group)
                may_move = ticket.started and not (ticket.is_later_round or ticket.trials)
                if is_near and may_move and len(ticket.flights) <= spare:
                    return ticket
        return None

    def _join(self, ticket: Ticket) -> tuple[_Level, Share]:
        priority, tenant = ticket.first.priority, ticket.first.tenant
        if (level := self._levels.get(priority)) is None:
            level = self._levels[priority] = _Level()
        if not ticket.share.is_booked:
            if (share := level.shares.get(tenant.name)) is None:
                share = level.shares[tenant.name] = Share(_FIRST_GUESS_TOKENS, is_booked=True)
            ticket.share, share.price = share, 1 / tenant.weight
            level.tickets += 1
            if share not in level.waiting:
                share.had = max(share.had, level.floor)
        return level, ticket.share


def _seat(share: Share, ticket: Ticket, change: int) -> None:
    share.seats += change
    share.expected_tokens += change * share.running[ticket]
