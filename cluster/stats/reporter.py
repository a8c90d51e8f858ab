"""The router's line to the stats actor. Only scrapes ever wait on it, and not for long."""

import asyncio
import logging
from collections.abc import Callable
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
    """Sends the ledger, one report at a time. Made and used on one running event loop."""

    def __init__(self, ledger: Ledger, gauges: Callable[[], Gauges]) -> None:
        self._ledger = ledger
        self._gauges = gauges
        self._stats: Any = None
        self._exchange: asyncio.Task[None] | None = None
        self._started_at = 0.0
        self._text = b""
        self._shown: StatsReport | None = None  # the newest report that `_text` includes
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
        if (shown := self._shown) is None:
            return False
        gauges, now = self._gauges(), monotonic()
        if gauges.running or gauges.waiting:
            return now - shown.at_s < MAX_AGE_S
        report = self._ledger.report(gauges, now)
        sent_before = not (report.events or report.groups)
        return sent_before and report.router == shown.router and now - shown.at_s < MAX_AGE_S

    async def _flush(self) -> None:
        """Wait for a rendered report that was made after this call began."""
        asked_at = monotonic()
        for _ in range(3):  # the exchange under way, then ours, and once more if that fails
            if self._stats is None or (self._shown is not None and self._shown.at_s >= asked_at):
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
        report = self._ledger.report(self._gauges(), monotonic())
        try:
            text = await self._stats.report.remote(report, render)
        except Exception as error:
            logger.debug("The stats actor did not take a report: %r", error)
            return
        self._ledger.acknowledge(report)
        if text is not None:
            self._text, self._shown = text, report

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(REPORT_INTERVAL_S - monotonic() % REPORT_INTERVAL_S)
            if self._stats is not None:
                self._start(render=False)
