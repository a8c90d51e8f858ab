"""An edition's groups of one kind, and changes in their number."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import Any

from lockstep.cluster.polling import wait_until
from lockstep.cluster.supervision.actors import all_of
from lockstep.cluster.supervision.groups.group import Examine, Group
from lockstep.cluster.supervision.groups.ranks import STOP_TIMEOUT_S, Deployment, Ranks
from lockstep.cluster.supervision.launches import launched
from lockstep.cluster.supervision.placement.placer import Placer, Seat
from lockstep.cluster.views import Census, GroupInfo, GroupView, RouterView
from lockstep.protos.errors import UnavailableError

logger = logging.getLogger(__name__)

DRAIN_S = 30.0  # After this long, the sequences left on a retiring group move at once.
_POLL_S = 0.2


class Numbering:
    """The numbers that are unique in a cluster, whichever model has them."""

    def __init__(self) -> None:
        self.slots: set[int] = set()
        self.epochs = itertools.count(1)
        self.placements = itertools.count()
        self.resolvers = itertools.count(1)

    def take_slot(self) -> int:
        self.slots.add(slot := next(n for n in itertools.count() if n not in self.slots))
        return slot


class Fleet:
    """`publish` gets the whole set of started groups whenever it changes."""

    def __init__(
        self,
        deployment: Deployment,
        placer: Placer,
        publish: Callable[[list[GroupInfo]], None],
        view: Callable[[], RouterView | None],
        numbering: Numbering | None = None,
    ) -> None:
        self.deployment = deployment  # what groups start from, each when its turn comes
        self.examine: Examine | None = None  # what they must pass before they serve
        self._placer = placer
        self._publish = publish
        self._view = view
        self._numbering = numbering or Numbering()
        self._groups: dict[int, Group] = {}
        self._seats: dict[int, list[Seat]] = {}
        self._leaving: dict[int, asyncio.Task[None]] = {}

    @property
    def replicas(self) -> int:
        return len(self._groups) - len(self._leaving)

    @property
    def staying(self) -> list[Group]:
        return [group for slot, group in self._groups.items() if slot not in self._leaving]

    @property
    def leaving(self) -> list[Group]:
        return [self._groups[slot] for slot in self._leaving]

    async def start(self, replicas: int) -> None:
        """Start the first groups, or raise the first error."""
        self._placer.check(replicas)
        slots = [self._reserve() for _ in range(replicas)]
        reserved = list(self._seats.values())
        await self._placer.wait_placed([s for seats in reserved for s in seats], patient=False)
        paired = await launched(self._placer.pair(reserved), "A probe of NVLink")
        self._seats = dict(zip(slots, paired, strict=True))
        await all_of(*(self._add(slot).first_start() for slot in slots))

    def resize(self, replicas: int, checked: bool = True) -> None:
        """Begin the change. Groups that were given up are replaced; the least useful go first."""
        if checked and replicas > self.replicas:
            self._placer.check(replicas)
        staying = self.staying
        staying.sort(
            key=lambda group: (self._is_at_fault(group), group.state != "ready", group.slot)
        )
        keep = [group for group in staying if group.state != "failed"][:replicas]
        for group in staying:
            if group not in keep:
                self._placer.note_leaving(self._seats[group.slot])
                self._leaving[group.slot] = asyncio.create_task(self._retire(group))
        for _ in range(replicas - len(keep)):
            self._add(self._reserve())

    def census(self) -> Census:
        """A group serves once the router has its stream."""
        staying = self.staying
        seen = [self._seen(group) for group in staying if group.state == "ready"]
        hopeless = [group for group in staying if group.is_hopeless]
        return Census(
            groups=len(staying),
            serving=sum(view is not None and view.serving for view in seen),
            unplaced=sum(group.state == "waiting" for group in staying),
            leaving=len(self._leaving),
            error=f"g{hopeless[0].slot} did not start: {hopeless[0].error}" if hopeless else "",
        )

    def check_alive(self) -> None:
        """Raise `UnavailableError` if every group has been given up, or finds no room."""
        groups = list(self._groups.values())
        if groups and not self._leaving and all(group.is_lost for group in groups):
            cause = f"g{groups[0].slot} could not start again: {groups[0].error}"
            raise UnavailableError(f"Every group has been given up. {cause.rstrip('.')}.")

    def report_failed(self, slot: int, epoch: int, reason: str) -> None:
        if slot in self._groups:
            self._groups[slot].report_failed(epoch, reason)

    def status(self) -> list[dict[str, Any]]:
        statuses = []
        for _, group in sorted(self._groups.items()):
            seen = self._seen(group)
            running, waiting = (seen.running, seen.waiting) if seen else (0, 0)
            statuses.append({**group.status(), "running": running, "waiting": waiting})
        return statuses

    async def stop(self) -> None:
        for task in self._leaving.values():
            task.cancel()
        await asyncio.gather(*(group.stop() for group in self._groups.values()))
        for seats in self._seats.values():
            self._placer.release(seats)
        self._numbering.slots -= self._seats.keys()
        self._groups, self._seats, self._leaving = {}, {}, {}

    def _reserve(self) -> int:
        slot = self._numbering.take_slot()
        self._seats[slot] = self._placer.reserve(slot)
        return slot

    def _add(self, slot: int) -> Group:
        seats = self._seats[slot]

        async def new_ranks(epoch: int) -> Ranks:
            await self._placer.wait_placed(seats, patient=True)
            ordered = self._placer.in_rank_order(seats)
            return Ranks(self.deployment, self._placer, slot, epoch, ordered)

        epochs = self._numbering.epochs
        self._groups[slot] = Group(slot, epochs, new_ranks, self._changed, lambda: self.examine)
        return self._groups[slot]

    def _changed(self) -> None:
        self._publish([group.info for group in self._groups.values() if group.info is not None])

    async def _retire(self, group: Group) -> None:
        """The router moves its sequences as other groups have room, and after `DRAIN_S` at once."""
        if group.info is not None:
            logger.info("g%d is draining", group.slot)
            group.drain()
            await wait_until(lambda: group.info is None or self._is_empty(group), DRAIN_S, _POLL_S)
            group.withdraw()
            # Were the ranks to stop before the router has let go, it would count a failure.
            await wait_until(lambda: self._seen(group) is None, STOP_TIMEOUT_S, _POLL_S)
        await group.stop()
        self._placer.release(self._seats.pop(group.slot))
        del self._groups[group.slot], self._leaving[group.slot]
        self._numbering.slots.remove(group.slot)
        logger.info("g%d has stopped", group.slot)

    def _is_at_fault(self, group: Group) -> bool:
        seen = self._seen(group)
        return seen is not None and seen.at_fault

    def _is_empty(self, group: Group) -> bool:
        seen = self._seen(group)
        return seen is not None and seen.draining and not (seen.assigned or seen.lending)

    def _seen(self, group: Group) -> GroupView | None:
        """The group in the router's last view."""
        view = self._view()
        return next((g for g in view.groups if g.epoch == group.epoch), None) if view else None
