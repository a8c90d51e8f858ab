"""The router's books: enough of each request to continue it anywhere, and what each group holds."""

from array import array
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from lockstep.cluster.router.decisions.prefixes import PrefixIndex
from lockstep.cluster.views import GroupInfo, GroupView
from lockstep.protos.tokens.sequences import GroupLoad, HeldPrefixes, Submission, UpdateSink
from lockstep.workers.engine.scheduling.turns import SHARES

# A waiting choice takes about as much of the router's memory as this many tokens of a prompt.
TOKENS_PER_FURTHER_CHOICE = 32

# A group is sent a little more than it can run, so that its next step never waits for the router.
SPARE_SEAT_SHARE = 1 / 16
BACKLOG_STEPS = 3
# It is sent more still of the prompts that it has cached.
CACHED_SEAT_SHARE = 1 / 4
FULL_POOL_SHARE = 0.95
# A full group makes way until it holds this many times its fill of tickets. Requests of ever better
# priority would otherwise all be sent, and never meet the queue's limits.
MOST_OVERFILL = 4


class Transcript:
    """The marks of a sequence that will be audited, and the groups that gave them."""

    def __init__(self) -> None:
        self.marks = array("I")
        self.authors: list[tuple[int, GroupAccount]] = []  # each with the place of its first mark

    def add(self, group: "GroupAccount", marks: tuple[int, ...]) -> None:
        if marks and not (self.authors and self.authors[-1][1] is group):
            self.authors.append((len(self.marks), group))
        self.marks.extend(marks)


@dataclass(slots=True, eq=False)
class Share:
    """What one tenant has had at one priority. `Shares` keeps it."""

    reply_tokens: float = 0.0  # the mean of its recent replies
    is_booked: bool = False
    price: float = 1.0  # of a token: one over the tenant's weight
    had: float = 0.0  # the price of its tokens so far
    # Its tickets in groups, oldest first, and the tokens still expected of each of their sequences.
    running: dict["Ticket", float] = field(default_factory=dict)
    seats: int = 0
    expected_tokens: float = 0.0

    @property
    def standing(self) -> float:
        """The lowest goes next. What is to come counts, or long replies would get all seats."""
        return self.had + self.expected_tokens * self.price


_UNBOOKED = Share()  # that of a ticket which has neither waited nor started


class Flight:
    """One unfinished sequence, and the tokens delivered for it."""

    __slots__ = ("attempt", "id", "output_ids", "submission", "ticket", "transcript")

    def __init__(self, submission: Submission, ticket: "Ticket", first_id: int) -> None:
        self.id = first_id + submission.sequence_id  # as the groups know it
        self.submission = submission
        self.ticket = ticket
        self.attempt = submission.attempt  # output of any other is dropped
        self.output_ids = list(submission.output_ids)
        self.transcript: Transcript | None = None

    def continuation(self, source: str) -> Submission:
        """The submission that carries on from the last delivered token."""
        return replace(
            self.submission,
            sequence_id=self.id,
            output_ids=tuple(self.output_ids),
            attempt=self.attempt,
            source=source,
        )

    def outgrows(self, limit: int) -> bool:
        """Whether it has reached `limit` tokens, and was admitted to have more."""
        room = limit - len(self.submission.prompt.ids)
        return len(self.output_ids) >= room and self.submission.task.max_tokens > room


@dataclass(slots=True, eq=False)
class Ticket:
    """The router's record of the sequences of one `submit`. They wait, move and fail together."""

    first: Submission  # it has the prompt, priority and family of them all
    sink: UpdateSink
    arrived_at: float
    flights: dict[int, Flight] = field(default_factory=dict)
    group: "GroupAccount | None" = None
    started: bool = False  # its group has sent something for it
    resumed: bool = False  # it was under way before it last began to wait
    is_later_round: bool = False  # of a beam search
    waited_s: float = 0.0  # from its arrival until this attempt was sent
    deaths: int = 0  # of groups that it was on
    trials: int = 0  # times that it has been run alone
    prefix_keys: list[int] | None = None
    last_group: "GroupAccount | None" = None  # the latest on which it had started
    lender: "GroupAccount | None" = None  # whose pages its group may still be fetching
    share: Share = _UNBOOKED
    is_charged: bool = False  # its prompt is counted in `share`

    @property
    def tokens(self) -> int:
        """What a group must compute before the ticket's next tokens, if nothing is cached."""
        return len(self.first.prompt.ids) + sum(len(f.output_ids) for f in self.flights.values())

    @property
    def sent_at(self) -> float:
        """When this attempt went to its group."""
        return self.arrived_at + self.waited_s

    def borrow_from(self, lender: "GroupAccount | None") -> None:
        for group, change in ((self.lender, -1), (lender, 1)):
            if group:
                group.lending += change
        self.lender = lender

    @property
    def queued_tokens(self) -> int:
        """What it counts against the queue's limit, which is there to bound the router's memory."""
        further_choices = TOKENS_PER_FURTHER_CHOICE * (len(self.flights) - 1)
        options = self.first.task.option_tokens + self.first.prompt.picture_tokens
        return self.tokens + further_choices + options


class GroupAccount:
    """One epoch of one slot."""

    def __init__(self, info: GroupInfo, step_tokens: int) -> None:
        self.slot = info.slot
        self.epoch = info.epoch
        self.capacity = info.capacity
        self.fingerprint = info.fingerprint
        self.role = info.role
        self.page_address = ""  # at which others fetch its pages, once it has said so
        self.lending = 0  # tickets that have it as their `lender`
        self.draining = info.draining
        self.at_fault = False  # an audit has convicted it
        self.connected = False
        self.fenced = False
        self.failure: str | None = None
        self.silent_s = 0.0
        self.overdue = False  # its heartbeats are late
        self.load = GroupLoad()
        self.tickets: dict[Ticket, None] = {}  # in the order sent
        self.assigned = 0  # sequences
        self.last_turn = 0  # when it was last sent a ticket, counted in tickets
        self.prefixes = PrefixIndex()
        self.backlog: dict[Ticket, int] = {}  # tickets not yet started, and their uncached tokens
        self.backlog_tokens = 0
        self._max_backlog_tokens = BACKLOG_STEPS * step_tokens
        seats = info.capacity.max_num_seqs
        self._max_assigned = seats + max(1, int(seats * SPARE_SEAT_SHARE))
        self._cached_seats = max(2, int(seats * CACHED_SEAT_SHARE))
        self._step_tokens = step_tokens
        self._call_share = -(-seats // SHARES)
        self._by_call: dict[tuple[int, Hashable], int] = {}  # sequences, by priority and call
        self._by_priority: Counter[int] = Counter()
        self._owned: Counter[int] = Counter()  # by priority, with no call past its share

    @property
    def serving(self) -> bool:
        """Whether its stream is up."""
        return self.connected and not self.fenced

    @property
    def is_staying(self) -> bool:
        """Whether it serves, and is to be neither retired nor rebuilt."""
        return self.serving and not (self.draining or self.at_fault)

    def may_audit(self, author: "GroupAccount") -> bool:
        """Whether it is fit for an audit, and ought to give the very bits that `author` gave."""
        return self.is_staying and self.fingerprint == author.fingerprint

    def may_lend_to(self, other: "GroupAccount") -> bool:
        """Whether it can be asked for pages, and they have the bits that `other` would compute."""
        is_sound = self.serving and not (self.at_fault or self.overdue)
        is_alike = other is not self and self.fingerprint == other.fingerprint
        return bool(self.page_address) and is_sound and is_alike

    def learn(self, news: HeldPrefixes) -> None:
        self.page_address = news.address
        self.prefixes.learn(news.changes)

    @property
    def has_seat(self) -> bool:
        return self.assigned < self._max_assigned

    @property
    def has_room(self) -> bool:
        """Whether it could soon start another ticket."""
        if self.assigned >= self._max_assigned:
            return False
        if not self.backlog:
            return True
        return self._bears(len(self.backlog), self.backlog_tokens)

    def waiting_tickets(self) -> list[Ticket]:
        """The last of its backlog: as many as its engine says that it has yet to start."""
        return list(self.backlog)[-self.load.waiting :] if self.load.waiting else []

    def makes_way_for(self, ticket: Ticket) -> bool:
        """Whether it has room if only the work counts that its engine would put before the ticket.

        That leaves out worse priorities, much longer prompts, and what large calls borrow or queue.
        """
        if len(self.tickets) >= MOST_OVERFILL * self._max_assigned:
            return False
        priority, caller = ticket.first.priority, ticket.first.caller
        borrows = self._by_call.get((priority, caller), 0) >= self._call_share
        seats = (self._by_priority if borrows else self._owned)[priority]
        for other, assigned in self._by_priority.items():
            seats += assigned if other < priority else 0
        if seats >= self._max_assigned:
            return False
        long_tokens = max(2 * len(ticket.first.prompt.ids), self._step_tokens // 2)
        ahead = []
        for queued, tokens in self.backlog.items():
            call = (queued.first.priority, queued.first.caller)
            is_large = self._by_call[call] > min(len(queued.flights), self._call_share)
            stands_aside = (is_large or tokens >= long_tokens) and call[1] != caller and not borrows
            if call[0] <= priority and not stands_aside:
                ahead.append(tokens)
        return not ahead or self._bears(len(ahead), sum(ahead))

    def _bears(self, tickets: int, tokens: int) -> bool:
        """Whether another ticket may join a backlog of this size."""
        load = self.load
        if load.preempted or load.used_pages > FULL_POOL_SHARE * self.capacity.num_pages:
            return False
        return tickets == 1 or tokens < self._max_backlog_tokens

    @property
    def has_room_for_cached(self) -> bool:
        """Whether a prompt cached here is better off waiting than starting elsewhere."""
        return (
            self.assigned < self._max_assigned + self._cached_seats
            and len(self.backlog) <= self._cached_seats
        )

    def add(
        self, ticket: Ticket, uncached_tokens: int, lender: "GroupAccount | None" = None
    ) -> None:
        """Book a ticket."""
        self.prefixes.add(ticket.prefix_keys or ())
        ticket.borrow_from(lender)
        ticket.group = self
        ticket.started = False
        self.tickets[ticket] = None
        self.assign(ticket, len(ticket.flights))
        self.backlog[ticket] = uncached_tokens
        self.backlog_tokens += uncached_tokens

    def assign(self, ticket: Ticket, change: int) -> None:
        """Count so many more of a ticket's sequences as here, or fewer."""
        priority, share = ticket.first.priority, self._call_share
        call = (priority, ticket.first.caller)
        before = self._by_call.pop(call, 0)
        if before + change:
            self._by_call[call] = before + change
        self.assigned += change
        self._by_priority[priority] += change
        self._owned[priority] += min(before + change, share) - min(before, share)
        if not self._by_priority[priority]:
            self._by_priority.pop(priority)
            self._owned.pop(priority)

    def mark_started(self, ticket: Ticket) -> None:
        """Take a ticket off the backlog."""
        ticket.started = True
        ticket.borrow_from(None)
        self.backlog_tokens -= self.backlog.pop(ticket)

    def remove(self, ticket: Ticket) -> None:
        """Unbook a ticket, with the sequences that it still has."""
        self.prefixes.remove(ticket.prefix_keys or ())
        ticket.borrow_from(None)
        ticket.last_group = self if ticket.started else ticket.last_group
        ticket.group = None
        del self.tickets[ticket]
        if ticket.flights:
            self.assign(ticket, -len(ticket.flights))
        self.backlog_tokens -= self.backlog.pop(ticket, 0)

    def view(self) -> GroupView:
        """A snapshot."""
        return GroupView(
            self.slot,
            self.epoch,
            self.serving,
            self.draining,
            self.assigned,
            self.capacity,
            self.load if self.serving else GroupLoad(),
            self.at_fault,
            self.role,
            self.lending,
        )
