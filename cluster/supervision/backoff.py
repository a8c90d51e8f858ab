"""When to start something again, and when to stop trying."""

FIRST_DELAY_S = 0.5
MAX_DELAY_S = 10.0
MAX_FAILED_STARTS = 5
HEALTHY_S = 30.0


class Backoff:
    """Delays double while deaths follow each other closely. Only failed starts end the trying."""

    def __init__(self) -> None:
        self._deaths = 0
        self._failed_starts = 0

    def after_death(self, lived_s: float) -> float:
        """The delay before replacing something that had started."""
        self._failed_starts = 0
        if lived_s >= HEALTHY_S:
            self._deaths = 0
        self._deaths += 1
        return _delay_s(self._deaths - 1)

    def after_failed_start(self) -> float | None:
        """The delay before the next try, or None to give up."""
        self._failed_starts += 1
        return _delay_s(self._failed_starts) if self._failed_starts < MAX_FAILED_STARTS else None


def _delay_s(failures: int) -> float:
    return min(FIRST_DELAY_S * 2.0 ** min(failures - 1, 16), MAX_DELAY_S) if failures else 0.0
