"""The doors' `Monitor`: health, metrics and status from the router's own view."""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from typing import Any

from lockstep.cluster.router.editions import RoutedEdition, TokenSide
from lockstep.cluster.router.text import Front
from lockstep.cluster.stats.exposition import Exposition, joined
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.stats.reporter import Reporter
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import LockstepError, UnavailableError
from lockstep.protos.stats import Gauges
from lockstep.protos.training import Command, TrainingState

SUPERVISOR_WAIT_S = 10.0


class RouterMonitor:
    """Gauges are read when asked for. Totals come from the stats actor, through `reporter`."""

    def __init__(
        self, config: ClusterConfig, front: Front, tokens: TokenSide, supervisor: Any
    ) -> None:
        self.stopping = False
        self._prefix = config.stats.metrics_prefix
        self._front = front
        self._tokens = tokens
        self._supervisor = supervisor
        self.reporter = Reporter(self._books)

    def serving(self) -> bool:
        """A model whose calls wait for its groups to come back is healthy."""
        return not self.stopping and any(
            listing.held or self._tokens.editions[listing.edition].backend.serving
            for listing in self._front.listings()
        )

    def requests_in_flight(self) -> int:
        return self._front.num_in_flight

    async def abort_elsewhere(self, key: str) -> bool:
        return await self._front.abort_elsewhere(key)

    async def metrics(self) -> bytes:
        totals = await self.reporter.totals()
        books, texts = self._books(), []
        for listing in self._front.listings():
            edition = self._tokens.editions[listing.edition]
            exposition = Exposition(self._prefix, listing.name)
            texts.append(exposition.gauges(books[listing.name][1], edition.config.group.cache))
            texts.append(_adapter_gauge(exposition, edition))
        return joined(texts) + totals

    async def status(self) -> dict[str, Any]:
        status: dict[str, Any] = await _ask(self._supervisor.status.remote())
        return status

    async def scale(self, replicas: int, model: str | None = None) -> None:
        await _ask(self._supervisor.scale.remote(replicas, model))

    async def deploy(self, options: Mapping[str, Any], reset: bool) -> dict[str, Any]:
        call = self._supervisor.deploy.remote(options, reset, True)
        status: dict[str, Any] = await _ask(call, timeout_s=None)  # each of its steps has a limit
        return status

    async def undeploy(self, model: str) -> None:
        await _ask(self._supervisor.undeploy.remote(model), timeout_s=None)

    async def train(self, command: Command, model: str | None = None) -> TrainingState:
        call = self._supervisor.train.remote(command, model)
        state: TrainingState = await _ask(call, timeout_s=None)  # each of its steps has a limit
        return state

    async def shutdown(self) -> None:
        await _ask(self._supervisor.shutdown.remote())

    def _books(self) -> dict[str, tuple[Ledger, Gauges]]:
        """Calls that wait at the doors for a held model count as queued."""
        waiting, books = self._front.view().waiting, {}
        held = {listing.name for listing in self._front.listings() if listing.held}
        for model, gauges in self._tokens.gauges().items():
            calls = waiting.get(model, 0)
            at_doors = Gauges(waiting=calls, queued_requests=calls, held=int(model in held))
            books[model] = self._tokens.ledger_of(model), gauges + at_doors
        return books


def _adapter_gauge(exposition: Exposition, edition: RoutedEdition) -> bytes:
    if (lora := edition.config.model.lora) is None:
        return b""
    running, waiting = (
        [name for name, adapter in edition.bundle.adapters.items() if adapter in in_use]
        for in_use in edition.backend.adapters()
    )
    return exposition.adapters(lora.max_loras, running, waiting, time.time())


async def _ask(call: Awaitable[Any], timeout_s: float | None = SUPERVISOR_WAIT_S) -> Any:
    """The supervisor's answer, or an error that a door can show."""
    try:
        return await asyncio.wait_for(call, timeout_s)
    except Exception as error:
        cause = getattr(error, "cause", error)  # Ray wraps what an actor raises, traceback and all
        if isinstance(cause, LockstepError):
            raise cause from None
        raise UnavailableError("the supervisor does not answer") from error
