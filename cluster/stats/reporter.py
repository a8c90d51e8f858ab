"""The router's line to the stats actor. Only scrapes ever wait on it, and not for long."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

from lockstep.cluster.stats.ledger import Ledger
from lockstep.protos.stats import Gauges, StatsReport

logger = logging.getLogger(__name__)

REPORT_INTERVAL_S = 0.5
# While tokens flow, totals this fresh are served again, so fast scrapers cost few reports.
MAX_AGE_S = 0.2
# A scrape waits this long for the stats actor, and then shows the totals that it last showed.
SCRAPE_WAIT_S = 2.0


class Reporter:
    """Sends every model's ledger, one exchange at a time. Made and used on one running loop."""

    def __init__(self, books: Callable[[], Mapping[str, tuple[Ledger, Gauges]]]) -> None:
        self._books = books
        self._stats: Any = None
        self._exchange: asyncio.Task[None] | None = None
        self._started_at = 0.0
        self._text = b""
        self._shown: dict[str, StatsReport] = {}  # the newest reports that `_text` includes
        self._shown_at = -math.inf
        self._ticker = asyncio.create_task(self._tick())

    def set_stats(self, stats: Any) -> None:
        """Report to this actor from now on."""
        self._stats = stats
        if self._exchange is not None:
            self._exchange.cancel()  # the last actor may never answer
            self._exchange = None
        self._start(render=False)

    async def totals(self) -> bytes:
        """The counters and histograms as text: exact if nothing runs, else `MAX_AGE_S` old."""
        if not self._is_fresh():
            await self._flush()
        return self._text

    async def close(self) -> None:
        """Send what is left, and stop."""
        self._ticker.cancel()
        await self._flush()
        if self._exchange is not None:
            self._exchange.cancel()

    def _is_fresh(self) -> bool:
        now = monotonic()
        return now - self._shown_at < MAX_AGE_S and all(
            model in self._shown
            and (gauges.running or gauges.waiting or self._is_shown(model, ledger, gauges, now))
            for model, (ledger, gauges) in self._books().items()
        )

    def _is_shown(self, model: str, ledger: Ledger, gauges: Gauges, now: float) -> bool:
        report = ledger.report(gauges, now)
        return not (report.events or report.groups) and report.router == self._shown[model].router

    async def _flush(self) -> None:
        """Wait for a rendered report that was made after this call began."""
        asked_at = monotonic()
        for _ in range(3):  # the exchange under way, then ours, and once more if that fails
            if self._stats is None or self._shown_at >= asked_at:
                return
            exchange = self._start(render=True)
            # Once the stats actor is late, scrapes stop waiting for it at all.
            wait_s = min(asked_at, self._started_at) + SCRAPE_WAIT_S - monotonic()
            if wait_s <= 0:
                return
            await asyncio.wait([exchange], timeout=wait_s)

    def _start(self, render: bool) -> asyncio.Task[None]:
        if self._exchange is None or self._exchange.done():
            self._started_at = monotonic()
            self._exchange = asyncio.create_task(self._send(render))
        return self._exchange

    async def _send(self, render: bool) -> None:
        books, now = self._books(), monotonic()
        reports = {model: ledger.report(gauges, now) for model, (ledger, gauges) in books.items()}
        try:
            text = await self._stats.report.remote(reports, render)
        except Exception as error:
            logger.debug("The stats actor did not take a report: %r", error)
            return
        for model, (ledger, _) in books.items():
            ledger.acknowledge(reports[model])
        if text is not None:
            self._text, self._shown, self._shown_at = text, reports, now

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(REPORT_INTERVAL_S - monotonic() % REPORT_INTERVAL_S)
            if self._stats is not None:
                self._start(render=False)
