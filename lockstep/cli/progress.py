"""A job's rows, errors and time left: a bar on a terminal, and otherwise a line now and then."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lockstep.cluster.batch.storage.state import Totals

logger = logging.getLogger(__name__)

LINE_INTERVAL_S = 10.0


@contextlib.contextmanager
def progress(before: "Totals", pending: int) -> Iterator[Callable[["Totals"], None]]:
    """Gives the function that is told of the totals so far."""
    if not sys.stderr.isatty():
        # Viewers of logs, Ray's dashboard among them, show only lines that have ended.
        yield _Lines(before.rows, before.rows + pending).show
        return
    from tqdm import tqdm

    with tqdm(total=before.rows + pending, initial=before.rows, unit="row", miniters=1) as bar:

        def show(totals: "Totals") -> None:
            bar.set_postfix_str(f"{totals.errors} errors", refresh=False)
            bar.update(totals.rows - bar.n)

        yield show


class _Lines:
    def __init__(self, first: int, total: int) -> None:
        self._first = first
        self._total = total
        self._started_s = self._shown_s = time.monotonic()

    def show(self, totals: "Totals") -> None:
        now_s, left = time.monotonic(), self._total - totals.rows
        if left and now_s - self._shown_s < LINE_INTERVAL_S:
            return
        self._shown_s = now_s
        rate = (totals.rows - self._first) / max(now_s - self._started_s, 1e-9)
        logger.info(
            "%d of %d rows, %d errors, %.1f rows/s, %s left",
            totals.rows,
            self._total,
            totals.errors,
            rate,
            timedelta(seconds=round(left / rate)) if rate else "an unknown time",
        )
