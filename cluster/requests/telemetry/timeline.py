"""One request's times, from one monotonic clock and a single reading of the wall clock."""

import time
from collections.abc import Iterable

from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.tokens.sequences import SequenceUpdate


class Timeline:
    """Its request arrived `held_s` before the timeline was made."""

    def __init__(self, held_s: float = 0.0) -> None:
        self._wall_arrival = time.time() - held_s
        self._arrival = self._submitted = time.monotonic() - held_s
        self._scheduled: float | None = None
        self._first_token: float | None = None
        self._last_token = self._arrival
        self._latest: dict[int, SequenceUpdate] = {}  # Each holds its attempt's times so far.
        self._spent = (0.0, 0.0, 0.0)

    def elapsed_s(self) -> float:
        return time.monotonic() - self._arrival

    def submit(self) -> None:
        """The request is prepared, and goes to the back end now."""
        self._submitted = time.monotonic()

    def note(self, update: SequenceUpdate) -> float:
        """Record an update's arrival, and return the time of it."""
        now = self._last_token = time.monotonic()
        if self._first_token is None:
            self._first_token = now
            # The queue was timed on another machine, whose clock may run at another rate.
            self._scheduled = min(self._submitted + max(0.0, update.queue_s), now)
        previous = self._latest.get(update.sequence_id)
        if previous is not None and previous.attempt != update.attempt:
            self._settle([i for i, u in self._latest.items() if u.attempt == previous.attempt])
        self._latest[update.sequence_id] = update
        return now

    def end_round(self) -> None:
        """The sequences so far have all finished, and any others come after them."""
        self._settle(list(self._latest))

    def metrics(self) -> RequestMetrics:
        """The figures of a request that ends now. What never happened is dated now too."""
        now = time.monotonic()
        self.end_round()
        times = (now, now, now, now)
        if self._scheduled is not None and self._first_token is not None:
            times = (self._scheduled, self._first_token, self._last_token, now)
        wall, arrival = self._wall_arrival, self._arrival
        scheduled, first, last, finished = [wall + (moment - arrival) for moment in times]
        in_queue = times[0] - arrival
        return RequestMetrics(wall, scheduled, first, last, finished, in_queue, *self._spent)

    def _settle(self, sequence_ids: Iterable[int]) -> None:
        # A request's sequences run in the same steps, so their durations overlap and do not add.
        scheduler_s = forward_s = execute_s = 0.0
        for update in map(self._latest.pop, sequence_ids):
            scheduler_s = max(scheduler_s, update.scheduler_s)
            forward_s = max(forward_s, update.forward_s)
            execute_s = max(execute_s, update.execute_s)
        before = self._spent
        self._spent = (before[0] + scheduler_s, before[1] + forward_s, before[2] + execute_s)
