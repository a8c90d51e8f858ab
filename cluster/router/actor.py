"""The router actor: the routers, and unless there are several, the doors and their layers too."""

import logging
from functools import cached_property
from time import monotonic
from typing import Any

from lockstep.cluster.polling import wait_until
from lockstep.cluster.router.collector import tune_collector
from lockstep.cluster.router.decisions.exams import Exam
from lockstep.cluster.router.editions import TokenSide
from lockstep.cluster.router.examiner import Examiner
from lockstep.cluster.router.monitor import RouterMonitor
from lockstep.cluster.router.text import Front, TextSide
from lockstep.cluster.views import ClusterView, GroupInfo, Lineup, Roster, RouterAddress
from lockstep.protos.config import ClusterConfig
from lockstep.protos.model import ModelBundle
from lockstep.protos.tenants import TenantTable

logger = logging.getLogger(__name__)

_LAST_WRITES_S = 2.0  # the least that the doors get to send the ends of replies
_OUTLASTED = "the model was replaced or removed, and this request outlasted its drain_timeout_s"


class RouterActor:
    """Holds no state that the supervisor cannot hand to its successor, but for open requests.

    Of `config` it reads only what all models share. Each edition brings its own. Doors in other
    processes reach it at `host`.
    """

    def __init__(
        self,
        config: ClusterConfig,
        secret: str,
        incarnation: int,
        supervisor: Any,
        host: str = "127.0.0.1",
    ) -> None:
        self._config = config
        self._supervisor = supervisor
        self._tokens = TokenSide(secret, incarnation, supervisor.report_failed.remote)
        self._examiner = Examiner(self._tokens)
        self._front: Front
        if config.doors.api_server_count == 1:
            self._front = TextSide(config.doors, self._tokens)
        else:
            from lockstep.cluster.router.relay.hub import Hub

            self._front = Hub(config, self._tokens, secret, host)

    @cached_property
    def _monitor(self) -> RouterMonitor:
        """It needs the event loop, which an actor's constructor does not run on."""
        return RouterMonitor(self._config, self._front, self._tokens, self._supervisor)

    async def start(self) -> RouterAddress:
        """Open the doors. A port in use raises `StartupError`."""
        self._address = address = await self._front.open(self._monitor)
        logger.debug("Listening on ports %d and %d", address.http_port, address.grpc_port)
        tune_collector()
        return address

    async def address(self) -> RouterAddress:
        """What `start` gave."""
        return self._address

    async def add_edition(self, number: int, config: ClusterConfig, bundle: ModelBundle) -> None:
        """Get ready for an edition, before a roster names it. A known one takes the new bundle."""
        logger.debug("Edition %d is %r at version %.12s", number, config.model_name, bundle.version)
        if (known := self._tokens.editions.get(number)) is not None:
            known.bundle = bundle
        else:
            self._tokens.add(number, config, bundle)
        await self._front.add(number, config, bundle)

    async def remove_edition(self, number: int) -> None:
        """Let go of an edition that the roster no longer names."""
        logger.debug("Edition %d has gone", number)
        await self._tokens.remove(number, _OUTLASTED)
        await self._front.remove(number)

    async def set_roster(self, roster: Roster) -> None:
        """Take every model and every started group, unless a later roster came first."""
        epochs = {f"g{g.slot}": g.epoch for told in roster.editions.values() for g in told.groups}
        logger.debug("Groups and their epochs, in version %d: %s", roster.lineup.serial, epochs)
        self._tokens.set_roster(roster)
        await self._front.set_lineup(roster.lineup)

    async def set_tenants(self, table: TenantTable) -> None:
        """Return once every door admits these tenants, and no others."""
        await self._front.set_tenants(table)

    async def abort_all(self, number: int) -> None:
        """End every request of this edition, with the reason "abort"."""
        await self._front.abort_all(number)

    async def set_exam(self, old: int, new: int) -> Exam:
        """The answers of edition `old` to its recent requests."""
        return await self._examiner.set_exam(old, new)

    async def examine(self, number: int, group: GroupInfo, exam: Exam | None) -> int:
        """Raise unless a new group passes, and say how many of its answers were compared."""
        return await self._examiner.examine(number, group, exam or Exam())

    async def set_stats(self, stats: Any) -> None:
        """Report to this stats actor from now on."""
        self._monitor.reporter.set_stats(stats)

    async def view(self) -> ClusterView:
        """A snapshot of the gauges."""
        in_flight = self._tokens.register.in_flight()
        return ClusterView(self._tokens.views(), self._front.view(), in_flight)

    async def wait_serving(self, timeout_s: float) -> bool:
        """Wait until the stream to each group of the roster is up."""
        is_up = await wait_until(
            lambda: all(g.serving for view in self._tokens.views().values() for g in view.groups),
            timeout_s,
        )
        # An empty lineup is out of date, and changes nothing. Doors in other processes get the
        # router's news before any order, so once this returns they all know that groups serve.
        await self._front.set_lineup(Lineup())
        return is_up

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, let the others finish within `timeout_s`, and close the doors."""
        logger.debug("Draining %d requests", self._front.num_in_flight)
        deadline = monotonic() + timeout_s
        self._monitor.stopping = True
        self._tokens.shut()
        await self._front.finish(timeout_s)
        await self._tokens.close()
        await self._front.close(max(_LAST_WRITES_S, deadline - monotonic()))
        await self._monitor.reporter.close()
