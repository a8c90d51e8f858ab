"""The doors that are processes of their own. Each comes back by itself, as the router does."""

import asyncio
import logging
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lockstep.cluster.supervision.actors import Actor, answer
from lockstep.cluster.supervision.backoff import MAX_DELAY_S
from lockstep.cluster.supervision.groups.ranks import STARTING_SILENCE_S
from lockstep.cluster.supervision.launches import launched
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.supervision.services.service import Service
from lockstep.cluster.supervision.site import Site
from lockstep.cluster.views import RouterAddress
from lockstep.protos.errors import StartupError

logger = logging.getLogger(__name__)


class DoorService(Service):
    """A door learns all but its number from the router, and so is replaced when that is."""

    module = "lockstep.cluster.router.relay.actor"
    class_name = "DoorActor"

    def __init__(self, site: Site, router: RouterService, index: int) -> None:
        self.role = f"door{index}"
        super().__init__(site)
        self._router = router
        self._index = index
        self._node_address: str | None = None

    def status(self) -> dict[str, Any]:
        restarts = max(0, self.incarnation - 1)
        return {"id": self.role, "pid": self.pid, "node": self._node_address, "restarts": restarts}

    async def keep(self) -> NoReturn:
        """The other doors serve meanwhile, so one that cannot start does not end the cluster."""
        while True:
            try:
                await super().keep()
            except StartupError as error:
                logger.error("%s. It will be tried again.", str(error).rstrip("."))
                await asyncio.sleep(MAX_DELAY_S)

    async def placement(self) -> NodeAffinitySchedulingStrategy:
        """Spread doors take the living nodes in turn, beginning with the supervisor's."""
        own = ray.get_runtime_context().get_node_id()
        nodes = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
        nodes.sort(key=lambda node: (node["NodeID"] != own, node["NodeManagerAddress"]))
        node = nodes[self._index % len(nodes) if self._router.doors.spread_api_servers else 0]
        self._node_address = node["NodeManagerAddress"]
        return NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)

    def _arguments(self) -> tuple[Any, ...]:
        return self._router.doors, self._site.secret, self._index

    async def _open(self, actor: Actor) -> int:
        await launched(actor.launched.remote(), self._who)
        address: RouterAddress = await self._router.ask("address")
        assert address.relay is not None
        pid: int = await answer(actor.start.remote(*address.relay), self._who, STARTING_SILENCE_S)
        return pid

    async def _ping(self, actor: Actor, timeout_s: float) -> None:
        await answer(actor.ping.remote(), self._who, timeout_s)


def door_services(site: Site, router: RouterService) -> list[DoorService]:
    """One for each door, or none if the one door is in the router's process."""
    count = site.config.doors.api_server_count
    return [DoorService(site, router, index) for index in range(count)] if count > 1 else []
