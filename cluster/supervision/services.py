"""The router and the stats actor. Each comes back by itself, on the supervisor's node."""

import abc
import asyncio
import contextlib
import dataclasses
import importlib
import logging
import time
from typing import Any, NoReturn

import psutil
import ray

from lockstep.cluster.supervision import processes
from lockstep.cluster.supervision.actors import Actor, answer, spawn, this_node
from lockstep.cluster.supervision.backoff import Backoff
from lockstep.cluster.supervision.messages import SEE_RAY_LOGS
from lockstep.cluster.supervision.ranks import STARTING_SILENCE_S, STOP_TIMEOUT_S, Deployment
from lockstep.cluster.views import GroupInfo, RouterAddress, RouterView
from lockstep.protos.errors import LockstepError, StartupError
from lockstep.protos.fingerprints import shared_by

logger = logging.getLogger(__name__)

_PING_INTERVAL_S = 1.0
# Killing a router fails its clients' requests, so a busy one gets longer than a rank does.
_SILENT_HEARTBEATS = 3
_NO_START = f": its process did not start, or hung. {SEE_RAY_LOGS}"


class Service(abc.ABC):
    """Keeps one actor running. Each replacement gets a higher incarnation number."""

    role: str  # also the name of its folder
    class_name: str

    def __init__(self, deployment: Deployment) -> None:
        self.incarnation = 0
        self.actor: Actor | None = None
        self.pid: int | None = None
        self._deployment = deployment
        self._process: psutil.Process | None = None
        self._who = f"the {self.role} actor"

    async def start(self) -> None:
        module = f"lockstep.cluster.{self.role}.actor"
        cls = getattr(await asyncio.to_thread(importlib.import_module, module), self.class_name)
        await asyncio.shield(self._deployment.bundle)
        self.incarnation += 1
        self.actor = spawn(
            cls,
            f"{self._deployment.config.deployment.name}/{self.role}#{self.incarnation}",
            self._deployment.supervisor,
            self._arguments(),
            prefix="",
            model=self._deployment.config.model_name,
            hub=self._deployment.hub,
            scheduling_strategy=this_node(),
        )
        self.pid = await self._open(self.actor)
        self._process = processes.find(self.pid)

    async def keep(self) -> NoReturn:
        """Replace the actor whenever it dies or falls silent. Raise if that keeps failing."""
        backoff = Backoff()
        while True:
            started_s = time.monotonic()
            reason = await self._wait_failed()
            logger.warning("Starting a new %s actor: %s", self.role, reason)
            await self._restart(backoff, backoff.after_death(time.monotonic() - started_s))

    def kill(self) -> None:
        processes.kill(self._process)
        if self.actor is not None:
            ray.kill(self.actor)
        self.actor = self.pid = self._process = None

    async def _wait_failed(self) -> LockstepError:
        silence_s = _SILENT_HEARTBEATS * self._deployment.config.router.heartbeat_timeout_s
        try:
            while True:
                await self._ping(self.actor, silence_s)
                await asyncio.sleep(_PING_INTERVAL_S)
        except LockstepError as error:
            return error

    async def _restart(self, backoff: Backoff, delay_s: float | None) -> None:
        while delay_s is not None:
            self.kill()
            await asyncio.sleep(delay_s)
            try:
                return await self.start()
            except LockstepError as error:
                logger.warning("The %s actor did not start: %s", self.role, error)
                reason, delay_s = error, backoff.after_failed_start()
        raise StartupError(f"The {self.role} actor cannot be started again: {reason}")

    @abc.abstractmethod
    def _arguments(self) -> tuple[Any, ...]:
        """For the next actor's constructor."""

    @abc.abstractmethod
    async def _open(self, actor: Actor) -> int:
        """Make a new actor work, and give its pid."""

    @abc.abstractmethod
    async def _ping(self, actor: Actor, timeout_s: float) -> None:
        """Raise unless the actor answers in time."""


class RouterService(Service):
    """A new router takes the ports of the first, and adopts the groups that run."""

    role = "router"
    class_name = "RouterActor"

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self.doors = deployment.config.doors
        self.view: RouterView | None = None
        self._groups: tuple[int, list[GroupInfo]] = (0, [])  # The number rises with each change.
        self._stats: Actor | None = None
        self._fingerprint = ""  # for a router that starts while no group is ready

    def set_groups(self, groups: list[GroupInfo]) -> None:
        if groups:
            self._fingerprint = shared_by(group.fingerprint for group in groups)
        self._groups = (self._groups[0] + 1, groups)
        if self.actor is not None:
            self.actor.set_groups.remote(*self._groups)

    def set_stats(self, stats: Actor) -> None:
        self._stats = stats
        if self.actor is not None:
            self.actor.set_stats.remote(stats)

    async def wait_serving(self) -> None:
        assert self.actor is not None
        await answer(self.actor.set_groups.remote(*self._groups), self._who, STARTING_SILENCE_S)
        serving = self.actor.wait_serving.remote(STARTING_SILENCE_S)
        if not await answer(serving, self._who, 2 * STARTING_SILENCE_S):
            raise StartupError("The router cannot reach the groups. Is a firewall between them?")

    async def refresh(self) -> None:
        """Bring `view` up to date, if the router answers soon."""
        if self.actor is not None and self.pid is not None:
            with contextlib.suppress(LockstepError):
                await self._ping(self.actor, _PING_INTERVAL_S)

    async def drain(self, timeout_s: float) -> None:
        if self.actor is not None and self.pid is not None:
            with contextlib.suppress(LockstepError):
                call = self.actor.drain.remote(timeout_s)
                await answer(call, self._who, timeout_s + 2 * STOP_TIMEOUT_S)

    def kill(self) -> None:
        super().kill()
        self.view = None

    def _arguments(self) -> tuple[Any, ...]:
        deployment = self._deployment
        config = dataclasses.replace(deployment.config, doors=self.doors)
        bundle = deployment.bundle.result()
        secret, supervisor = deployment.secret, deployment.supervisor
        return bundle, config, secret, self.incarnation, supervisor, self._fingerprint

    async def _open(self, actor: Actor) -> int:
        actor.set_groups.remote(*self._groups)
        if self._stats is not None:
            actor.set_stats.remote(self._stats)
        address: RouterAddress = await answer(
            actor.start.remote(), self._who, STARTING_SILENCE_S, _NO_START
        )
        self.doors = dataclasses.replace(
            self.doors, port=address.http_port, grpc_port=address.grpc_port
        )
        return address.pid

    async def _ping(self, actor: Actor, timeout_s: float) -> None:
        self.view = await answer(actor.view.remote(), self._who, timeout_s)


class StatsService(Service):
    """A new stats actor goes on from the last checkpoint, so that no counter falls."""

    role = "stats"
    class_name = "StatsActor"

    def __init__(self, deployment: Deployment, router: RouterService) -> None:
        super().__init__(deployment)
        self._router = router
        self._checkpoint: bytes | None = None

    def save_checkpoint(self, incarnation: int, checkpoint: bytes) -> bool:
        if incarnation == self.incarnation:
            self._checkpoint = checkpoint
        return incarnation == self.incarnation

    async def stop(self) -> None:
        if self.actor is not None and self.pid is not None:
            with contextlib.suppress(LockstepError):
                await answer(self.actor.stop.remote(), self._who, STOP_TIMEOUT_S)

    def _arguments(self) -> tuple[Any, ...]:
        config, supervisor = self._deployment.config, self._deployment.supervisor
        return config.stats, config.model_name, self.incarnation, self._checkpoint, supervisor

    async def _open(self, actor: Actor) -> int:
        pid: int = await answer(actor.start.remote(), self._who, STARTING_SILENCE_S, _NO_START)
        self._router.set_stats(actor)
        return pid

    async def _ping(self, actor: Actor, timeout_s: float) -> None:
        await answer(actor.ping.remote(), self._who, timeout_s)
