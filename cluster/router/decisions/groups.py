"""One group in the router's books: what it holds, and whether it has room for more."""

from lockstep.cluster.router.decisions.jobs import Job
from lockstep.cluster.router.decisions.prefixes import PrefixIndex
from lockstep.cluster.views import GroupInfo, GroupView
from lockstep.protos.sequences import GroupLoad

# A group is sent a little more than it can run, so that its next step never waits for the router.
SPARE_SEAT_SHARE = 1 / 16
BACKLOG_STEPS = 3
# It is sent more still of the prompts that it has cached.
CACHED_SEAT_SHARE = 1 / 4
FULL_POOL_SHARE = 0.95


class GroupAccount:
    """One epoch of one slot."""

    def __init__(self, info: GroupInfo, step_tokens: int) -> None:
        self.slot = info.slot
        self.epoch = info.epoch
        self.capacity = info.capacity
        self.draining = info.draining
        self.connected = False
        self.fenced = False
        self.failure: str | None = None
        self.silent_s = 0.0
        self.overdue = False  # its heartbeats are late
        self.load = GroupLoad()
        self.jobs: dict[Job, None] = {}  # in the order sent
        self.assigned = 0  # sequences
        self.last_turn = 0  # when it was last sent a job, counted in jobs
        self.prefixes = PrefixIndex(info.capacity.num_pages * info.capacity.page_size)
        self.backlog: dict[Job, int] = {}  # jobs not yet started, and their uncached tokens
        self._backlog_tokens = 0
        self._max_backlog_tokens = BACKLOG_STEPS * step_tokens
        seats = info.capacity.max_num_seqs
        self._max_assigned = seats + max(1, int(seats * SPARE_SEAT_SHARE))
        self._cached_seats = max(2, int(seats * CACHED_SEAT_SHARE))

    @property
    def serving(self) -> bool:
        """Whether its stream is up."""
        return self.connected and not self.fenced

    @property
    def has_room(self) -> bool:
        """Whether it could soon start another job."""
        if self.assigned >= self._max_assigned:
            return False
        if not self.backlog:
            return True
        load = self.load
        if load.preempted or load.used_pages > FULL_POOL_SHARE * self.capacity.num_pages:
            return False
        return len(self.backlog) == 1 or self._backlog_tokens < self._max_backlog_tokens

    @property
    def has_room_for_cached(self) -> bool:
        """Whether a job that it has cached is better off waiting here than starting elsewhere."""
        return (
            self.assigned < self._max_assigned + self._cached_seats
            and len(self.backlog) <= self._cached_seats
        )

    def add(self, job: Job, uncached_tokens: int) -> None:
        """Book a job."""
        job.group = self
        job.started = False
        self.jobs[job] = None
        self.assigned += len(job.flights)
        self.backlog[job] = uncached_tokens
        self._backlog_tokens += uncached_tokens

    def mark_started(self, job: Job) -> None:
        """Take a job off the backlog."""
        job.started = True
        self._backlog_tokens -= self.backlog.pop(job)

    def remove(self, job: Job) -> None:
        """Unbook a job, with the sequences that it still has."""
        job.group = None
        del self.jobs[job]
        self.assigned -= len(job.flights)
        self._backlog_tokens -= self.backlog.pop(job, 0)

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
        )
