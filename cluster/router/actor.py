"""The router actor: the doors, the request layer and the router, on one event loop."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from time import monotonic
from typing import Any

from lockstep.cluster.directory import Directory
from lockstep.cluster.doors.serve import Doors, open_doors
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.cluster.router.backend import RouterBackend
from lockstep.cluster.router.decisions.register import Register
from lockstep.cluster.router.gate import Gate
from lockstep.cluster.router.monitor import RouterMonitor
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.views import GroupInfo, RouterAddress, RouterView
from lockstep.protos.config import ClusterConfig
from lockstep.protos.fingerprints import shared_by
from lockstep.protos.model import ModelBundle

logger = logging.getLogger(__name__)

_POLL_S = 0.02
_LAST_WRITES_S = 2.0  # the least that the doors get to send the ends of replies
# A step makes a few short-lived objects per stream. At Python's default threshold the collector
# runs in mid-step and promotes them, which takes a tenth of the time at 1,000 streams.
_GC_ALLOCATIONS = 50_000
_FULL_COLLECTION_S = 30


class RouterActor:
    """Holds no state that the supervisor cannot hand to its successor, but for open requests."""

    def __init__(
        self,
        bundle: ModelBundle,
        config: ClusterConfig,
        secret: str,
        incarnation: int,
        supervisor: Any,
        last_fingerprint: str = "",
    ) -> None:
        self._bundle = bundle
        self._config = config
        self._secret = secret
        self._incarnation = incarnation
        self._supervisor = supervisor
        self._ledger = Ledger(incarnation)
        self._register = Register()
        self._doors: Doors | None = None
        self._fingerprints: set[str] = set()  # of every group that this router has known
        self._fingerprint = last_fingerprint  # stands until a group has proved its own

    # These need the event loop, which an actor's constructor does not run on.

    @cached_property
    def _backend(self) -> RouterBackend:
        return RouterBackend(
            self._config.router,
            self._config.group,
            max_model_len=self._bundle.model.max_model_len,
            secret=self._secret,
            incarnation=self._incarnation,
            ledger=self._ledger,
            on_fenced=self._supervisor.report_failed.remote,
        )

    @cached_property
    def _gate(self) -> Gate:
        return Gate(self._backend, self._ledger, self._register)

    @cached_property
    def _layer(self) -> RequestLayer:
        config = self._config.requests
        return RequestLayer(
            self._bundle, config, self._backend, self._ledger, self._gate, lambda: self._fingerprint
        )

    @cached_property
    def _monitor(self) -> RouterMonitor:
        adapters = self._bundle.adapters
        return RouterMonitor(
            self._config,
            adapters,
            self._layer,
            self._backend,
            self._gate,
            self._ledger,
            self._supervisor,
            self._register,
        )

    async def start(self) -> RouterAddress:
        """Open the doors. A port in use raises `StartupError`."""
        directory = await Directory.of(self._layer)
        self._doors = await open_doors(directory, self._config.doors, self._monitor)
        logger.debug("Listening on ports %d and %d", self._doors.http_port, self._doors.grpc_port)
        gc.freeze()
        gc.set_threshold(_GC_ALLOCATIONS)
        _collect_garbage(0)
        return RouterAddress(os.getpid(), self._doors.http_port, self._doors.grpc_port)

    async def set_groups(self, version: int, groups: Sequence[GroupInfo]) -> None:
        """Take the whole list of started groups, unless one with a higher version came first."""
        epochs = {f"g{group.slot}": group.epoch for group in groups}
        logger.debug("Groups and their epochs, in version %d: %s", version, epochs)
        self._note_fingerprints({group.fingerprint for group in groups})
        self._backend.set_groups(version, groups)

    async def set_stats(self, stats: Any) -> None:
        """Report to this stats actor from now on."""
        self._monitor.reporter.set_stats(stats)

    async def view(self) -> RouterView:
        """A snapshot of the gauges."""
        return self._backend.view()

    async def wait_serving(self, timeout_s: float) -> bool:
        """Wait until there are groups, and the stream to each is up."""
        backend = self._backend
        return await _wait_until(
            lambda: backend.serving and all(group.serving for group in backend.view().groups),
            timeout_s,
        )

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, let the others finish within `timeout_s`, and close the doors."""
        logger.debug("Draining %d requests", self._layer.num_in_flight)
        deadline = monotonic() + timeout_s
        self._gate.shut = True
        await _wait_until(lambda: not self._layer.num_in_flight, timeout_s)
        self._layer.close()
        await self._backend.close()
        doors, self._doors = self._doors, None
        if doors is not None:
            await doors.close(max(_LAST_WRITES_S, deadline - monotonic()))
        await self._monitor.reporter.close()

    def _note_fingerprints(self, fingerprints: set[str]) -> None:
        """A group that has left still counts, since a running reply may hold its tokens."""
        if fingerprints <= self._fingerprints:
            return
        self._fingerprints |= fingerprints
        self._fingerprint = shared_by(self._fingerprints)
        if len(self._fingerprints) > 1:
            logger.warning(
                "The groups have different fingerprints (%s), as groups on different cards do, so "
                "a reply's tokens depend on the group that serves it. Replies now carry %s.",
                ", ".join(sorted(self._fingerprints)),
                self._fingerprint,
            )


async def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = monotonic() + timeout_s
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
    return condition()


def _collect_garbage(seconds: int) -> None:
    """The collector counts objects, not bytes, and an error's cycle may hold a huge prompt."""
    gc.collect(1 if seconds % _FULL_COLLECTION_S else 2)
    asyncio.get_running_loop().call_later(1, _collect_garbage, seconds + 1)
