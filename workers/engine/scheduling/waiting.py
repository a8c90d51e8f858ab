"""The queue of sequences that hold no pages."""

import heapq
import math
from collections import OrderedDict

from lockstep.workers.engine.step.sequence import Sequence

OVERDUE_S = 30.0


class WaitingQueue:
    """Serves by priority, then by arrival.

    So that none starves, the oldest sequence gets every other turn once it is overdue.
    """

    def __init__(self) -> None:
        self.preempted = 0
        self._by_arrival: OrderedDict[int, Sequence] = OrderedDict()
        self._ranks: list[tuple[float, int]] = []  # a heap, which may name sequences that left
        self._oldest_is_next = True

    def __len__(self) -> int:
        return len(self._by_arrival)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence.rank[1] in self._by_arrival

    def push(self, sequence: Sequence) -> None:
        """Add a new or a preempted sequence."""
        self._by_arrival[sequence.rank[1]] = sequence
        heapq.heappush(self._ranks, sequence.rank)
        if sequence.most_computed is not None:
            self.preempted += 1
            if sequence.arrived_s <= self._oldest().arrived_s:
                self._by_arrival.move_to_end(sequence.rank[1], last=False)

    def peek(self, now_s: float) -> Sequence:
        """The sequence whose turn it is."""
        if self._oldest_is_next and now_s - self._oldest().arrived_s >= OVERDUE_S:
            return self._oldest()
        return self._best()

    def take(self, sequence: Sequence) -> None:
        """Remove the sequence that `peek` gave, to run it."""
        self._oldest_is_next = sequence is self._best()
        self.remove(sequence)
        if not self._oldest_is_next:
            # Or it would be the first to be preempted, and could starve that way instead.
            sequence.rank = (-math.inf, sequence.rank[1])

    def remove(self, sequence: Sequence) -> None:
        """Remove any waiting sequence."""
        del self._by_arrival[sequence.rank[1]]
        self.preempted -= sequence.most_computed is not None
        if len(self._ranks) > 2 * len(self._by_arrival):
            self._ranks = sorted(waiting.rank for waiting in self._by_arrival.values())

    def _oldest(self) -> Sequence:
        return next(iter(self._by_arrival.values()))

    def _best(self) -> Sequence:
        while self._ranks[0][1] not in self._by_arrival:
            heapq.heappop(self._ranks)
        return self._by_arrival[self._ranks[0][1]]
