"""Carries out changes in the number of one model's groups: by order, by load, and by idleness."""

import logging
import time
from collections.abc import Callable

from lockstep.cluster.supervision.models.door_watch import DoorWatch
from lockstep.cluster.supervision.models.edition import Edition
from lockstep.cluster.supervision.models.idling import Demand
from lockstep.protos.errors import InvalidRequestError, StartupError, UnavailableError

logger = logging.getLogger(__name__)


class Sizer:
    """Its caller keeps it apart from rollouts and holds. `publish` sends the router a roster."""

    def __init__(self, name: str, doors: DoorWatch, publish: Callable[[], None]) -> None:
        self._name = name
        self._doors = doors
        self._publish = publish
        self._wake_to = 1  # the groups that a parked edition gets back
        self._refusal = ""  # the last that was logged

    def scale(self, edition: Edition, replicas: int) -> None:
        """Begin the change, or raise `InvalidRequestError`. A count of 0 parks the model."""
        least, most = edition.limits.least, edition.limits.most
        if type(replicas) is not int or not least <= replicas <= most:
            message = f"replicas must be a whole number from {least} to {most}, not {replicas!r}"
            raise InvalidRequestError(message, "replicas")
        try:
            if replicas:
                self._resize(edition, replicas)
                edition.idler.wake()
            else:
                edition.idler.park()
        except StartupError as error:
            raise InvalidRequestError(str(error), "replicas") from None
        self._wake_to = replicas or 1
        self._publish()

    def follow_load(self, edition: Edition, now_s: float) -> None:
        """Park, wake, add or remove groups."""
        self._follow_demand(edition, now_s)
        view, replicas = edition.view, edition.fleet.replicas
        if not (view and replicas) or edition.idler.holds_calls:
            return
        if (wanted := edition.autoscaler.decide(now_s, view, replicas)) != replicas:
            self._try_resize(edition, wanted)

    async def wake(self, edition: Edition) -> None:
        """Return once the edition is not parked, or raise `UnavailableError`."""

        def is_awake() -> bool:
            edition.idler.wake()
            self._follow_demand(edition, time.monotonic())
            return edition.idler.state == "awake"

        limit_s = edition.config.router.failover_timeout_s
        if not await self._doors.until(is_awake, limit_s):
            edition.idler.park()
            raise UnavailableError(f"{self._name!r} did not get a group in {limit_s:g} s")

    def _follow_demand(self, edition: Edition, now_s: float) -> None:
        doors, idler = self._doors.view(), edition.idler
        demand = Demand(None)
        if doors is not None:
            waiting, arrivals = (x.get(self._name, 0) for x in (doors.waiting, doors.arrivals))
            demand = Demand(self._doors.calls(edition), waiting, arrivals)
        before = idler.state
        idler.advance(now_s, demand, edition.fleet.census())
        if idler.wants_groups and not edition.fleet.replicas:
            self._try_resize(edition, self._wake_to)
        elif not idler.wants_groups:
            self._resize(edition, 0)
            self._wake_to, edition.is_quiet = 1, True
        edition.keep_helpers(idler.state in ("awake", "closing"))
        edition.waive_exam()
        if idler.state != before:
            edition.is_quiet &= idler.holds_calls
            self._publish()

    def _try_resize(self, edition: Edition, replicas: int) -> None:
        try:
            self._resize(edition, replicas)
            self._refusal = ""
        except StartupError as error:
            if str(error) != self._refusal:
                self._refusal = str(error)
                logger.warning("Cannot add a group of %r: %s", self._name, error)

    def _resize(self, edition: Edition, replicas: int) -> None:
        before = edition.fleet.replicas
        edition.fleet.resize(replicas)
        if replicas != before:
            logger.info("Scaling from %d to %d groups of %r", before, replicas, self._name)
