"""The stats actor: the aggregators, their checkpoints and the log line, off the token path."""

import asyncio
import logging
import os
from collections.abc import Mapping
from typing import Any

from lockstep.cluster.stats.aggregator import Aggregator
from lockstep.cluster.stats.exposition import Exposition, joined
from lockstep.cluster.stats.ray_export import RayExport, ray_collects_metrics
from lockstep.cluster.stats.throughput import ThroughputLog
from lockstep.protos.config import StatsConfig
from lockstep.protos.errors import UnavailableError
from lockstep.protos.stats import StatsReport

logger = logging.getLogger(__name__)

# The counters of a model that is no longer reported stay, until this many later ones have gone too.
MAX_FORMER_MODELS = 16

Checkpoint = dict[str, bytes]  # each model's aggregator, by its name


class _Figures:
    """One model's."""

    def __init__(self, prefix: str, model: str, saved: bytes | None) -> None:
        self.aggregator = Aggregator(saved)
        self.exposition = Exposition(prefix, model)
        self.log = ThroughputLog()
        self._text: tuple[bytes | None, bytes] = None, b""

    def text(self, saved: bytes) -> bytes:
        """The totals, which are rendered again only if their checkpoint has changed."""
        if self._text[0] != saved:
            self._text = saved, self.exposition.totals(self.aggregator.totals)
        return self._text[1]


class StatsActor:
    """Shows and acknowledges only what the supervisor holds, so a restart takes nothing back."""

    def __init__(
        self, config: StatsConfig, incarnation: int, checkpoint: Checkpoint | None, supervisor: Any
    ) -> None:
        self._config = config
        self._incarnation = incarnation
        self._supervisor = supervisor
        self._saved = checkpoint or {}
        self._models = {  # the one that was last reported comes last
            model: _Figures(config.metrics_prefix, model, saved)
            for model, saved in self._saved.items()
        }
        self._ray = RayExport() if ray_collects_metrics() else None
        self._lock = asyncio.Lock()

    async def start(self) -> int:
        """The process id."""
        logger.debug("Counting from %s", "a checkpoint" if self._saved else "zero")
        return os.getpid()

    async def ping(self) -> None:
        """Return, to show that the event loop runs."""

    async def report(self, reports: Mapping[str, StatsReport], render: bool) -> bytes | None:
        """Count each model's report; to return is to acknowledge them. `render` asks for text."""
        async with self._lock:
            models = self._models
            for model, report in reports.items():
                figures = models.pop(model, None)
                models[model] = figures or _Figures(self._config.metrics_prefix, model, None)
                models[model].aggregator.add(report)
            for model in list(models)[: -len(reports) - MAX_FORMER_MODELS]:
                del models[model]
            await self._save()
            if self._ray is not None:
                self._ray.publish(
                    family
                    for model, report in reports.items()
                    for family in models[model].exposition.families(
                        models[model].aggregator.totals, report.gauges
                    )
                )
            for model, report in reports.items():
                self._log(model, models[model].log.add(report))
            return joined(f.text(self._saved[m]) for m, f in models.items()) if render else None

    async def stop(self) -> None:
        """Log the traffic since the last line."""
        logger.debug("Stopping")
        for model, figures in self._models.items():
            self._log(model, figures.log.flush())

    def _log(self, model: str, line: str | None) -> None:
        if line and not self._config.disable_log_stats:
            logger.info("%s", f"{model}: {line}" if len(self._models) > 1 else line)

    async def _save(self) -> None:
        checkpoint = {model: f.aggregator.checkpoint() for model, f in self._models.items()}
        if checkpoint == self._saved:
            return
        if not await self._supervisor.save_checkpoint.remote(self._incarnation, checkpoint):
            raise UnavailableError("this stats actor has been replaced")
        self._saved = checkpoint
