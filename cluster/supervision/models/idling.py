"""When a model gives up its last group, and when it gets one back. Time is an argument."""

from typing import Literal, NamedTuple

from lockstep.cluster.views import Census

State = Literal["awake", "closing", "parked", "waking"]


class Demand(NamedTuple):
    """What the doors say of one model."""

    calls: int | None  # unfinished; None until the doors are known to follow the latest state
    waiting: int = 0  # held
    arrivals: int = 0  # so far, which shows the calls that came and went between two looks


class Idler:
    """Calls are held before the groups go, so that none can slip in behind the last look."""

    def __init__(self, idle_s: float | None, parked: bool = False) -> None:
        self.state: State = "parked" if parked else "awake"
        self._idle_s = idle_s  # None never parks
        self._arrivals = 0
        self._busy_at_s: float | None = None
        self._called = False

    @property
    def holds_calls(self) -> bool:
        return self.state != "awake"

    @property
    def wants_groups(self) -> bool:
        return self.state != "parked"

    def park(self) -> None:
        """Give up the groups as soon as their calls have ended, unless another comes first."""
        self._called = False
        if self.state != "parked":
            self.state = "closing"

    def wake(self) -> None:
        """Act as if a call had come, and were waiting."""
        self._called = True

    def advance(self, now_s: float, demand: Demand, census: Census) -> None:
        wanted = self._called or demand.waiting > 0
        busy = wanted or demand.calls != 0 or demand.arrivals != self._arrivals
        if busy or self._busy_at_s is None or self.state != "awake":
            self._busy_at_s, self._arrivals = now_s, demand.arrivals
        if self.state == "awake":
            self._called = False
            if self._idle_s is not None and now_s - self._busy_at_s >= self._idle_s:
                self.state = "closing"
        elif self.state == "closing":
            self.state = "waking" if wanted else "parked" if demand.calls == 0 else "closing"
        elif self.state == "parked" and wanted:
            self.state = "waking"
        if self.state == "waking":
            # If its groups cannot start, the calls are let through, to be refused at once.
            if census.serving or census.error:
                self.state = "awake"
            elif not (wanted or census.groups):  # it found no room, and its callers have left
                self.state = "parked"
