"""Finding the request that kills groups, at the cost of as few groups as can be."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from lockstep.cluster.router.decisions.books import GroupAccount, Ticket
from lockstep.protos.tokens.sequences import TokenSampling

DEATHS_TO_SUSPECT = 2
# A culprit repeats its steps, so it dies again right after its last delivered token. A suspect
# that gets this much further is let go. One suspected a second time runs alone to its end.
TRIAL_TOKENS = 16
# A fault that never returns to the same token convicts only after this many deaths on trial.
MAX_DEATHS_ON_TRIAL = 8
# How long trials wait for their slot's rebuild before they put another group at risk.
REBUILD_WAIT_S = 60.0
MAX_CULPRITS = 1024
CULPRIT_MEMORY_S = 3600.0


class Quarantine:
    """Suspects, which one group runs one at a time, and the culprits found among them."""

    def __init__(self) -> None:
        self.suspects: OrderedDict[Ticket, None] = OrderedDict()  # awaiting trial
        self.group: GroupAccount | None = None  # kept for trials, and given no other work
        self.on_trial: Ticket | None = None
        # A death may be the doing of an audit, or of work that was only just taken off the group.
        self.in_doubt = False
        self._goals: dict[int, int] = {}  # the output length that clears each sequence on trial
        self._fell_at: dict[Ticket, list[int]] = {}  # its tokens at each death on trial
        self._lost_slot: int | None = None
        self._lost_at = 0.0
        self._culprits: OrderedDict[int, float] = OrderedDict()  # when each was found

    def choose_group(self, groups: Sequence[GroupAccount], now: float) -> GroupAccount | None:
        """The group to keep for trials, or None while its slot is being rebuilt."""
        if self._lost_slot is not None and now - self._lost_at < REBUILD_WAIT_S:
            groups = [group for group in groups if group.slot == self._lost_slot]
        return min(groups, key=lambda group: group.assigned, default=None)

    def begin_trial(self) -> Ticket:
        """Take the next suspect, which the caller sends to `group`."""
        ticket, _ = self.suspects.popitem(last=False)
        ticket.trials += 1
        self.on_trial = ticket
        self._goals = {i: len(f.output_ids) + TRIAL_TOKENS for i, f in ticket.flights.items()}
        return ticket

    def acquit(self) -> Ticket | None:
        """End the trial and return its ticket, if that has come far enough."""
        ticket = self.on_trial
        if ticket is None or not ticket.started:
            return None
        self.in_doubt = False
        if ticket.trials > 1 or any(
            len(f.output_ids) < self._goals[i] for i, f in ticket.flights.items()
        ):
            return None
        ticket.deaths = 0
        self.on_trial = None
        return ticket

    def discard(self, ticket: Ticket) -> None:
        """Forget a ticket that has ended."""
        self.suspects.pop(ticket, None)
        self._fell_at.pop(ticket, None)
        if ticket is self.on_trial:
            self.on_trial = None
            self.in_doubt = not ticket.started

    def lose_group(self, died: bool, now: float) -> Ticket | None:
        """Note that `group` is gone. Return the ticket that killed it, if that is plain."""
        assert self.group is not None
        ticket, self.on_trial = self.on_trial, None
        self._lost_slot, self._lost_at = self.group.slot if died else None, now
        self.group = None
        if ticket is None:
            return None
        ticket.trials -= 1  # a trial that was cut short is held again
        if not died or self.in_doubt or not self._repeats_its_fault(ticket):
            return None
        self._culprits[_likeness(ticket)] = now
        if len(self._culprits) > MAX_CULPRITS:
            self._culprits.popitem(last=False)
        return ticket

    def is_culprit(self, ticket: Ticket, now: float) -> bool:
        """Whether a ticket like this one killed a group on trial."""
        if not self._culprits:
            return False
        found_at = self._culprits.get(_likeness(ticket))
        return found_at is not None and now - found_at < CULPRIT_MEMORY_S

    def _repeats_its_fault(self, ticket: Ticket) -> bool:
        """Note a death on trial. One alone proves nothing, since anyone may kill a process."""
        fell_at = self._fell_at.setdefault(ticket, [])
        fell_at.append(ticket.tokens)
        return fell_at.count(ticket.tokens) > 1 or len(fell_at) >= MAX_DEATHS_ON_TRIAL


def _likeness(ticket: Ticket) -> int:
    """The seed is left out: a request that names none gets a new one each time that it is sent."""
    first = ticket.first
    task = replace(first.task, seed=0) if isinstance(first.task, TokenSampling) else first.task
    return hash((first.prompt, first.output_ids, task))
