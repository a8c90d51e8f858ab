"""The life of one group: start it, watch it, and rebuild it whole whenever it fails."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Literal

from lockstep.cluster.supervision.actors import cause_of, first_of
from lockstep.cluster.supervision.backoff import MAX_FAILED_STARTS, Backoff
from lockstep.cluster.supervision.groups.ranks import Ranks
from lockstep.cluster.supervision.placement.placer import PlacementTimeoutError
from lockstep.cluster.views import GroupInfo
from lockstep.protos.errors import ConfigError, DeployError, LockstepError, ModelError, StartupError
from lockstep.workers.group.actor import RankPlace
from lockstep.workers.group.errors import DOING_WITHOUT, LinkError, LinkRetries

logger = logging.getLogger(__name__)

State = Literal[
    "waiting",
    "starting",
    "checking",
    "ready",
    "asleep",
    "loading",
    "draining",
    "rebuilding",
    "failed",
    "stopping",
]
Examine = Callable[[GroupInfo], Awaitable[None]]

_CAUSE_WAIT_S = 0.25
# A rank that is killed while it starts is no fault of the model's, unless that happens again.
_STARTS_TO_DOUBT = 2


class Group:
    """One slot, and the ranks that fill it in each epoch.

    `new_ranks(epoch)` waits for the seats and asks Ray for the actors. `on_change` is called
    whenever `info` changes. Whatever `exam` gives must pass before the group serves.
    """

    def __init__(
        self,
        slot: int,
        epochs: Iterator[int],
        new_ranks: Callable[[int], Awaitable[Ranks]],
        on_change: Callable[[], None],
        exam: Callable[[], Examine | None] = lambda: None,
    ) -> None:
        self.slot = slot
        self.epoch = 0
        self.state: State = "waiting"
        self.info: GroupInfo | None = None  # while it can serve
        self.error: LockstepError | str | None = None  # why it last failed
        self._epochs = epochs
        self._new_ranks = new_ranks
        self._on_change = on_change
        self._exam = exam
        self._failed_starts = 0  # since it last served
        self._ranks: Ranks | None = None
        self._reports: asyncio.Queue[str] = asyncio.Queue()
        self._link_retries = LinkRetries()
        self._tried = asyncio.Event()
        self._may_start = asyncio.Event()  # clear from `suspend` to `resume`
        self._may_start.set()
        self._task = asyncio.create_task(self._run())

    @property
    def is_lost(self) -> bool:
        """Whether it has been given up, or still lacks its seats after the time limit for them."""
        unplaced = self.state == "waiting" and isinstance(self.error, PlacementTimeoutError)
        return unplaced or self.state == "failed"

    @property
    def is_hopeless(self) -> bool:
        """Whether it is not to be waited for: it fails again and again, or for a lasting cause."""
        lasting = isinstance(self.error, ConfigError | DeployError | ModelError)
        return self._failed_starts >= (1 if lasting else _STARTS_TO_DOUBT)

    @property
    def places(self) -> Sequence[RankPlace]:
        """Where its ranks run, once that is known."""
        return self._ranks.places if self._ranks is not None else ()

    async def first_start(self) -> None:
        """Wait for the first try to end, and raise its error."""
        await self._tried.wait()
        if isinstance(self.error, LockstepError):
            raise self.error

    def report_failed(self, epoch: int, reason: str) -> None:
        if epoch == self.epoch:
            self._reports.put_nowait(reason)

    def drain(self) -> None:
        """Take no more work, and do not come back after a failure."""
        self.state = "draining"
        self.take_no_work()

    def take_no_work(self) -> None:
        """Tell the router that it is about to leave, and that this is no failure."""
        if self.info is not None:
            self._publish(dataclasses.replace(self.info, draining=True))

    def withdraw(self) -> None:
        """Leave the router, which moves what still runs here to other groups."""
        self._publish(None)

    def suspend(self) -> None:
        """Leave the router, and load nothing until `resume`. Ranks that serve are kept for that."""
        self._may_start.clear()
        self._publish(None)
        if self.state == "ready":
            self.epoch = next(self._epochs)  # so that a late report of its end counts for nothing
        elif self.state != "asleep":
            self._start_over()
        self.state = "asleep"

    async def unload(self) -> None:
        """After `suspend`, free its memory. Ranks that cannot are killed, which frees it too."""
        if (ranks := self._ranks) is not None:
            try:
                await ranks.unload()
            except LockstepError as error:
                self._give_up_on(ranks, error)

    async def resume(self, bundle: object) -> None:
        """Load this stored bundle, in the ranks that it has or in new ones. Raise if that fails."""
        self._may_start.set()
        if self.state != "asleep" or (ranks := self._ranks) is None:
            self._tried.clear()
            await self._tried.wait()
            if self.state != "ready":
                raise StartupError(f"g{self.slot} did not start: {self.error}")
            return
        self.state = "loading"
        try:
            address, capacity = await ranks.load_again(bundle)
        except LockstepError as error:
            self._give_up_on(ranks, error)
            raise
        if self._ranks is not ranks:
            raise StartupError(f"g{self.slot} was lost: {self.error}")
        self.state = "ready"
        self._publish(GroupInfo(self.slot, self.epoch, address, capacity, False, ranks.fingerprint))

    async def with_ranks(self, work: Callable[[Ranks], Awaitable[None]]) -> bool:
        """Say whether it was done. It is not if the ranks have yet to start, or are lost."""
        if (ranks := self._ranks) is None or not ranks.fingerprint:
            return False
        try:
            await work(ranks)
        except StartupError:
            await asyncio.sleep(_CAUSE_WAIT_S)  # by then a death has been noticed
            if self._ranks is ranks:
                raise
            return False
        return True

    async def stop(self) -> None:
        serving = self._ranks if self.state in ("ready", "asleep", "draining") else None
        if serving is not None:
            self._ranks = None  # so that `_run` leaves them time to stop
        self._task.cancel()
        await asyncio.wait([self._task])
        self.state = "stopping"
        if serving is not None:
            try:
                await serving.stop()
            finally:
                serving.fence()

    def status(self) -> dict[str, Any]:
        ranks = [{"rank": rank, "pid": p.pid, "node": p.host} for rank, p in enumerate(self.places)]
        status = {"id": f"g{self.slot}", "state": self.state, "epoch": self.epoch, "ranks": ranks}
        status["fingerprint"] = self.info.fingerprint if self.info else None
        return status if self.error is None else {**status, "last_error": str(self.error)}

    def _give_up_on(self, ranks: Ranks, error: LockstepError) -> None:
        if self._ranks is ranks:
            logger.warning("g%d will be rebuilt: %s", self.slot, error)
            self.error, self.state = error, "rebuilding"
            self._start_over()

    def _start_over(self) -> None:
        """Kill any ranks, and forget the failed starts."""
        ranks, self._ranks = self._ranks, None
        if ranks is not None:
            ranks.fence()
        self._task.cancel()
        self._task = asyncio.create_task(self._run(after=self._task))

    async def _run(self, after: asyncio.Task[None] | None = None) -> None:
        if after is not None:
            await asyncio.wait([after])
        backoff = Backoff()
        while (delay_s := await self._run_epoch(backoff)) is not None:
            self.state = "rebuilding"
            await asyncio.sleep(delay_s)

    async def _run_epoch(self, backoff: Backoff) -> float | None:
        """Give the delay before the next epoch, or None if there is to be none."""
        try:
            ranks = await self._start()
            started_s = time.monotonic()
            self.error = await first_of(ranks.wait_failed(), self._wait_reported())
        except Exception as error:
            return self._after_failed_start(cause_of(error, f"g{self.slot}"), backoff)
        finally:
            self._publish(None)
            if self._ranks is not None:
                self._ranks.fence()
                self._ranks = None
        if self.state == "draining":
            return None
        logger.warning("g%d is lost and will be rebuilt: %s", self.slot, self.error)
        return backoff.after_death(time.monotonic() - started_s)

    async def _wait_reported(self) -> str:
        """The router only sees a stream break, so Ray gets a moment to say why a rank died."""
        reason = await self._reports.get()
        await asyncio.sleep(_CAUSE_WAIT_S)
        return reason

    async def _start(self) -> Ranks:
        if not self._may_start.is_set():
            self.state = "asleep"
            await self._may_start.wait()
        self.epoch, self._reports = next(self._epochs), asyncio.Queue()
        self.state = "waiting"
        ranks = self._ranks = await self._new_ranks(self.epoch)
        self.state = "rebuilding" if self._tried.is_set() else "starting"
        address, capacity = await ranks.start(self._link_retries.without)
        info = GroupInfo(self.slot, self.epoch, address, capacity, False, ranks.fingerprint)
        if (examine := self._exam()) is not None:
            self.state = "checking"
            await examine(info)
        self.state, self._failed_starts = "ready", 0
        self._publish(info)
        self._tried.set()
        logger.info("g%d is ready: %s", self.slot, ranks.describe())
        return ranks

    def _after_failed_start(self, error: LockstepError, backoff: Backoff) -> float | None:
        if isinstance(error, LinkError) and (suspect := self._link_retries.blame(error)):
            logger.warning("g%d: %s. Trying again %s.", self.slot, error, DOING_WITHOUT[suspect])
            return 0.0
        self.error = error
        self._failed_starts += 1
        # A lost node may return at any time, and asking Ray again costs nothing.
        delay_s = 0.0 if isinstance(error, PlacementTimeoutError) else backoff.after_failed_start()
        if delay_s is None:
            self.state = "failed"
            logger.error("g%d is given up after %d tries: %s", self.slot, MAX_FAILED_STARTS, error)
        elif self._tried.is_set():  # `first_start` raises the first error
            logger.warning("g%d did not start, and will be tried again: %s", self.slot, error)
        self._tried.set()
        return delay_s

    def _publish(self, info: GroupInfo | None) -> None:
        if info != self.info:
            self.info = info
            self._on_change()
