"""The running sequences, and which of their places are only borrowed."""

import math
from bisect import insort
from collections import Counter
from operator import attrgetter

from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.scheduling.turns import SHARES, LineName
from lockstep.workers.engine.step.sequence import Sequence

# A sequence is weighed at the length that it may reach, and most end far sooner. So a call's share
# of the pages is larger than its share of the seats.
_PAGE_SHARES = 4
_rank = attrgetter("rank")


class Places:
    """A call owns the places of its first sequences, up to its share of the seats or of the pages.

    It may use every other place too, but those are borrowed: they rank behind the owned ones of
    their priority, so they are the first to be given up.
    """

    def __init__(self, layout: PoolLayout) -> None:
        self.running: list[Sequence] = []  # by rank
        self._seats = layout.limits.max_seqs
        self._pool_tokens = layout.num_pages * layout.limits.page_size
        # A seat weighs `_pool_tokens`, so that weights are whole numbers.
        self._share = self._seats * self._pool_tokens / SHARES
        self._weights: dict[LineName, dict[Sequence, int]] = {}  # in the order that they started
        self._totals: Counter[LineName] = Counter()

    def must_borrow(self, sequence: Sequence) -> bool:
        """Whether its call has used up its share."""
        return self._totals.get(sequence.line, 0) >= self._share

    def add(self, sequence: Sequence, overdue: bool) -> None:
        """An `overdue` one outranks all, or it would be the first to be displaced again."""
        borrows = self.must_borrow(sequence)
        priority = -math.inf if overdue and not borrows else sequence.submission.priority
        sequence.rank = (priority, borrows, sequence.number)
        insort(self.running, sequence, key=_rank)
        # The choices after the first share its prompt's pages.
        shared = len(sequence.submission.prompt.ids) if sequence.submission.choice else 0
        pages_weight = (sequence.max_len - shared) * self._seats * _PAGE_SHARES // SHARES
        weight = max(self._pool_tokens, pages_weight)
        self._weights.setdefault(sequence.line, {})[sequence] = weight
        self._totals[sequence.line] += weight

    def remove(self, sequence: Sequence) -> None:
        """A place that its call owned passes to the call's oldest borrower."""
        self.running.remove(sequence)
        weights = self._weights[sequence.line]
        self._totals[sequence.line] -= weights.pop(sequence)
        if not weights:
            self._weights.pop(sequence.line)
            self._totals.pop(sequence.line)
        owned = 0
        for other, weight in weights.items():
            if owned >= self._share:
                break
            owned += weight
            if other.rank[1]:
                self.running.remove(other)
                other.rank = (other.rank[0], False, other.number)
                insort(self.running, other, key=_rank)
