"""The router's end of its links to the doors."""

import asyncio
import contextlib
import logging
import socket
from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from itertools import count
from time import monotonic
from typing import Any

from lockstep.cluster.apis.responses.store import ResponseStore
from lockstep.cluster.monitor import Monitor
from lockstep.cluster.router.collector import thaw_soon
from lockstep.cluster.router.decisions.doors import DoorAccount
from lockstep.cluster.router.editions import RoutedEdition, TokenSide
from lockstep.cluster.router.relay.news import TICK_S, RouterNews
from lockstep.cluster.router.relay.wire import Wire, row_of
from lockstep.cluster.stats.ledger import Entries
from lockstep.cluster.views import DirectoryView, Lineup, Listing, RouterAddress
from lockstep.protos.config import ClusterConfig, DoorConfig
from lockstep.protos.errors import UnavailableError
from lockstep.protos.model import ModelBundle
from lockstep.protos.tenants import Sender, Tenant, TenantTable
from lockstep.protos.tokens.sequences import Submission

logger = logging.getLogger(__name__)


class Hub:
    """The `Front` of a router whose doors are processes. It passes each order to every door.

    It keeps what it has ordered, for a door that joins later, and all that the doors share.
    """

    def __init__(self, config: ClusterConfig, tokens: TokenSide, secret: str, host: str) -> None:
        self.tokens = tokens
        self.store = ResponseStore.of(config.doors)
        self.monitor: Monitor | None = None  # `open` sets it, before any door can join
        self._config = config.doors
        self._silence_s = config.router.service_silence_s  # a lost host's socket never closes
        self._secret = secret
        self._host = host
        self._editions: dict[int, tuple[ClusterConfig, ModelBundle]] = {}
        self._lineup = Lineup()
        self._links: dict[int, _Link] = {}  # by the index of their door
        self._numbers = count(1)
        # The highest sequence id of the doors that have gone, and the calls that they had counted.
        self._highest_id = 0
        self._arrivals: Counter[str] = Counter()
        self._news: RouterNews | None = None
        self._closers = contextlib.ExitStack()
        self._is_stopping = False

    @property
    def num_in_flight(self) -> int:
        return len(self.tokens.register) + sum(self.view().waiting.values())

    def listings(self) -> Sequence[Listing]:
        return self._lineup.listings

    def view(self) -> DirectoryView:
        views = [link.view for link in self._links.values()]
        return DirectoryView(
            min((view.serial for view in views), default=self._lineup.serial),
            dict(sum((Counter(view.calls) for view in views), Counter[int]())),
            dict(sum((Counter(view.waiting) for view in views), Counter[str]())),
            dict(sum((Counter(view.arrivals) for view in views), self._arrivals)),
        )

    async def open(self, monitor: Monitor) -> RouterAddress:
        """Choose the ports that the doors will share, and wait for doors."""
        self.monitor = monitor
        self._config = _with_ports(self._config)
        loop = asyncio.get_running_loop()
        server = await loop.create_server(self._new_wire, self._host, 0)
        self._closers.callback(server.close)
        self._closers.callback(loop.create_task(self._tick()).cancel)
        relay = self._host, server.sockets[0].getsockname()[1]
        return RouterAddress.here(self._config.port, self._config.grpc_port, relay)

    async def add(self, number: int, config: ClusterConfig, bundle: ModelBundle) -> None:
        self._editions[number] = config, bundle
        await self._order("add", number, config, bundle)

    async def abort_all(self, number: int) -> None:
        await self._order("abort_all", number)

    async def remove(self, number: int) -> None:
        self._editions.pop(number, None)
        await self._order("remove", number, is_last=True)
        thaw_soon()

    async def set_lineup(self, lineup: Lineup) -> None:
        if lineup.serial > self._lineup.serial:
            # Calls for a held model wait at the doors, so each door gets its part of their limit.
            doors = self._config.api_server_count
            listings = (replace(x, max_waiting=x.max_waiting // doors) for x in lineup.listings)
            self._lineup = replace(lineup, listings=tuple(listings))
        await self._order("set_lineup", self._lineup)

    async def set_tenants(self, table: TenantTable) -> None:
        self._config = replace(self._config, tenants=table)
        await self._order("set_tenants", table)

    async def abort_elsewhere(self, key: str) -> bool:
        door = self.tokens.register.door_of(key)
        # The register hears of a held request only once it is let in, so any door may have it.
        may_be_held = door is None and any(listing.held for listing in self._lineup.listings)
        for link in list(self._links.values()):
            may_have_it = may_be_held or link.account.number == door
            if may_have_it and await link.unless_lost(link.wire.ask("abort", key)):
                return True
        return False

    async def finish(self, timeout_s: float) -> None:
        self._is_stopping = True
        await self._order("finish", timeout_s)

    async def close(self, grace_s: float) -> None:
        await self._order("close", grace_s)
        self._closers.close()
        for link in list(self._links.values()):
            link.wire.close()

    # Only the links call the next two methods.

    async def join(self, link: "_Link", index: int) -> None:
        """Bring a new door up to date, and have it listen."""
        if self._is_stopping or link.wire.is_lost:
            raise UnavailableError("the server is shutting down")
        if (earlier := self._links.get(index)) is not None:
            earlier.wire.close()
        self._spread_news()
        self._links[index] = link
        # Each door takes every so many ids, and begins above all that its forerunners took.
        doors = self._config.api_server_count
        link.wire.tell("begin", (self._highest_id // doors + 1) * doors + index, doors)
        link.wire.tell("news", self._news)
        orders = [("add", number, *edition) for number, edition in self._editions.items()]
        calls = [link.wire.ask("order", *order) for order in orders]
        calls.append(link.wire.ask("order", "set_lineup", self._lineup))
        calls.append(link.wire.ask("order", "open", self._config))
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        link.has_joined = True

    def forget(self, link: "_Link") -> None:
        self._links = {index: each for index, each in self._links.items() if each is not link}
        self._highest_id = max(self._highest_id, link.account.highest_id)
        self._arrivals.update(link.view.arrivals)

    def _new_wire(self) -> Wire:
        return _Link(self, next(self._numbers), self._secret).wire

    async def _order(self, method: str, *arguments: Any, is_last: bool = False) -> None:
        """Return once each door has obeyed or is lost."""
        self._spread_news()
        calls = []
        for link in self._links.values():
            link.send_updates(is_last)
            calls.append(link.unless_lost(link.wire.ask("order", method, *arguments)))
        await asyncio.gather(*calls)

    def _spread_news(self) -> None:
        if self.monitor is None:
            return
        editions = {
            number: (edition.fingerprint, edition.backend.max_sequence_tokens)
            for number, edition in self.tokens.editions.items()
        }
        news = RouterNews(self.monitor.serving(), self.num_in_flight, editions)
        if news != self._news:
            self._news = news
            for link in self._links.values():
                link.wire.tell("news", news)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for index, link in list(self._links.items()):
                # Silence is counted in ticks, so that the router's own pauses are not held against
                # a door. Until a door has joined, it is the supervisor that times it.
                link.silent_s += TICK_S * link.has_joined
                if link.silent_s > self._silence_s:
                    logger.warning("Door %d has been silent for %g s", index, self._silence_s)
                    link.wire.close()
            self.store.trim()
            try:
                self._spread_news()
            except Exception:  # or no door would hear of anything again
                logger.exception("The doors could not be told the router's state")


class _Link:
    """Does for one door what its gates and back ends would do in the router's own process."""

    def __init__(self, hub: Hub, number: int, secret: str) -> None:
        self.view = DirectoryView()
        self.has_joined = False
        self.silent_s = 0.0
        self._hub = hub
        self._tokens = hub.tokens
        soon = asyncio.get_running_loop().call_soon
        self.account = DoorAccount(number, hub.tokens.register, lambda: soon(self.send_updates))
        handlers: dict[str, Any] = {
            "join": lambda index: hub.join(self, index),
            "view": self._note_view,
            "enter": self._enter,
            "leave": lambda key, sender: self._tokens.register.leave(key, sender, number),
            "bill": self._bill,
            "submit": self._submit,
            "abort": self.account.abort,
            "acknowledge": self.account.acknowledge,
            "count": self._count,
            "store": lambda method, *arguments: getattr(hub.store, method)(*arguments),
            "monitor": lambda method, values, named: getattr(hub.monitor, method)(*values, **named),
        }
        self.wire = Wire(secret, handlers, self._lose, is_server=True)

    def send_updates(self, is_last: bool = False) -> None:
        if updates := self.account.next_batch(is_last=is_last):
            self.wire.tell("updates", list(map(row_of, updates)))
            self.wire.flush()

    async def unless_lost(self, call: Awaitable[Any]) -> Any:
        """The door's answer, or None if it dies first. Its successor gets every order anew."""
        try:
            return await call
        except UnavailableError:
            if not self.wire.is_lost:
                raise

    def _lose(self) -> None:
        self._hub.forget(self)
        self.account.lose()

    def _note_view(self, view: DirectoryView) -> None:
        """It comes at every tick, and so is the door's heartbeat too."""
        self.view, self.silent_s = view, 0.0

    def _edition(self, number: int) -> RoutedEdition:
        if (edition := self._tokens.editions.get(number)) is None:
            raise UnavailableError("the model was replaced or removed")
        return edition

    def _enter(self, edition: int, key: str, sender: Sender) -> None:
        self._edition(edition).gate.check(sender.tenant)
        self._tokens.register.enter(key, sender, self.account.number, monotonic())

    def _bill(self, tenant: Tenant, tokens: int) -> None:
        self._tokens.register.bill(tenant, tokens, monotonic())

    def _submit(self, edition: int, submissions: Sequence[Submission], admitted: bool) -> None:
        self.account.submit(self._edition(edition).backend, submissions, admitted)

    def _count(self, model: str, entries: Entries) -> None:
        self._tokens.ledger_of(model).absorb(entries)


def _with_ports(config: DoorConfig) -> DoorConfig:
    """Free ports in place of 0, for which each door would get a port of its own."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    with contextlib.ExitStack() as stack:

        def free_port() -> int:
            trial = stack.enter_context(socket.create_server((config.host, 0), family=family))
            return int(trial.getsockname()[1])

        port = config.port or free_port()
        return replace(config, port=port, grpc_port=config.grpc_port or free_port())
