"""The stats actor, and the checkpoint that outlives it."""

import contextlib
from typing import Any

from lockstep.cluster.supervision.actors import Actor, answer
from lockstep.cluster.supervision.groups.ranks import STOP_TIMEOUT_S
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.supervision.services.service import Service
from lockstep.cluster.supervision.site import Site
from lockstep.protos.errors import LockstepError


class StatsService(Service):
    """A new stats actor goes on from the last checkpoint, so that no counter falls."""

    role = "stats"
    module = "lockstep.cluster.stats.actor"
    class_name = "StatsActor"

    def __init__(self, site: Site, router: RouterService) -> None:
        super().__init__(site)
        self._router = router
        self._checkpoint: object = None

    def save_checkpoint(self, incarnation: int, checkpoint: object) -> bool:
        if incarnation == self.incarnation:
            self._checkpoint = checkpoint
        return incarnation == self.incarnation

    async def stop(self) -> None:
        if self.actor is not None and self.pid is not None:
            with contextlib.suppress(LockstepError):
                await answer(self.actor.stop.remote(), self._who, STOP_TIMEOUT_S)

    def _arguments(self) -> tuple[Any, ...]:
        return self._site.config.stats, self.incarnation, self._checkpoint, self._site.supervisor

    async def _open(self, actor: Actor) -> int:
        pid: int = await self._answer_at_start(actor.start.remote())
        self._router.set_stats(actor)
        return pid

    async def _ping(self, actor: Actor, timeout_s: float) -> None:
        await answer(actor.ping.remote(), self._who, timeout_s)
