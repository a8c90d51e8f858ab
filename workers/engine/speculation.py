"""Decides how far ahead to guess.

A draft token is kept only if it is the very token that was sampled, so speculation changes how
many steps a reply takes and nothing else.
"""

from typing import Protocol

from lockstep.workers.engine.plan import Plan
from lockstep.workers.engine.scheduler import Scheduler
from lockstep.workers.engine.sequence import Sequence

_FIRST_ACCEPTANCE = 0.8
_BEST_ACCEPTANCE = 0.95
_SEQUENCE_WEIGHT = 0.2  # of one draft token's fate, in its sequence's estimate
_GROUP_WEIGHT = 0.05  # of that estimate, in the one that new sequences start from
_RECOVERY = 0.005  # per step without a draft, so that a sequence tries again now and then


class Drafter(Protocol):
    """Guesses how sequences go on."""

    @property
    def cost(self) -> float:
        """The time that it takes to guess one token ahead, in steps of the model."""

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[tuple[int, ...]]:
        """Up to so many tokens for each sequence, whose pages have room for them."""


class Speculator:
    """Drafts a token only while the chance that it is kept outweighs its cost.

    A step of `n` rows is taken to last `1 + n / balance_rows`: reading the weights, plus
    arithmetic. One more row then pays if it is kept with a chance above `n / (n + balance_rows)`,
    so drafting fades out as the batch grows.
    """

    def __init__(self, drafter: Drafter, max_depth: int, balance_rows: float) -> None:
        self._drafter = drafter
        self._max_depth = max_depth
        self._balance_rows = balance_rows
        self._usual_acceptance = _FIRST_ACCEPTANCE

    def can_pay(self) -> bool:
        """Whether a lone sequence would ever be drafted for."""
        return self._break_even(1) < _BEST_ACCEPTANCE

    def add_drafts(self, plan: Plan, scheduler: Scheduler) -> Plan:
        """The scheduler's latest plan, with drafts where they should pay."""
        break_even = self._break_even(sum(work.stop - work.start for work in plan))
        if break_even >= _BEST_ACCEPTANCE:
            return plan
        wanted = {}
        for index, work in enumerate(plan):
            depth = self._depth(work.sequence, break_even) if work.picks else 0
            if depth and (granted := scheduler.reserve_draft(work.sequence, depth)):
                wanted[index] = (work.sequence, granted)
        if not wanted:
            return plan
        drafts = dict(zip(wanted, self._drafter.propose(list(wanted.values())), strict=True))
        return [w._replace(draft=drafts[i]) if drafts.get(i) else w for i, w in enumerate(plan)]

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Learn from a draft's fate. Tokens after its first miss tell nothing."""
        assert sequence.acceptance is not None
        estimate = 1 - (1 - sequence.acceptance) * (1 - _SEQUENCE_WEIGHT) ** accepted
        if accepted < drafted:
            estimate *= 1 - _SEQUENCE_WEIGHT
        sequence.acceptance = min(estimate, _BEST_ACCEPTANCE)
        self._usual_acceptance += _GROUP_WEIGHT * (sequence.acceptance - self._usual_acceptance)

    def _break_even(self, rows: int) -> float:
        return rows / (rows + self._balance_rows) + self._drafter.cost

    def _depth(self, sequence: Sequence, break_even: float) -> int:
        if sequence.acceptance is None:
            sequence.acceptance = self._usual_acceptance
        depth = 0
        while depth < self._max_depth and sequence.acceptance ** (depth + 1) > break_even:
            depth += 1
        if not depth:
            sequence.acceptance += _RECOVERY * (_BEST_ACCEPTANCE - sequence.acceptance)
        return depth
