"""Placement groups, and the seats in them that ranks take.

Each group reserves one placement group. Groups that are reserved together may then trade seats, to
get NVLink peers, so a placement group is given back only when none of its seats is taken.
"""

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lockstep.cluster.supervision.placement.nvlink import GpuPlace, group_by_links, read_gpu
from lockstep.cluster.supervision.placement.resources import RankDemand
from lockstep.protos.config import DeploymentConfig
from lockstep.protos.errors import StartupError

logger = logging.getLogger(__name__)

# How long resources that Ray has, but that something else holds, are waited for.
BUSY_TIMEOUT_S = 10.0
_REMINDER_S = 30.0
# How long a rollout's group waits for its seats before an old group is made to give up its own:
# when Ray says that it is full, when it does not, and when its autoscaler may add a node.
FULL_WAIT_S, ROOMY_WAIT_S, GROWING_WAIT_S = 1.0, BUSY_TIMEOUT_S, 600.0


class PlacementTimeoutError(StartupError):
    """Ray did not place a group's seats in `placement_timeout_s`."""


@dataclass(frozen=True)
class Seat:
    """The place of one rank: a bundle of a placement group."""

    placement_group: PlacementGroup
    index: int

    @property
    def strategy(self) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.placement_group, self.index)


class Placer:
    """Reserves and releases the seats of one fleet.

    `sharers` gives the placers whose ranks share hosts and resources with this one's.
    """

    def __init__(
        self,
        name: str,
        demand: RankDemand,
        size: int,
        probe: Callable[[], GpuPlace] = read_gpu,
        model: str = "",
        stages: int = 1,
        timeout_s: float = DeploymentConfig.placement_timeout_s,
        sharers: Callable[[], Sequence["Placer"]] = list,
        serials: Iterator[int] | None = None,
    ) -> None:
        self.demand = demand
        self.is_replaced = False  # by a rollout, at whose end it will have no seats
        self._name = name
        self._suffix = f" ({model})" if model else ""
        self._size = size
        self._stage_size = size // stages
        self._probe = probe
        self._timeout_s = timeout_s
        self._sharers = sharers
        self._serials = serials or itertools.count()
        self._taken: dict[Seat, str | None] = {}  # Each seat's node is None until it is placed.
        self._leaving: set[Seat] = set()  # of those, the ones whose groups are draining
        self._spare: list[Seat] = []
        self._numbers: dict[tuple[str | None, int], Seat] = {}  # by node, and number on that node

    def check(self, replicas: int, after_rollouts: bool = False) -> None:
        """Raise if Ray cannot hold this many groups beside the cluster's other groups.

        Groups that are draining do not count, since new ones can wait for their seats. With
        `after_rollouts`, nor do those that are being replaced.
        """
        ranks, demand = replicas * self._size, self.demand
        rivals = [other for other in self._others() if other.demand.resource == demand.resource]
        held = sum(
            (len(other._taken) - len(other._leaving)) * other.demand.amount
            for other in rivals
            if not (after_rollouts and other.is_replaced)
        )
        seats = sum(demand.seats_by_node()) - math.ceil(held / demand.amount - 1e-6)
        if seats < ranks and not demand.can_grow():
            others = f"; this cluster's other groups have {held:g}" if held else ""
            raise StartupError(
                f"{demand.describe(ranks)}{others}. Lower tensor_parallel_size (a group has "
                f"{self._size} ranks) or replicas ({replicas}), or add nodes."
            )

    def has_room(self, groups: int = 1) -> bool:
        """Whether Ray's free resources add up to this many more groups."""
        return self.demand.free() >= groups * self._size * self.demand.amount - 1e-6

    def room_wait_s(self) -> float:
        """How long it is worth waiting for Ray to place a group."""
        if self.demand.can_grow():
            return min(GROWING_WAIT_S, self._timeout_s / 2)
        return ROOMY_WAIT_S if self.has_room() else FULL_WAIT_S

    def reserve(self, slot: int) -> list[Seat]:
        """Ask for a group's seats. `wait_placed` tells when they are there."""
        if len(self._spare) >= self._size:
            seats, self._spare = self._spare[: self._size], self._spare[self._size :]
        else:
            fits_a_node = max(self.demand.seats_by_node(), default=0) >= self._size
            reserved = ray.util.placement_group(
                [{self.demand.resource: self.demand.amount}] * self._size,
                # A group on one host exchanges through memory. GPUs are too dear to leave in
                # fragments, and PACK keeps them on one host whenever it can.
                strategy="STRICT_PACK" if fits_a_node and self.demand.amount < 1 else "PACK",
                name=f"{self._name}/g{slot}#{next(self._serials)}{self._suffix}",
            )
            seats = [Seat(reserved, index) for index in range(self._size)]
        self._taken.update(dict.fromkeys(seats))
        return seats

    async def wait_placed(self, seats: Sequence[Seat], *, patient: bool) -> None:
        """Wait, visibly, for Ray to place the seats, or to place them again after a node's loss.

        Raise after `timeout_s`. Unless `patient`, raise sooner if no autoscaler can help.
        """
        waited_s, pause_s, remind_at_s = 0.0, 0.01, 2.0
        give_up_at_s = BUSY_TIMEOUT_S
        while not self._locate(seats):
            if patient or self.demand.can_grow():
                give_up_at_s = waited_s + BUSY_TIMEOUT_S  # the last node to come needs time too
            if waited_s >= give_up_at_s:
                raise StartupError(f"Ray cannot place the groups: {self._shortfall(seats)}.")
            if waited_s >= self._timeout_s:
                raise PlacementTimeoutError(
                    f"Ray found no room in {self._timeout_s:g} s: {self._shortfall(seats)}. See "
                    "`ray status`, or raise placement_timeout_s if nodes take longer to come."
                )
            if waited_s >= remind_at_s:
                logger.warning("Waiting for Ray's resources: %s", self._shortfall(seats))
                remind_at_s += _REMINDER_S
            await asyncio.sleep(pause_s)
            waited_s, pause_s = waited_s + pause_s, min(2 * pause_s, 1.0)

    async def pair(self, groups: list[list[Seat]]) -> list[list[Seat]]:
        """Deal placed, empty seats again, so that groups and their stages get NVLink peers."""
        seats = [seat for group in groups for seat in group]
        if self.demand.resource != "GPU" or self._size == 1 or len(seats) == self._stage_size:
            return groups
        probe = ray.remote(num_cpus=0, num_gpus=1)(self._probe)
        gpus = await asyncio.gather(
            *(probe.options(scheduling_strategy=seat.strategy).remote() for seat in seats)
        )
        return [
            self._by_stage([seats[i] for i in group], [gpus[i] for i in group])
            for group in group_by_links(gpus, self._size)
        ]

    def in_rank_order(self, seats: Sequence[Seat]) -> list[Seat]:
        """Keep each stage's placed seats on one node. Ray numbers bundles in no such order."""
        return self._by_stage(seats, [GpuPlace(self._taken[seat] or "", "") for seat in seats])

    def ranks_on(self, node_id: str) -> int:
        placers = (self, *self._others())
        return max(1, sum(node == node_id for each in placers for node in each._taken.values()))

    def number_on_host(self, seat: Seat) -> int:
        """The lowest number that no other seat on its node has. It outlasts a group's rebuilds."""
        used = {key for placer in (self, *self._others()) for key in placer._numbers_in_use()}
        for (_, number), each in self._numbers.items():
            if each == seat:
                return number
        number = next(n for n in itertools.count() if (self._taken[seat], n) not in used)
        self._numbers[self._taken[seat], number] = seat
        return number

    def note_leaving(self, seats: Sequence[Seat]) -> None:
        """These will be released as soon as their group has drained."""
        self._leaving.update(seats)

    def release(self, seats: Sequence[Seat]) -> None:
        self._leaving.difference_update(seats)
        for seat in seats:
            del self._taken[seat]
        in_use = {seat.placement_group for seat in self._taken}
        free = [*self._spare, *seats]
        self._spare = [seat for seat in free if seat.placement_group in in_use]
        for unused in {seat.placement_group for seat in free} - in_use:
            ray.util.remove_placement_group(unused)

    def _others(self) -> list["Placer"]:
        return [placer for placer in self._sharers() if placer is not self]

    def _numbers_in_use(self) -> list[tuple[str | None, int]]:
        self._numbers = {
            key: each for key, each in self._numbers.items() if self._taken.get(each) == key[0]
        }
        return list(self._numbers)

    def _by_stage(self, seats: Sequence[Seat], places: Sequence[GpuPlace]) -> list[Seat]:
        if self._stage_size == self._size:
            return list(seats)
        return [seats[i] for stage in group_by_links(places, self._stage_size) for i in stage]

    def _locate(self, seats: Sequence[Seat]) -> bool:
        groups = {seat.placement_group for seat in seats}
        tables = {group: placement_group_table(group) for group in groups}
        for seat in seats:
            table = tables[seat.placement_group]
            placed = table["state"] == "CREATED"
            self._taken[seat] = table["bundles_to_node_id"][seat.index] if placed else None
        return all(self._taken[seat] for seat in seats)

    def _shortfall(self, seats: Sequence[Seat]) -> str:
        return self.demand.describe(sum(self._taken[seat] is None for seat in seats))
