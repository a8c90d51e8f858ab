"""The router's queue: by priority, and yet nothing starves."""

import heapq
from collections import Counter, OrderedDict
from itertools import count
from typing import NamedTuple

from lockstep.cluster.router.decisions.jobs import Job
from lockstep.protos.model import Adapter

# Once the oldest job has waited this long, it gets one turn in `OVERDUE_TURN`.
OVERDUE_S = 10.0
OVERDUE_TURN = 4


class _Entry(NamedTuple):
    is_new: bool  # streams that were interrupted go first
    priority: int
    number: int
    job: Job
    tokens: int


class WaitingJobs:
    """Jobs that no group has room for. Every operation is O(log n), amortized."""

    def __init__(self) -> None:
        self.tokens = 0
        self.adapters: Counter[Adapter] = Counter()  # how many jobs wait with each
        self._by_age: OrderedDict[Job, _Entry] = OrderedDict()
        self._by_rank: list[_Entry] = []  # a heap, which may hold entries that were removed
        self._numbers = count()
        self._turns = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, job: Job) -> None:
        """Queue a job."""
        number = next(self._numbers)
        entry = _Entry(not job.resumed, job.first.priority, number, job, job.queued_tokens)
        self._by_age[job] = entry
        heapq.heappush(self._by_rank, entry)
        self.tokens += entry.tokens
        if (adapter := job.first.adapter) is not None:
            self.adapters[adapter] += 1

    def discard(self, job: Job) -> None:
        """Forget a job, if it waits here."""
        if (entry := self._by_age.pop(job, None)) is None:
            return
        self.tokens -= entry.tokens
        if (adapter := job.first.adapter) is not None:
            self.adapters[adapter] -= 1
            if not self.adapters[adapter]:
                del self.adapters[adapter]
        if len(self._by_rank) > 2 * len(self._by_age):
            self._by_rank = list(self._by_age.values())
            heapq.heapify(self._by_rank)

    def pop(self, now: float) -> Job:
        """Take the job whose turn it is."""
        self._turns += 1
        job = next(iter(self._by_age))
        if self._turns % OVERDUE_TURN or now - job.arrived_at < OVERDUE_S:
            while self._by_age.get((entry := heapq.heappop(self._by_rank)).job) is not entry:
                pass
            job = entry.job
        self.discard(job)
        return job
