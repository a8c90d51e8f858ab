"""The stats actor: the aggregator, its checkpoints and the log line, away from the token path."""

import asyncio
import logging
import os
from typing import Any

from lockstep.cluster.stats.aggregator import Aggregator
from lockstep.cluster.stats.exposition import Exposition
from lockstep.cluster.stats.ray_export import RayExport, ray_collects_metrics
from lockstep.cluster.stats.throughput import ThroughputLog
from lockstep.protos.config import StatsConfig
from lockstep.protos.errors import UnavailableError
from lockstep.protos.stats import StatsReport

logger = logging.getLogger(__name__)


class StatsActor:
    """Shows and acknowledges only what the supervisor holds, so a restart takes nothing back."""

    def __init__(
        self,
        config: StatsConfig,
        model_name: str,
        incarnation: int,
        checkpoint: bytes | None,
        supervisor: Any,
    ) -> None:
        self._incarnation = incarnation
        self._supervisor = supervisor
        self._aggregator = Aggregator(checkpoint)
        self._saved = checkpoint
        self._exposition = Exposition(config.metrics_prefix, model_name)
        self._text: bytes | None = None
        self._log = None if config.disable_log_stats else ThroughputLog()
        self._ray = RayExport(self._exposition) if ray_collects_metrics() else None
        self._lock = asyncio.Lock()

    async def start(self) -> int:
        """The process id."""
        logger.debug("Counting from %s", "zero" if self._saved is None else "a checkpoint")
        return os.getpid()

    async def ping(self) -> None:
        """Return, to show that the event loop runs."""

    async def report(self, report: StatsReport, render: bool) -> bytes | None:
        """Count a report; to return is to acknowledge it. `render` asks for the totals' text."""
        async with self._lock:
            self._aggregator.add(report)
            await self._save()
            if self._ray is not None:
                self._ray.publish(self._aggregator.totals, report.gauges)
            if self._log is not None and (line := self._log.add(report)):
                logger.info(line)
            if render and self._text is None:
                self._text = self._exposition.totals(self._aggregator.totals)
            return self._text if render else None

    async def stop(self) -> None:
        """Log the traffic since the last line."""
        logger.debug("Stopping")
        if self._log is not None and (line := self._log.flush()):
            logger.info(line)

    async def _save(self) -> None:
        checkpoint = self._aggregator.checkpoint()
        if checkpoint == self._saved:
            return
        if not await self._supervisor.save_checkpoint.remote(self._incarnation, checkpoint):
            raise UnavailableError("this stats actor has been replaced")
        self._saved, self._text = checkpoint, None
