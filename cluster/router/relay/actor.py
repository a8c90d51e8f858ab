"""The door actor: an HTTP and a gRPC door and their request layers, linked to the router."""

import asyncio
import logging
import os
from typing import Any, cast

from lockstep.cluster.monitor import Monitor
from lockstep.cluster.router.collector import tune_collector
from lockstep.cluster.router.relay.news import TICK_S
from lockstep.cluster.router.relay.uplink import RemoteMonitor, RemoteStore, Uplink
from lockstep.cluster.router.relay.wire import Handlers
from lockstep.cluster.router.text import TextSide
from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import StartupError, UnavailableError

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 30.0
_LAST_WRITES_S = 2.0


class DoorActor:
    """Follows one router, which tells it all else. It is replaced when that router is."""

    def __init__(self, config: DoorConfig, secret: str, index: int) -> None:
        self._config = config
        self._secret = secret
        self._index = index
        self._turn = asyncio.Lock()  # orders are carried out in the order in which they came
        self._tasks: list[asyncio.Task[None]] = []
        self._has_started = False

    async def launched(self) -> None:
        """Return as soon as its process is up."""

    async def start(self, host: str, port: int) -> int:
        """Join the router at this address, open the doors, and give the process id."""
        handlers: Handlers = {"order": self._obey, "abort": self._abort}
        self._uplink = uplink = Uplink(self._secret, handlers, self._on_lost)
        store = RemoteStore(uplink.wire, self._config)
        self._text = TextSide(self._config, uplink, store, self._index)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await asyncio.get_running_loop().create_connection(lambda: uplink.wire, host, port)
        except OSError as error:
            problem = f"Door {self._index} cannot reach the router at {host}:{port}: {error!r}"
            raise StartupError(problem) from None
        self._tasks += map(asyncio.create_task, (uplink.deliver_for_ever(), self._tick()))
        await uplink.wire.ask("join", self._index)
        tune_collector()
        self._has_started = True
        return os.getpid()

    async def ping(self) -> None:
        """Raise once the router is lost, and the clients have been told."""
        if not self._has_started:
            raise UnavailableError("it did not start")
        if self._uplink.wire.is_lost:
            await self._tasks[-1]
            raise UnavailableError("it lost its link to the router")

    async def _obey(self, method: str, *arguments: Any) -> None:
        async with self._turn:
            if self._uplink.wire.is_lost:
                return
            if method == "open":
                self._text.config = arguments[0]  # it has the ports, and the tenants now in force
                await self._text.open(cast(Monitor, RemoteMonitor(self._uplink)))
            else:
                self._uplink.deliver()  # an edition's last words come before its removal
                await getattr(self._text, method)(*arguments)
            self._report()

    async def _abort(self, key: str) -> bool:
        return await self._text.directory.abort(key)

    async def _tick(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(TICK_S)

    def _report(self) -> None:
        self._uplink.wire.tell("view", self._text.view())
        self._uplink.count()

    def _on_lost(self) -> None:
        logger.debug("The link to the router has ended")
        for task in self._tasks:
            task.cancel()
        self._tasks.append(asyncio.create_task(self._shut()))

    async def _shut(self) -> None:
        self._uplink.deliver()
        await self._text.finish(0.0, "the router was lost")
        async with self._turn:  # the doors may be opening
            await self._text.close(_LAST_WRITES_S)
