"""Finding the request that kills groups, at the cost of as few groups as can be."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from lockstep.cluster.router.decisions.groups import GroupAccount
from lockstep.cluster.router.decisions.jobs import Job

DEATHS_TO_SUSPECT = 2
# A culprit repeats its steps, so it dies again right after its last delivered token. A suspect
# that gets this much further is let go. One suspected a second time runs alone to its end.
TRIAL_TOKENS = 16
# How long trials wait for their slot's rebuild before they put another group at risk.
REBUILD_WAIT_S = 60.0
MAX_CULPRITS = 1024
CULPRIT_MEMORY_S = 3600.0


class Quarantine:
    """Suspects, which one group runs one at a time, and the culprits found among them."""

    def __init__(self) -> None:
        self.suspects: OrderedDict[Job, None] = OrderedDict()  # awaiting trial
        self.group: GroupAccount | None = None  # kept for trials, and given no other work
        self.on_trial: Job | None = None
        # Other work was taken off the group so lately that a death may still be its doing.
        self.in_doubt = False
        self._goals: dict[int, int] = {}  # the output length that clears each sequence on trial
        self._lost_slot: int | None = None
        self._lost_at = 0.0
        self._culprits: OrderedDict[int, float] = OrderedDict()  # when each was found

    def choose_group(self, groups: Sequence[GroupAccount], now: float) -> GroupAccount | None:
        """The group to keep for trials, or None while its slot is being rebuilt."""
        if self._lost_slot is not None and now - self._lost_at < REBUILD_WAIT_S:
            groups = [group for group in groups if group.slot == self._lost_slot]
        return min(groups, key=lambda group: group.assigned, default=None)

    def begin_trial(self) -> Job:
        """Take the next suspect, which the caller sends to `group`."""
        job, _ = self.suspects.popitem(last=False)
        job.trials += 1
        self.on_trial = job
        self._goals = {i: len(f.output_ids) + TRIAL_TOKENS for i, f in job.flights.items()}
        return job

    def acquit(self) -> Job | None:
        """End the trial and return its job, if that has come far enough."""
        job = self.on_trial
        if job is None or not job.started:
            return None
        self.in_doubt = False
        if job.trials > 1 or any(
            len(f.output_ids) < self._goals[i] for i, f in job.flights.items()
        ):
            return None
        job.deaths = 0
        self.on_trial = None
        return job

    def discard(self, job: Job) -> None:
        """Forget a job that has ended."""
        self.suspects.pop(job, None)
        if job is self.on_trial:
            self.on_trial = None
            self.in_doubt = not job.started

    def lose_group(self, died: bool, now: float) -> Job | None:
        """Note that `group` is gone. Return the job that killed it, if that is plain."""
        assert self.group is not None
        job, self.on_trial = self.on_trial, None
        self._lost_slot, self._lost_at = self.group.slot if died else None, now
        self.group = None
        if job is None or not died or self.in_doubt:
            return None
        self._culprits[_fingerprint(job)] = now
        if len(self._culprits) > MAX_CULPRITS:
            self._culprits.popitem(last=False)
        return job

    def is_culprit(self, job: Job, now: float) -> bool:
        """Whether a job like this one killed a group on trial."""
        if not self._culprits:
            return False
        found_at = self._culprits.get(_fingerprint(job))
        return found_at is not None and now - found_at < CULPRIT_MEMORY_S


def _fingerprint(job: Job) -> int:
    # Without the seed: a request that names none gets a new one each time that it is sent.
    first = job.first
    sampling = replace(first.sampling, seed=0)
    adapter = (first.adapter.digest,) if first.adapter else ()
    return hash((first.prompt_ids, first.output_ids, first.cache_salt, sampling, *adapter))
