"""The doors' `Monitor`: health, metrics and status from the router's own view."""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from typing import Any

from lockstep.cluster.requests.layer import RequestLayer
from lockstep.cluster.router.backend import RouterBackend
from lockstep.cluster.router.decisions.register import Register
from lockstep.cluster.router.gate import Gate
from lockstep.cluster.stats.exposition import Exposition
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.stats.reporter import Reporter
from lockstep.cluster.views import RouterView
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import LockstepError, UnavailableError
from lockstep.protos.model import Adapter
from lockstep.protos.stats import Gauges

SUPERVISOR_WAIT_S = 10.0


class RouterMonitor:
    """Gauges are read when asked for. Totals come from the stats actor, through `reporter`."""

    def __init__(
        self,
        config: ClusterConfig,
        adapters: Mapping[str, Adapter],
        layer: RequestLayer,
        backend: RouterBackend,
        gate: Gate,
        ledger: Ledger,
        supervisor: Any,
        register: Register,
    ) -> None:
        self._register = register
        self._group_config = config.group
        self._lora = config.model.lora
        self._adapters = adapters
        self._layer = layer
        self._backend = backend
        self._gate = gate
        self._supervisor = supervisor
        self._exposition = Exposition(config.stats.metrics_prefix, config.model_name)
        self.reporter = Reporter(ledger, self._gauges)

    def serving(self) -> bool:
        return self._backend.serving and not self._gate.shut

    def requests_in_flight(self) -> int:
        return self._layer.num_in_flight

    async def in_flight_by_tenant(self) -> dict[str, int]:
        return self._register.in_flight()

    async def abort_elsewhere(self, key: str) -> bool:
        return False

    async def metrics(self) -> bytes:
        totals = await self.reporter.totals()
        gauges = self._exposition.gauges(self._gauges(), self._group_config.cache)
        return gauges + self._adapter_gauge() + totals

    async def status(self) -> dict[str, Any]:
        status: dict[str, Any] = await _ask(self._supervisor.status.remote())
        return status

    async def scale(self, replicas: int) -> None:
        await _ask(self._supervisor.scale.remote(replicas))

    async def shutdown(self) -> None:
        await _ask(self._supervisor.shutdown.remote())

    def _gauges(self) -> Gauges:
        return gauges_of(self._backend.view(), self._group_config.device.device == "cuda")

    def _adapter_gauge(self) -> bytes:
        if self._lora is None:
            return b""
        running, waiting = (
            [name for name, adapter in self._adapters.items() if adapter in in_use]
            for in_use in self._backend.adapters()
        )
        return self._exposition.adapters(self._lora.max_loras, running, waiting, time.time())


def gauges_of(view: RouterView, on_gpu: bool) -> Gauges:
    """The cluster's gauges. Every unfinished sequence is running, preempted or waiting."""
    groups = [group for group in view.groups if group.serving]
    running = sum(group.running for group in groups)
    preempted = sum(min(group.load.preempted, group.waiting) for group in groups)
    return Gauges(
        running=running,
        waiting=view.sequences - running - preempted,
        preempted=preempted,
        used_pages=sum(group.load.used_pages for group in groups),
        num_pages=sum(group.capacity.num_pages for group in groups),
        on_gpu=on_gpu,
        serving_groups=len(groups),
        queued_requests=view.queued_requests,
        queued_tokens=view.queued_tokens,
    )


async def _ask(call: Awaitable[Any]) -> Any:
    """The supervisor's answer, or an error that a door can show."""
    try:
        return await asyncio.wait_for(call, SUPERVISOR_WAIT_S)
    except Exception as error:
        cause = getattr(error, "cause", error)  # Ray wraps what an actor raises, traceback and all
        if isinstance(cause, LockstepError):
            raise cause from None
        raise UnavailableError("the supervisor does not answer") from error
