"""Decides how far ahead to guess.

A draft token is kept only if it is the very token that was sampled, so speculation changes how
many steps a reply takes and nothing else.
"""

from typing import Protocol, runtime_checkable

from lockstep.kernels.inputs import StepInputs
from lockstep.workers.engine.scheduling.scheduler import Scheduler
from lockstep.workers.engine.step.plan import Plan
from lockstep.workers.engine.step.sequence import Sequence

_FIRST_ACCEPTANCE = 0.85
_BEST_ACCEPTANCE = 0.95
_SEQUENCE_WEIGHT = 0.2  # of one draft token's fate, in its sequence's estimate
_GROUP_WEIGHT = 0.05  # of that estimate, in the one that new sequences start from
_TRIAL_SHARE = 0.025  # of the time, spent on seeing whether drafts have begun to help again
_FIRST_ALLOWANCE, _MOST_ALLOWANCE = 4.0, 64.0  # in tokens


class Drafter(Protocol):
    """Guesses how sequences go on."""

    @property
    def cost(self) -> float:
        """The time that it takes to guess one token ahead, in steps of the model."""

    def backlog(self, sequence: Sequence) -> int:
        """How many earlier tokens it would have to compute before it could guess."""

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[tuple[int, ...]]:
        """Up to so many tokens for each sequence, whose pages have room for them."""


@runtime_checkable
class StepFollower(Protocol):
    """What a drafter also offers if it reads the served model's hidden states."""

    def note_step(self, plan: Plan, inputs: StepInputs) -> None:
        """Take in a step that has been applied. `propose` is called before the next begins."""


class Speculator:
    """Drafts a token only while the chance that it is kept outweighs its cost.

    Costs are in tokens: the time in which the engine would have generated so many. A step of `n`
    rows is taken to last `1 + n / balance_rows`, for reading the weights and for arithmetic. One
    more row then costs `n / (n + balance_rows)`, so drafting fades out as the batch grows.
    Drafts that are not expected to pay are trials, paid for from a small allowance.
    """

    def __init__(self, drafter: Drafter, max_depth: int, balance_rows: float) -> None:
        self._drafter = drafter
        self._follower = drafter if isinstance(drafter, StepFollower) else None
        self._max_depth = max_depth
        self._balance_rows = balance_rows
        self._usual_acceptance = _FIRST_ACCEPTANCE
        self._allowance = _FIRST_ALLOWANCE
        self._trials: dict[Sequence, float] = {}  # of the latest plan, with their costs

    def can_pay(self) -> bool:
        """Whether a lone sequence would ever be drafted for."""
        return self._row_cost(1) + self._drafter.cost < _BEST_ACCEPTANCE

    def add_drafts(self, plan: Plan, scheduler: Scheduler) -> None:
        """Add drafts to the scheduler's latest plan, where they should pay."""
        self._trials.clear()
        row_cost = self._row_cost(sum(work.stop - work.start for work in plan))
        if not plan or row_cost + self._drafter.cost >= _BEST_ACCEPTANCE:
            self._drafter.propose([])  # a `StepFollower` must keep up all the same
            return
        self._allowance = min(self._allowance + _TRIAL_SHARE * len(plan), _MOST_ALLOWANCE)
        wanted = {}
        for index, work in enumerate(plan):
            depth = self._depth(work.sequence, row_cost) if work.picks else 0
            if depth and (granted := scheduler.reserve_draft(work.sequence, depth)):
                wanted[index] = (work.sequence, granted)
        guesses = self._drafter.propose(list(wanted.values()))
        drafts = {index: draft for index, draft in zip(wanted, guesses, strict=True) if draft}
        if not self._drafter.cost:  # then a trial that found nothing to guess was free
            drafted = {plan[index].sequence for index in drafts}
            self._allowance += sum(cost for s, cost in self._trials.items() if s not in drafted)
        for index, draft in drafts.items():
            work = plan[index]
            plan[index] = work._replace(draft=draft, logit_rows=work.logit_rows + len(draft))

    def note_step(self, plan: Plan, inputs: StepInputs) -> None:
        """Note that a step has been applied."""
        if self._follower:
            self._follower.note_step(plan, inputs)

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Learn from a draft's fate. Tokens after its first miss tell nothing."""
        assert sequence.acceptance is not None
        estimate = 1 - (1 - sequence.acceptance) * (1 - _SEQUENCE_WEIGHT) ** accepted
        if accepted < drafted:
            estimate *= 1 - _SEQUENCE_WEIGHT
        sequence.acceptance = min(estimate, _BEST_ACCEPTANCE)
        self._usual_acceptance += _GROUP_WEIGHT * (sequence.acceptance - self._usual_acceptance)
        if sequence.on_trial:
            self._allowance += accepted

    def _row_cost(self, rows: int) -> float:
        return rows / (rows + self._balance_rows)

    def _depth(self, sequence: Sequence, row_cost: float) -> int:
        if (remaining := sequence.max_len - len(sequence.tokens) - 1) <= 0:
            return 0
        if sequence.acceptance is None:
            sequence.acceptance = self._usual_acceptance
        token_cost = row_cost + self._drafter.cost
        backlog_cost = self._drafter.backlog(sequence) * self._drafter.cost * row_cost
        break_even = token_cost + backlog_cost / remaining
        depth = 0
        while depth < self._max_depth and sequence.acceptance ** (depth + 1) > break_even:
            depth += 1
        sequence.on_trial = not depth and self._allowance >= token_cost + backlog_cost
        if sequence.on_trial:
            self._trials[sequence] = token_cost + backlog_cost
            self._allowance -= token_cost + backlog_cost
            return 1
        return depth
