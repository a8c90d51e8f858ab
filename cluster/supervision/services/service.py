"""Keeps one actor running, and replaces it when it dies or falls silent."""

import abc
import asyncio
import importlib
import logging
import time
from typing import Any, NoReturn

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lockstep.cluster.supervision import processes
from lockstep.cluster.supervision.actors import Actor, spawn, this_node
from lockstep.cluster.supervision.backoff import Backoff
from lockstep.cluster.supervision.groups.ranks import STARTING_SILENCE_S
from lockstep.cluster.supervision.launches import answer_of_new
from lockstep.cluster.supervision.messages import SEE_RAY_LOGS
from lockstep.cluster.supervision.site import Site
from lockstep.protos.errors import LockstepError, StartupError

logger = logging.getLogger(__name__)

PING_INTERVAL_S = 1.0
_NO_START = f": its process did not start, or hung. {SEE_RAY_LOGS}"


class Service(abc.ABC):
    """Each replacement gets a higher incarnation number."""

    role: str
    module: str
    class_name: str

    def __init__(self, site: Site) -> None:
        self.incarnation = 0
        self.actor: Actor | None = None
        self.pid: int | None = None
        self._site = site
        self._process: psutil.Process | None = None
        self._who = f"the {self.role} actor"
        self._silence_s = site.config.router.service_silence_s

    async def start(self) -> None:
        module = await asyncio.to_thread(importlib.import_module, self.module)
        cls = getattr(module, self.class_name)
        await self._site.resolved.wait()
        placement = await self.placement()
        self.incarnation += 1
        self.actor = spawn(
            cls,
            f"{self._site.config.deployment.name}/{self.role}#{self.incarnation}",
            self._site.supervisor,
            self._arguments(),
            prefix="",
            model=self._site.label,
            hub=self._site.hub,
            scheduling_strategy=placement,
        )
        self.pid = await self._open(self.actor)
        if placement.node_id == this_node().node_id:  # elsewhere, that pid is another process's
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

    async def placement(self) -> NodeAffinitySchedulingStrategy:
        """Where the next actor goes."""
        return this_node()

    async def _answer_at_start(self, call: Any) -> Any:
        return await answer_of_new(call, self._who, STARTING_SILENCE_S, _NO_START)

    async def _wait_failed(self) -> LockstepError:
        try:
            while True:
                await self._ping(self.actor, self._silence_s)
                await asyncio.sleep(PING_INTERVAL_S)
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
