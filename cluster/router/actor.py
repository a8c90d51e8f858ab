"""The router actor: the doors, the request layers and the routers, on one event loop."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable
from functools import cached_property
from time import monotonic
from typing import Any

from lockstep.cluster.doors.serve import Doors, open_doors
from lockstep.cluster.router.decisions.exams import Exam
from lockstep.cluster.router.editions import TokenSide
from lockstep.cluster.router.examiner import Examiner
from lockstep.cluster.router.monitor import RouterMonitor
from lockstep.cluster.router.text import TextSide
from lockstep.cluster.views import ClusterView, GroupInfo, Roster, RouterAddress
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import LockstepError
from lockstep.protos.model import ModelBundle

logger = logging.getLogger(__name__)

_POLL_S = 0.02
_LAST_WRITES_S = 2.0  # the least that the doors get to send the ends of replies
# A step makes a few short-lived objects per stream. At Python's default threshold the collector
# runs in mid-step and promotes them, which takes a tenth of the time at 1,000 streams.
_GC_ALLOCATIONS = 50_000
_FULL_COLLECTION_S = 30
_OUTLASTED = "the model was replaced or removed, and this request outlasted its drain_timeout_s"


class RouterActor:
    """Holds no state that the supervisor cannot hand to its successor, but for open requests.

    Of `config` it reads only what all models share. Each edition brings its own.
    """

    def __init__(
        self, config: ClusterConfig, secret: str, incarnation: int, supervisor: Any
    ) -> None:
        self._config = config
        self._supervisor = supervisor
        self._tokens = TokenSide(secret, incarnation, supervisor.report_failed.remote)
        self._text = TextSide(self._count_refusal)
        self._examiner = Examiner(self._tokens)
        self._doors: Doors | None = None

    @cached_property
    def _monitor(self) -> RouterMonitor:
        """It needs the event loop, which an actor's constructor does not run on."""
        return RouterMonitor(self._config, self._text, self._tokens, self._supervisor)

    async def start(self) -> RouterAddress:
        """Open the doors. A port in use raises `StartupError`."""
        self._doors = await open_doors(self._text.directory, self._config.doors, self._monitor)
        logger.debug("Listening on ports %d and %d", self._doors.http_port, self._doors.grpc_port)
        gc.freeze()
        gc.set_threshold(_GC_ALLOCATIONS)
        _collect_garbage(0)
        return RouterAddress(os.getpid(), self._doors.http_port, self._doors.grpc_port)

    async def add_edition(self, number: int, config: ClusterConfig, bundle: ModelBundle) -> None:
        """Get ready for an edition, before a roster names it. A known one takes the new bundle."""
        logger.debug("Edition %d is %r at version %.12s", number, config.model_name, bundle.version)
        if (known := self._tokens.editions.get(number)) is not None:
            known.bundle = bundle
            self._text.layers[number].set_bundle(bundle)
            return
        edition = self._tokens.add(number, config, bundle)
        stands_on = edition.backend, edition.ledger, edition.gate, lambda: edition.fingerprint
        await self._text.add(number, bundle, config.requests, *stands_on)

    async def remove_edition(self, number: int) -> None:
        """Let go of an edition that the roster no longer names."""
        logger.debug("Edition %d has gone", number)
        await self._tokens.remove(number, _OUTLASTED)
        self._text.remove(number)
        asyncio.get_running_loop().call_later(1, _thaw)

    async def set_roster(self, roster: Roster) -> None:
        """Take every model and every started group, unless a later roster came first."""
        epochs = {f"g{g.slot}": g.epoch for told in roster.editions.values() for g in told.groups}
        logger.debug("Groups and their epochs, in version %d: %s", roster.lineup.serial, epochs)
        self._tokens.set_roster(roster)
        self._text.directory.set_lineup(roster.lineup)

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
        return ClusterView(self._tokens.views(), self._text.directory.view())

    async def wait_serving(self, timeout_s: float) -> bool:
        """Wait until the stream to each group of the roster is up."""
        return await _wait_until(
            lambda: all(g.serving for view in self._tokens.views().values() for g in view.groups),
            timeout_s,
        )

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, let the others finish within `timeout_s`, and close the doors."""
        logger.debug("Draining %d requests", self._text.num_in_flight)
        deadline = monotonic() + timeout_s
        self._monitor.stopping = True
        self._tokens.shut()
        self._text.directory.close()
        await _wait_until(lambda: not self._text.num_in_flight, timeout_s)
        self._text.close()
        await self._tokens.close()
        doors, self._doors = self._doors, None
        if doors is not None:
            await doors.close(max(_LAST_WRITES_S, deadline - monotonic()))
        await self._monitor.reporter.close()

    def _count_refusal(self, model: str, error: LockstepError) -> None:
        self._tokens.ledger_of(model).count_refusal(error)


async def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = monotonic() + timeout_s
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
    return condition()


def _thaw() -> None:
    """An edition that was frozen at the start would otherwise keep its tokenizer for ever."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _collect_garbage(seconds: int) -> None:
    """The collector counts objects, not bytes, and an error's cycle may hold a huge prompt."""
    gc.collect(1 if seconds % _FULL_COLLECTION_S else 2)
    asyncio.get_running_loop().call_later(1, _collect_garbage, seconds + 1)
