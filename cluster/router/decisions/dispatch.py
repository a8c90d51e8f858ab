"""Where each job is, and when it moves: from the queue to a group, or between groups."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

from lockstep.cluster.router.decisions.groups import GroupAccount
from lockstep.cluster.router.decisions.jobs import Flight, Job
from lockstep.cluster.router.decisions.policies import Policy
from lockstep.cluster.router.decisions.prefixes import prefix_keys
from lockstep.cluster.router.decisions.quarantine import DEATHS_TO_SUSPECT, Quarantine
from lockstep.cluster.router.decisions.waiting import WaitingJobs
from lockstep.protos.sequences import Submission

MAX_FAMILIES = 65_536
# A job that has waited this long inside one group may be taken by a group that is idle.
STEAL_AFTER_S = 0.5


class Outlet(Protocol):
    """Takes orders for the groups, and delivers each group's in order."""

    def submit(self, slot: int, submissions: Sequence[Submission]) -> None: ...

    def abort(self, slot: int, sequence_ids: Sequence[int]) -> None: ...


class Dispatcher:
    """A job is in one place: `waiting`, the quarantine's suspects, or a group.

    No method calls a job's sink, so a sink may call any of them.
    """

    def __init__(self, policy: Policy, outlet: Outlet, prefix_caching: bool) -> None:
        self.waiting = WaitingJobs()
        self.quarantine = Quarantine()
        self._policy = policy
        self._outlet = outlet
        self._prefix_caching = prefix_caching
        self._usable: list[GroupAccount] = []
        self._leaving: list[GroupAccount] = []
        self._homes: OrderedDict[int, int] = OrderedDict()  # each recent family's slot
        self._turns = 0

    def set_serving(self, groups: Sequence[GroupAccount]) -> None:
        """Name the groups that answer. Draining ones work on if there is no other."""
        staying = [group for group in groups if not group.draining]
        self._usable = staying or list(groups)
        self._leaving = [group for group in groups if group.draining] if staying else []

    def place(self, job: Job, now: float) -> bool:
        """Send a new job to a group, if it need not wait its turn."""
        if self.waiting and not job.resumed:
            return False
        targets = self._targets()
        group = self._home(job, targets) if job.resumed else None
        if group is None and (self.waiting or not _any_room(targets)):
            return False
        self._send(job, group or self._choose(job, targets), now)
        return True

    def dispatch(self, now: float) -> None:
        """Hand out all the work that the groups have room for."""
        if self.quarantine.suspects or self.quarantine.group is not None:
            self._run_trials(now)
        if not (self.waiting or self._leaving):
            return
        targets = self._targets()
        # A draining group's streams flow on until there is room for them elsewhere.
        for group in self._leaving:
            while group.jobs and group is not self.quarantine.group and _any_room(targets):
                job = next(iter(group.jobs))
                self._recall(job)
                self._send(job, self._choose(job, targets), now)
        while self.waiting and _any_room(targets):
            job = self.waiting.pop(now)
            self._send(job, self._choose(job, targets), now)

    def on_progress(self, group: GroupAccount, now: float) -> None:
        """Follow up on a group's report."""
        if group is self.quarantine.group or group.has_room:
            self.dispatch(now)

    def rebalance(self, now: float) -> None:
        """Give each idle group a job that waits inside a busy one."""
        targets = self._targets()
        idle = [group for group in targets if not group.jobs]
        for group in targets:
            spare = list(group.backlog)[-group.load.waiting :] if group.load.waiting else []
            for job in spare if idle else ():
                waited_s = now - job.arrived_at - job.waited_s
                if idle and len(group.jobs) > 1 and not job.resumed and waited_s > STEAL_AFTER_S:
                    self._recall(job)
                    self._send(job, idle.pop(), now)

    def move_to_larger(self, job: Job, now: float) -> bool:
        """Move a job to the group that holds the longest sequence, unless its own is as good."""
        assert job.group is not None
        if job is self.quarantine.on_trial:  # it may not be let loose on another group
            return False
        largest = max(
            (job.group, *sorted(self._targets(), key=lambda group: group.assigned)),
            key=lambda group: group.capacity.max_sequence_tokens,
        )
        if largest is job.group:
            return False
        self._recall(job)
        self._send(job, largest, now)
        return True

    def retire(self, flight: Flight) -> None:
        """Forget a sequence that has ended, and its job with the last one."""
        job = flight.job
        del job.flights[flight.id]
        if job.group is not None:
            job.group.assigned -= 1
        if not job.flights:
            if job.group is not None:
                job.group.remove(job)
            self.waiting.discard(job)
            self.quarantine.discard(job)

    def evacuate(self, group: GroupAccount, died: bool, now: float) -> Job | None:
        """Take back the jobs of a group that is gone. Return the one that killed it, if known."""
        culprit = None
        if group is self.quarantine.group:
            culprit = self.quarantine.lose_group(died, now)
        for job in list(group.jobs):
            self._recall(job)
            job.deaths += died
            if job is not culprit:
                self._requeue(job)
        return culprit

    def _targets(self) -> list[GroupAccount]:
        kept = self.quarantine.group
        return self._usable if kept is None else [g for g in self._usable if g is not kept]

    def _home(self, job: Job, targets: Sequence[GroupAccount]) -> GroupAccount | None:
        slot = None if job.first.family is None else self._homes.get(job.first.family)
        return None if slot is None else next((g for g in targets if g.slot == slot), None)

    def _choose(self, job: Job, targets: Sequence[GroupAccount]) -> GroupAccount:
        self._hash_prompt(job)
        return self._home(job, targets) or self._policy(job, targets)

    def _hash_prompt(self, job: Job) -> list[int]:
        if job.prefix_keys is None:
            first = job.first
            reads_cache = self._prefix_caching and first.sampling.prompt_logprobs is None
            scope = (first.cache_salt, first.adapter.digest if first.adapter else "")
            job.prefix_keys = prefix_keys(first.prompt_ids, *scope) if reads_cache else []
        return job.prefix_keys

    def _send(self, job: Job, group: GroupAccount, now: float) -> None:
        keys = self._hash_prompt(job)
        group.add(job, job.tokens - group.prefixes.match(keys))
        group.prefixes.add(keys)
        group.last_turn = self._turns = self._turns + 1
        job.waited_s = now - job.arrived_at
        if (family := job.first.family) is not None:
            self._homes[family] = group.slot
            self._homes.move_to_end(family)
            if len(self._homes) > MAX_FAMILIES:
                self._homes.popitem(last=False)
        self._outlet.submit(group.slot, [flight.continuation() for flight in job.flights.values()])

    def _recall(self, job: Job) -> None:
        """Take a job off its group. What that group still sends for it will be dropped."""
        group = job.group
        assert group is not None
        group.remove(job)
        if group.serving:
            self._outlet.abort(group.slot, list(job.flights))
        for flight in job.flights.values():
            flight.attempt += 1
        job.resumed = True

    def _requeue(self, job: Job) -> None:
        if job.deaths >= DEATHS_TO_SUSPECT:
            self.quarantine.suspects[job] = None
        else:
            self.waiting.add(job)

    def _run_trials(self, now: float) -> None:
        quarantine = self.quarantine
        cleared = quarantine.acquit()
        if quarantine.on_trial is not None:
            return
        if not quarantine.suspects:
            quarantine.group = None
            return
        if cleared is not None:
            self._recall(cleared)
            self._requeue(cleared)
        if quarantine.group not in self._usable:
            quarantine.group = quarantine.choose_group(self._usable, now)
            if quarantine.group is None:
                return
            quarantine.in_doubt = bool(quarantine.group.jobs)
            for job in list(quarantine.group.jobs):
                self._recall(job)
                self._requeue(job)
        assert quarantine.group is not None
        self._send(quarantine.begin_trial(), quarantine.group, now)


def _any_room(groups: Sequence[GroupAccount]) -> bool:
    return any(group.has_room for group in groups)
