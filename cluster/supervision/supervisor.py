"""The supervisor actor. It owns every other actor and placement group, and carries no token."""

import asyncio
import dataclasses
import logging
import os
import secrets
import time
from typing import Any, NoReturn

import ray

from lockstep.cluster.supervision.actors import (
    all_of,
    cause_of,
    first_of,
    relay_logs,
    supervisor_name,
)
from lockstep.cluster.supervision.events import EventLog
from lockstep.cluster.supervision.fleet import Fleet
from lockstep.cluster.supervision.hub import HubSettings
from lockstep.cluster.supervision.messages import Ended, Event, LogLine, Ready
from lockstep.cluster.supervision.placement.placer import Placer
from lockstep.cluster.supervision.placement.resources import RankDemand
from lockstep.cluster.supervision.processes import raise_file_limit
from lockstep.cluster.supervision.ranks import Deployment
from lockstep.cluster.supervision.scaling import Autoscaler, ReplicaRange
from lockstep.cluster.supervision.services import RouterService, StatsService
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import InvalidRequestError, StartupError, UnavailableError
from lockstep.protos.model import ModelBundle

logger = logging.getLogger(__name__)

_SCALING_INTERVAL_S = 1.0
_LAST_WORD_S = 1.0  # for whoever follows a detached cluster to hear that it has ended


class Supervisor:
    """Starts as soon as it is made. Ranks import torch while the launcher resolves the model."""

    def __init__(self, config: ClusterConfig, shared_ray: bool, hub: HubSettings) -> None:
        raise_file_limit()
        # Ray runs an async actor's constructor on its event loop.
        loop = asyncio.get_running_loop()
        self._config = config
        self._events = EventLog()
        relay_logs(lambda line: loop.call_soon_threadsafe(self._events.add, line))
        myself = ray.get_runtime_context().current_actor
        self._deployment = Deployment(
            config, loop.create_future(), myself, secrets.token_hex(32), hub
        )
        self._limits = ReplicaRange.of(config.deployment)
        self._router = RouterService(self._deployment)
        self._stats = StatsService(self._deployment, self._router)
        demand = RankDemand.of(config.group, shared_ray)
        placer = Placer(
            config.deployment.name,
            demand,
            config.group.ranks,
            model=config.model_name,
            stages=config.group.pipeline_parallel_size,
            timeout_s=config.deployment.placement_timeout_s,
        )
        self._fleet = Fleet(
            self._deployment, placer, self._router.set_groups, lambda: self._router.view
        )
        self._ready: Ready | None = None
        self._stopping = asyncio.Event()
        self._drain_s = config.deployment.shutdown_timeout_s
        self._task = loop.create_task(self._run())

    def __repr__(self) -> str:
        return f"{supervisor_name(self._config.deployment.name)} ({self._config.model_name})"

    # For the launcher, and for the router's doors.

    async def set_bundle(self, bundle: ModelBundle) -> None:
        self._deployment.bundle.set_result(ray.put(bundle))

    async def events(self, seen: int) -> tuple[int, list[Event]]:
        return await self._events.after(seen)

    async def greet(self) -> tuple[int, Ready | None]:
        """For a driver that attaches: how many events to skip, and the addresses if it serves."""
        return self._events.count - self._task.done(), self._ready

    async def status(self) -> dict[str, Any]:
        await self._router.refresh()
        ready, view = self._ready, self._router.view
        audits = {"audits": dataclasses.asdict(view.audits)} if view and view.audits else {}
        return {
            "name": self._config.deployment.name,
            "http_url": ready.http_url if ready else None,
            "grpc_address": ready.grpc_address if ready else None,
            "replicas": self._fleet.replicas,
            "shutdown_timeout_s": self._config.deployment.shutdown_timeout_s,
            "supervisor": {"pid": os.getpid()},
            "router": {"pid": self._router.pid, "queued": view.queued_requests if view else 0},
            "stats": {"pid": self._stats.pid},
            "groups": self._fleet.status(),
            **audits,
        }

    async def scale(self, replicas: int) -> None:
        least, most = self._limits.least, self._limits.most
        if type(replicas) is not int or not least <= replicas <= most:
            message = f"replicas must be a whole number from {least} to {most}, not {replicas!r}"
            raise InvalidRequestError(message, "replicas")
        if self._ready is None or self._stopping.is_set():
            raise UnavailableError("The cluster cannot be scaled while it starts or stops")
        try:
            self._resize(replicas)
        except StartupError as error:
            raise InvalidRequestError(str(error), "replicas") from None

    async def shutdown(self, drain_s: float | None = None) -> None:
        """Begin to stop, and return at once."""
        if not self._stopping.is_set():
            if drain_s is not None:
                self._drain_s = drain_s
            self._stopping.set()

    # For the other actors.

    async def relay(self, line: LogLine) -> None:
        self._events.add(line)

    async def report_failed(self, slot: int, epoch: int, reason: str) -> None:
        self._fleet.report_failed(slot, epoch, reason)

    async def save_checkpoint(self, incarnation: int, checkpoint: bytes) -> bool:
        return self._stats.save_checkpoint(incarnation, checkpoint)

    async def _run(self) -> None:
        ended = Ended()
        try:
            await first_of(self._serve(), self._stopping.wait())
        except Exception as error:
            ended, self._drain_s = Ended(cause_of(error, "The supervisor")), 0.0
        self._stopping.set()
        try:
            await self._stop()
        finally:
            await asyncio.sleep(0)  # the last log lines come first
            self._events.add(ended)
            if self._config.deployment.detach:
                loop = asyncio.get_running_loop()
                loop.call_later(_LAST_WORD_S, ray.kill, self._deployment.supervisor)

    async def _serve(self) -> None:
        await all_of(
            self._fleet.start(self._limits.start), self._router.start(), self._stats.start()
        )
        await self._router.wait_serving()
        self._ready = self._addresses()
        self._events.add(self._ready)
        logger.debug("Serving at %s and %s", self._ready.http_url, self._ready.grpc_address)
        await first_of(self._router.keep(), self._stats.keep(), self._watch_groups())

    async def _watch_groups(self) -> NoReturn:
        """Follow the load, and end the cluster once no group will ever serve again."""
        autoscaler, refusal = Autoscaler(self._limits), ""
        while True:
            await asyncio.sleep(_SCALING_INTERVAL_S)
            # Nothing would start a detached cluster afresh. It stays, to be asked why and scaled.
            if not self._config.deployment.detach:
                self._fleet.check_alive()
            view, replicas = self._router.view, self._fleet.replicas
            if view and (wanted := autoscaler.decide(time.monotonic(), view, replicas)) != replicas:
                try:
                    self._resize(wanted)
                except StartupError as error:
                    if str(error) != refusal:
                        logger.warning("Cannot add a group: %s", refusal := str(error))

    def _resize(self, replicas: int) -> None:
        before = self._fleet.replicas
        self._fleet.resize(replicas)
        if replicas != before:
            logger.info("Scaling from %d to %d groups", before, replicas)

    async def _stop(self) -> None:
        """Groups are still watched and rebuilt while the router drains."""
        logger.debug("Stopping")
        if self._ready is not None:
            await self._router.drain(self._drain_s)
            await self._stats.stop()
        self._router.kill()
        self._stats.kill()
        await self._fleet.stop()

    def _addresses(self) -> Ready:
        doors = self._router.doors
        host = doors.host
        if host in ("", "0.0.0.0", "::"):
            host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        host = f"[{host}]" if ":" in host else host
        scheme = "https" if doors.ssl_certfile else "http"
        return Ready(f"{scheme}://{host}:{doors.port}", f"{host}:{doors.grpc_port}")
