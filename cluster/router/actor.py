"""The router actor: the doors, the request layer and the router, on one event loop."""

import asyncio
import os
from collections.abc import Callable, Sequence
from functools import cache
from time import monotonic
from typing import Any

from lockstep.cluster.doors.serve import Doors, open_doors
from lockstep.cluster.router.backend import RouterBackend
from lockstep.cluster.router.gate import GatedLayer
from lockstep.cluster.router.monitor import RouterMonitor
from lockstep.cluster.router.views import GroupInfo, RouterAddress, RouterView
from lockstep.cluster.stats.ledger import Ledger
from lockstep.protos.config import ClusterConfig
from lockstep.protos.model import ModelBundle

_POLL_S = 0.02
_LAST_WRITES_S = 2.0  # for the doors to send the ends of replies


class _Parts:
    """All that must be made on the event loop, which an actor's constructor is not on."""

    def __init__(
        self,
        bundle: ModelBundle,
        config: ClusterConfig,
        secret: str,
        incarnation: int,
        supervisor: Any,
    ) -> None:
        ledger = Ledger(incarnation)
        self.backend = RouterBackend(
            config.router,
            config.group,
            max_model_len=bundle.model.max_model_len,
            secret=secret,
            incarnation=incarnation,
            ledger=ledger,
            on_fenced=supervisor.report_failed.remote,
        )
        self.layer = GatedLayer(bundle, config.requests, self.backend, ledger)
        name = (config.requests.served_model_names or (bundle.model.name,))[0]
        self.monitor = RouterMonitor(config, name, self.backend, self.layer, ledger, supervisor)


class RouterActor:
    """Holds no state that the supervisor cannot hand to its successor, but for open requests."""

    def __init__(
        self,
        bundle: ModelBundle,
        config: ClusterConfig,
        secret: str,
        incarnation: int,
        supervisor: Any,
    ) -> None:
        self._parts = cache(lambda: _Parts(bundle, config, secret, incarnation, supervisor))
        self._door_config = config.doors
        self._doors: Doors | None = None

    def __repr__(self) -> str:
        return "router"

    async def start(self) -> RouterAddress:
        """Open the doors. A port in use raises `StartupError`."""
        parts = self._parts()
        self._doors = await open_doors(parts.layer, self._door_config, parts.monitor)
        return RouterAddress(os.getpid(), self._doors.http_port, self._doors.grpc_port)

    async def set_groups(self, version: int, groups: Sequence[GroupInfo]) -> None:
        """Take the whole list of started groups, unless one with a higher version came first."""
        self._parts().backend.set_groups(version, groups)

    async def set_stats(self, stats: Any) -> None:
        """Report to this stats actor from now on."""
        self._parts().monitor.reporter.set_stats(stats)

    async def view(self) -> RouterView:
        """A snapshot of the gauges."""
        return self._parts().backend.view()

    async def wait_serving(self, timeout_s: float) -> bool:
        """Wait until there are groups, and the stream to each is up."""
        backend = self._parts().backend
        return await _wait_until(
            lambda: backend.serving and all(group.serving for group in backend.view().groups),
            timeout_s,
        )

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, let the others finish within `timeout_s`, and close the doors."""
        parts = self._parts()
        parts.layer.shut = True
        await _wait_until(lambda: not parts.layer.num_in_flight, timeout_s)
        parts.layer.close()
        await parts.backend.close()
        doors, self._doors = self._doors, None
        if doors is not None:
            await doors.close(_LAST_WRITES_S)
        await parts.monitor.reporter.close()


async def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = monotonic() + timeout_s
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
    return condition()
