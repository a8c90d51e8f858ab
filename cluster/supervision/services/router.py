"""The router actor, and all that its successor must be told."""

import asyncio
import contextlib
import dataclasses
from typing import Any

import ray

from lockstep.cluster.supervision.actors import Actor, all_of, answer
from lockstep.cluster.supervision.groups.ranks import STARTING_SILENCE_S, STOP_TIMEOUT_S
from lockstep.cluster.supervision.services.service import PING_INTERVAL_S, Service
from lockstep.cluster.supervision.site import Site
from lockstep.cluster.views import ClusterView, Roster, RouterAddress
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import LockstepError, StartupError, UnavailableError
from lockstep.protos.tenants import TenantTable

_ROUTERS_TO_ASK = 3  # a call that outlives this many routers may be what kills them
_POLL_S = 0.1


class RouterService(Service):
    """A new router takes the ports of the first, and adopts the groups that run."""

    role = "router"
    module = "lockstep.cluster.router.actor"
    class_name = "RouterActor"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.doors = site.config.doors
        self.view: ClusterView | None = None
        self.editions: dict[int, tuple[ClusterConfig, Any]] = {}  # each with its stored bundle
        self._roster = Roster()
        self._stats: Actor | None = None
        self._has_editions = False  # until then a roster would name some that it lacks

    def set_roster(self, roster: Roster) -> None:
        self._roster = roster
        if self.actor is not None and self._has_editions:
            self.actor.set_roster.remote(roster)

    async def deliver_roster(self) -> None:
        """Wait until the router has the latest. Ray keeps no order among calls."""
        await self.ask("set_roster", self._roster)

    async def add_edition(self, number: int, config: ClusterConfig, stored_bundle: Any) -> None:
        """Ready this router and its successors for an edition, or for its new bundle."""
        await self.ask("add_edition", number, config, stored_bundle)
        self.editions[number] = config, stored_bundle

    async def remove_edition(self, number: int) -> None:
        """Call this once the roster sends no call to that edition."""
        self.editions.pop(number, None)
        await self.deliver_roster()
        await self.ask("remove_edition", number)

    async def ask(self, method: str, *arguments: Any, timeout_s: float = STARTING_SILENCE_S) -> Any:
        """The router's answer. If it is lost meanwhile, its successor is asked."""
        for _ in range(_ROUTERS_TO_ASK):
            while self.pid is None:  # `keep` ends the cluster if no router will start
                await asyncio.sleep(_POLL_S)
            actor: Actor = self.actor
            try:
                result = await answer(
                    getattr(actor, method).remote(*arguments), self._who, timeout_s
                )
            except StartupError:
                if await self._is_alive(actor):
                    raise
                while self.actor is actor:
                    await asyncio.sleep(_POLL_S)
            else:
                if self.actor is actor:
                    return result
        raise UnavailableError(f"the router was lost {_ROUTERS_TO_ASK} times in a row")

    async def set_tenants(self, table: TenantTable) -> None:
        """Put these in force, for this router and its successors."""
        self.doors = dataclasses.replace(self.doors, tenants=table)
        await self.ask("set_tenants", table)

    def set_stats(self, stats: Actor) -> None:
        self._stats = stats
        if self.actor is not None:
            self.actor.set_stats.remote(stats)

    async def wait_serving(self) -> None:
        assert self.actor is not None
        await answer(self.actor.set_roster.remote(self._roster), self._who, STARTING_SILENCE_S)
        serving = self.actor.wait_serving.remote(STARTING_SILENCE_S)
        if not await answer(serving, self._who, 2 * STARTING_SILENCE_S):
            raise StartupError("The router cannot reach the groups. Is a firewall between them?")
        await self.refresh()

    async def refresh(self) -> None:
        """Bring `view` up to date, if the router answers soon."""
        if self.actor is not None and self.pid is not None:
            with contextlib.suppress(LockstepError):
                await self._ping(self.actor, PING_INTERVAL_S)

    async def drain(self, timeout_s: float) -> None:
        if self.actor is not None and self.pid is not None:
            with contextlib.suppress(LockstepError):
                call = self.actor.drain.remote(timeout_s)
                await answer(call, self._who, timeout_s + 2 * STOP_TIMEOUT_S)

    def kill(self) -> None:
        super().kill()
        self.view, self._has_editions = None, False

    async def _is_alive(self, actor: Actor) -> bool:
        """A router that is silent for this long is about to be replaced."""
        try:
            await self._ping(actor, 2 * self._silence_s)
        except LockstepError:
            return False
        return True

    def _arguments(self) -> tuple[Any, ...]:
        config = dataclasses.replace(self._site.config, doors=self.doors)
        host = "127.0.0.1"
        if self.doors.spread_api_servers:
            host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        return config, self._site.secret, self.incarnation, self._site.supervisor, host

    async def _open(self, actor: Actor) -> int:
        calls = [actor.add_edition.remote(number, *told) for number, told in self.editions.items()]
        await all_of(*(self._answer_at_start(call) for call in calls))
        self._has_editions = True
        await self._answer_at_start(actor.set_roster.remote(self._roster))
        if self._stats is not None:
            actor.set_stats.remote(self._stats)
        address: RouterAddress = await self._answer_at_start(actor.start.remote())
        self.doors = dataclasses.replace(
            self.doors, port=address.http_port, grpc_port=address.grpc_port
        )
        return address.pid

    async def _ping(self, actor: Actor, timeout_s: float) -> None:
        view = await answer(actor.view.remote(), self._who, timeout_s)
        if actor is self.actor:
            self.view = view
