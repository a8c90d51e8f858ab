"""One served name through its life. It is held, rolled over or resized, one at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from lockstep.cluster.supervision.actors import cause_of
from lockstep.cluster.supervision.models.door_watch import LOOK_INTERVAL_S, DoorWatch
from lockstep.cluster.supervision.models.edition import Edition
from lockstep.cluster.supervision.models.rollout import Aim, Rollout, Side
from lockstep.cluster.supervision.models.sizing import Sizer
from lockstep.cluster.supervision.recipes import names_of, own_names_of
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.views import EXAM_TIMEOUT_S, Census, Listing
from lockstep.protos.errors import DeployError, LockstepError, UnavailableError
from lockstep.protos.model import ModelBundle

logger = logging.getLogger(__name__)

# Held calls wait `failover_timeout_s` in all. The calls ahead of them get this share of it.
_PAUSE_SHARE = 1 / 3


class ServedModel:
    """`publish` sends the router a new roster. It is called whenever `listing` may have changed."""

    def __init__(self, name: str, router: RouterService, publish: Callable[[], None]) -> None:
        self.name = name
        self.edition: Edition | None = None  # the one that takes new calls
        self.editions: list[Edition] = []  # two during a rollout, the older first
        self.last_error = ""  # why its last deploy failed
        self._router = router
        self._publish = publish
        self._lock = asyncio.Lock()
        self._rollout: Rollout | None = None
        self._hold = ""
        self._is_leaving = False
        self._doors = DoorWatch(router)
        self._sizer = Sizer(name, self._doors, publish)

    # What the doors are told.

    def listing(self) -> Listing | None:
        if (edition := self.edition) is None:
            return None
        own, router = own_names_of(edition.config), edition.config.router
        adapters = edition.bundle.adapters if edition.has_bundle else ()
        limits = router.max_queued_requests, router.failover_timeout_s
        return Listing((*own, *adapters), edition.number, self.held_because, *limits)

    def note_listed(self, listing: Listing | None, serial: int) -> None:
        self._doors.note_listed(listing, serial)

    @property
    def held_because(self) -> str:
        """Why its new calls wait, if they do."""
        if self._rollout is not None and self._rollout.aim.held:
            return "is being replaced"
        if self.edition is not None and self.edition.idler.holds_calls:
            return self._hold or "is starting its groups"
        return self._hold

    @property
    def is_rolling(self) -> bool:
        return self._rollout is not None

    @property
    def names(self) -> set[str]:
        """Those that no other model may take."""
        listed = self._doors.listed.names if self._doors.listed else ()
        coming = (edition for edition in self.editions if edition is not self.edition)
        return {self.name, *listed, *(name for each in coming for name in names_of(each.config))}

    # Changes to the running edition.

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[Edition]:
        """The edition, with groups, and with no rollout or scaling until the block ends."""
        async with self._lock:
            if (edition := self.edition) is None:
                raise DeployError(f"{self.name!r} has been undeployed")
            await self._wake(edition)
            yield edition

    @contextlib.asynccontextmanager
    async def held(self, why: str) -> AsyncIterator[None]:
        """Run the block with no call on the model. Use it inside `changing`."""
        before = self._hold
        try:
            await self.hold(why)
            yield
        finally:
            self.release(before)

    async def hold(self, why: str) -> None:
        """Make new calls wait, and return once the others have ended. Else raise, and release."""
        edition, before = self.edition, self._hold
        assert edition is not None
        self._hold = why
        self._publish()
        limit_s = _pause_s(edition)
        if not await self._doors.until(lambda: self._doors.calls(edition) == 0, limit_s):
            self.release(before)
            raise DeployError(
                f"the requests that run on {self.name!r} did not end in {limit_s:g} s"
            )
        edition.is_quiet = True

    def release(self, to: str = "") -> None:
        """End a hold, or go back to an earlier one."""
        self._hold = to
        if self.edition is not None and not to:
            self.edition.note_fingerprints()
            self.edition.is_quiet = False
        self._publish()

    async def amend(self, bundle: ModelBundle) -> None:
        """Give the running edition another bundle, which has the same tokenizer."""
        assert self.edition is not None
        self.edition.set_bundle(bundle)
        await self._router.add_edition(*_spec(self.edition))
        self._publish()
        await self._doors.until(lambda: self._doors.view() is not None, _pause_s(self.edition))

    def scale(self, replicas: int) -> None:
        edition = self.edition
        if edition is None or self._lock.locked() or self._hold:
            why = self._hold or "is being deployed or changed"
            raise DeployError(f"{self.name!r} {why}, and cannot be scaled until that is over")
        self._sizer.scale(edition, replicas)

    def follow_load(self, now_s: float) -> None:
        """Park, wake, add or remove groups. Call it at least once a second."""
        if self.edition is not None and not (self._lock.locked() or self._hold):
            self._sizer.follow_load(self.edition, now_s)

    # Rollouts.

    async def roll_to(self, new: Edition, groups: int | None) -> None:
        """Replace the edition, if there is one, or raise `DeployError` with nothing changed.

        With no count of `groups`, the new edition gets as many as the old one has.
        """
        self.editions.append(new)
        async with self._lock:
            try:
                if self._hold:
                    raise DeployError(f"it {self._hold}")
                if groups is None:
                    groups = self.edition.fleet.replicas if self.edition else new.limits.start
                groups = max(1, min(max(groups, new.limits.least), new.limits.most))
                async with new.taking_room(groups):
                    self.last_error = await self._roll(self.edition, new, groups)
            except Exception as error:
                cause = cause_of(error, "The supervisor")
                self.last_error = f"{self.name!r} was not deployed: {cause}"
            self._rollout = None
            await self._drop_others()
        if self.last_error:
            raise DeployError(self.last_error)

    async def remove(self) -> None:
        """Take the name off the doors, let its calls end, and stop its groups."""
        async with self._lock:
            edition, self.edition, self._is_leaving = self.edition, None, True
            self._publish()
            if edition is not None:
                limit_s = edition.config.deployment.drain_timeout_s
                await self._doors.until(lambda: self._doors.calls(edition) == 0, limit_s)
            await self._drop_others()
        logger.info("%r is undeployed", self.name)

    def status(self) -> dict[str, Any]:
        edition = self.edition or self.editions[0]
        view, doors = edition.view, self._router.view.doors if self._router.view else None
        status = {
            "name": self.name,
            "state": self._state(edition),
            **edition.describe(),
            "replicas": edition.fleet.replicas,
            "min_replicas": edition.limits.least,
            "max_replicas": edition.limits.most,
            "queued": (view.queued_requests if view else 0)
            + (doors.waiting.get(self.name, 0) if doors else 0),
        }
        if self._rollout is not None:
            status["rollout"] = {"step": self._rollout.step, **self.editions[-1].describe()}
        return status | ({"last_error": self.last_error} if self.last_error else {})

    async def _roll(self, old: Edition | None, new: Edition, groups: int) -> str:
        """Give the cause if it was rolled back."""
        await self._router.add_edition(*_spec(new))
        new.require_exam(await self._set_exam(old, new) if old else None)
        new.idler.state = "awake"  # even one that is to start parked shows first that it works
        paced = old or new
        rollout = self._rollout = Rollout(
            old.fleet.replicas if old else 0,
            groups,
            _pause_s(paced),
            paced.config.deployment.drain_timeout_s,
        )
        logger.info("%r: edition %d is starting, from %s", self.name, *_source(new))
        self._publish()
        while not rollout.done:
            self._pursue(rollout.aim, old, new)
            await asyncio.sleep(LOOK_INTERVAL_S)
            await self._router.refresh()
            rollout.advance(time.monotonic(), self._side(old), self._side(new))
        self._pursue(rollout.aim, old, new)
        new.waive_exam()
        if not rollout.cause:
            logger.info("%r: edition %d serves, from %s", self.name, *_source(new))
            if not new.limits.start:
                new.idler.park()
            return ""
        outcome = "was rolled back" if old else "could not be deployed"
        outcome = "is kept without all of its groups" if self.edition is new else outcome
        failure = f"edition {new.number} of {self.name!r} {outcome}: {rollout.cause}"
        logger.warning("%s", failure)
        return failure

    async def _set_exam(self, old: Edition, new: Edition) -> object:
        """Taken first, since the old groups may have to go before any new one can start."""
        if old.bundle.version != new.bundle.version:
            return None  # then neither are the fingerprints the same
        try:
            await self._wake(old)
            if old.fleet.census().error and not old.fleet.census().serving:
                raise UnavailableError("its groups cannot start")
            call = "set_exam", old.number, new.number
            return await self._router.ask(*call, timeout_s=2 * EXAM_TIMEOUT_S)
        except LockstepError as error:
            # A deploy may be just what mends the model, so a broken one must not stand in its way.
            logger.warning("%r: the old edition gave no answers to compare: %s", self.name, error)
            return None

    def _pursue(self, aim: Aim, old: Edition | None, new: Edition) -> None:
        for edition, groups in ((old, aim.old_groups), (new, aim.new_groups)):
            if edition is not None and edition.fleet.replicas != groups:
                edition.fleet.resize(groups, checked=False)
        if old is not None and new.fleet.census().unplaced and not new.placer.has_room():
            old.keep_helpers(False)
        self.edition = new if aim.to_new else old
        if self.listing() != self._doors.listed:
            self._publish()

    def _side(self, edition: Edition | None) -> Side:
        if edition is None:
            return Side()
        # A prefill group that drains is about to give room too, so no main group goes meanwhile.
        leaving = sum(len(fleet.leaving) for fleet in edition.fleets.values())
        census = edition.fleet.census()._replace(leaving=leaving)
        room_wait_s = edition.placer.room_wait_s() if census.unplaced else 0.0
        return Side(census, self._doors.calls(edition), room_wait_s)

    async def _drop_others(self) -> None:
        for edition in [each for each in self.editions if each is not self.edition]:
            self._publish()
            with contextlib.suppress(LockstepError):  # a router that is lost has let go of it
                await self._router.remove_edition(edition.number)
            await edition.stop()
            self.editions.remove(edition)
        self._publish()

    async def _wake(self, edition: Edition) -> None:
        if not self._hold:
            await self._sizer.wake(edition)

    def _state(self, edition: Edition) -> str:
        if len(self.editions) > 1 or self._rollout is not None:
            return "deploying"
        if self.edition is None:
            return "undeploying" if self._is_leaving else "deploying"
        if self._hold:
            return "held"
        if edition.idler.holds_calls:
            return "waking" if edition.idler.state == "waking" else "parked"
        return _health(edition.fleet.census())


def _health(census: Census) -> str:
    return "ready" if census.serving else "failed" if census.error else "starting"


def _pause_s(edition: Edition) -> float:
    config = edition.config
    return min(config.deployment.drain_timeout_s, _PAUSE_SHARE * config.router.failover_timeout_s)


def _spec(edition: Edition) -> tuple[int, Any, Any]:
    return edition.number, edition.config, edition.stored_bundle


def _source(edition: Edition) -> tuple[int, str]:
    return edition.number, f"{edition.config.model.model} (version {edition.bundle.version:.12})"
