"""Decides when a group's start has hung. A start that gets anywhere may take any time."""

from collections.abc import Sequence

from lockstep.protos.errors import StartupError
from lockstep.workers.group.activity import Activity

STALL_S = 600.0
# A rank that only answers heartbeats stays well below both of these in `STALL_S`.
_WORKING_CPU_S = 60.0
_WORKING_BYTES = 32 * 2**20


class StallWatch:
    """Ranks wait for each other, so one rank at work keeps the whole group's start alive."""

    def __init__(self) -> None:
        self._marks: Sequence[Activity] = ()  # from when the group last made progress
        self._stalled_s = 0.0

    def note(self, ranks: Sequence[Activity], elapsed_s: float) -> None:
        """Take each rank's activity, `elapsed_s` after the last. Raise if the start has hung."""
        self._stalled_s += elapsed_s
        if not self._marks or any(map(_has_worked, self._marks, ranks)):
            self._marks, self._stalled_s = ranks, 0.0
        elif self._stalled_s >= STALL_S:
            places = "; ".join(f"rank {n} is in {rank.where}" for n, rank in enumerate(ranks))
            raise StartupError(
                f"no rank has computed, read or downloaded anything for {STALL_S:g} s: {places}"
            )


def _has_worked(before: Activity, now: Activity) -> bool:
    return (
        now.downloading
        or now.cpu_s - before.cpu_s >= _WORKING_CPU_S
        or now.moved_bytes - before.moved_bytes >= _WORKING_BYTES
    )
