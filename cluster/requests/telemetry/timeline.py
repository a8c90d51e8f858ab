"""One request's times, from one monotonic clock and a single reading of the wall clock."""

import time
from collections.abc import Iterable

from lockstep.protos.outputs import RequestMetrics
from lockstep.protos.sequences import SequenceUpdate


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
        times = (self._arrival, now, now, now, now)
        if self._scheduled is not None and self._first_token is not None:
            times = (self._arrival, self._scheduled, self._first_token, self._last_token, now)
        arrival, scheduled, first, last, finished = (
            self._wall_arrival + (moment - self._arrival) for moment in times
        )
        in_queue = times[1] - self._arrival
        return RequestMetrics(arrival, scheduled, first, last, finished, in_queue, *self._spent)

    def _settle(self, sequence_ids: Iterable[int]) -> None:
        # A request's sequences run in the same steps, so their durations overlap and do not add.
        updates = [self._latest.pop(sequence_id) for sequence_id in sequence_ids]
        scheduler_s, forward_s, execute_s = self._spent
        self._spent = (
            scheduler_s + max((u.scheduler_s for u in updates), default=0.0),
            forward_s + max((u.forward_s for u in updates), default=0.0),
            execute_s + max((u.execute_s for u in updates), default=0.0),
        )
