"""The rank actors of one group in one epoch. They start together and are killed together."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import psutil
import ray

from lockstep.cluster.supervision import processes
from lockstep.cluster.supervision.actors import Actor, all_of, answer, first_of, spawn
from lockstep.cluster.supervision.groups.stalls import StallWatch
from lockstep.cluster.supervision.groups.tower_choice import TowerChoice
from lockstep.cluster.supervision.hub import HubSettings
from lockstep.cluster.supervision.launches import launched
from lockstep.cluster.supervision.placement.placer import Placer, Seat
from lockstep.kernels.arithmetic import ARITHMETIC_VERSION
from lockstep.protos.config import FLUSH_TIMEOUT_S, ClusterConfig
from lockstep.protos.errors import LockstepError, StartupError
from lockstep.protos.fingerprints import shared_by
from lockstep.protos.model import Adapter, ModelBundle, ResolvedModel
from lockstep.protos.tokens.sequences import GroupCapacity
from lockstep.workers.group.actor import RankActor, RankPlace, RankPlan
from lockstep.workers.group.errors import Shortcut
from lockstep.workers.group.links import Invitation, LinkKind
from lockstep.workers.group.ring import Address
from lockstep.workers.loading.updates.copies import blocks_of

logger = logging.getLogger(__name__)

# Imports and weight loading can hold Python's lock for a long time.
STARTING_SILENCE_S = 120.0
STOP_TIMEOUT_S = 5.0
_REHEARSAL_TIMEOUT_S = 3600.0  # to read every weight once
_LONGEST_BEAT_S = 2.5


@dataclass(frozen=True)
class Deployment:
    """What the supervisor starts an edition's ranks from."""

    config: ClusterConfig
    # The model is resolved once, which fixes its revision, and stored once, as it may take 30 MB.
    bundle: "asyncio.Future[ray.ObjectRef[ModelBundle]]"
    supervisor: Actor
    secret: str = field(repr=False)
    hub: HubSettings
    label: str  # what Ray's dashboard shows beside each rank
    tower: TowerChoice
    # The private folders that each host of a rank must have. A trainer's commands change the list.
    copies: list[str] = field(default_factory=list)


class Ranks:
    """The constructor asks Ray for the actors. Whoever calls it must call `fence` in the end."""

    def __init__(
        self, deployment: Deployment, placer: Placer, slot: int, epoch: int, seats: Sequence[Seat]
    ) -> None:
        self.places: list[RankPlace] = []
        self.fingerprint = ""  # known once they have started
        self._deployment = deployment
        self._placer = placer
        self._slot = slot
        self._seats = seats
        self._local: list[psutil.Process | None] = []
        self._is_busy = False  # they load or unload, and so may be slow to answer
        self._copies: list[str] = []  # that their hosts have
        self._copying = asyncio.Lock()
        self._actors = [
            spawn(
                RankActor,
                f"{deployment.config.deployment.name}/g{slot}/rank{rank}#{epoch}",
                deployment.supervisor,
                (rank,),
                prefix=f"g{slot}: " if rank == 0 else f"g{slot} rank {rank}: ",
                model=deployment.label,
                hub=deployment.hub,
                num_gpus=int(placer.demand.resource == "GPU"),
                scheduling_strategy=seat.strategy,
                max_concurrency=8,
            )
            for rank, seat in enumerate(seats)
        ]

    async def start(self, without: frozenset[Shortcut]) -> tuple[str, GroupCapacity]:
        """Link the ranks and load the model; give the leader's address and capacity."""
        self.places = await all_of(
            *(launched(actor.place.remote(), f"rank {n}") for n, actor in enumerate(self._actors))
        )
        await self._placer.wait_placed(self._seats, patient=True)  # a lost node moves seats
        here = ray.get_runtime_context().get_node_id()
        self._local = [processes.find(p.pid) for p in self.places if p.node_id == here]
        started: tuple[str, GroupCapacity] = await first_of(
            self._load(without), self._watch_start()
        )
        has_tower = started[1].has_tower
        # This may wait for other groups, and `_watch_start` would take idle ranks for stuck ones.
        if await self._deployment.tower.settle(has_tower) == has_tower:
            return started
        how = "without" if has_tower else "with"
        logger.info("g%d loads again %s the vision tower, to match the others", self._slot, how)
        await self.unload()
        return await self.load_again(self._deployment.bundle.result())

    async def unload(self) -> None:
        """Free the model and its pages. The processes and their links stay."""
        timeout_s = self._deployment.config.router.step_timeout_s + STARTING_SILENCE_S
        self._is_busy = True
        await self._on_each("unload", timeout_s=timeout_s)
        self._is_busy = False

    async def load_again(self, bundle: object) -> tuple[str, GroupCapacity]:
        """After `unload`, load this stored bundle; give what `start` gives."""
        self._is_busy = True
        tower = self._deployment.tower.wanted
        loads = (self._call(rank, "load", bundle, tower) for rank in range(len(self._actors)))
        (address, capacity), *_ = await first_of(all_of(*loads), self._watch_start())
        self.fingerprint = shared_by(await self._on_each("fingerprint", STARTING_SILENCE_S))
        self._is_busy = False
        return address, capacity

    async def rehearse(self, model: ResolvedModel, adapter: Adapter | None) -> None:
        """Raise `ModelError` if a load would refuse the adapter, or with none the weights."""
        last = len(self._actors) - 1  # if there is a follower, the leader's steps are spared
        if self._deployment.tower.wanted is False:
            model = replace(model, vision=None)
        await self._call(last, "rehearse", model, adapter, timeout_s=_REHEARSAL_TIMEOUT_S)

    async def reset_prefix_cache(self, folder_too: bool) -> None:
        await self._call(0, "reset_prefix_cache", folder_too, timeout_s=STARTING_SILENCE_S)

    async def share_copies(self) -> None:
        """Bring the private folders on their hosts up to date."""
        async with self._copying:
            while (wanted := list(self._deployment.copies)) != self._copies:
                firsts = {p.node_id: rank for rank, p in reversed(list(enumerate(self.places)))}
                await all_of(*(self._send_copies(rank, wanted) for rank in firsts.values()))
                self._copies = wanted

    def describe(self) -> str:
        """The started ranks' model, where they run and how they are linked, for the log."""
        where = ", ".join(f"pid {place.pid} on {place.host}" for place in self.places)
        stages = self._stages()
        links = sorted({self._link_kind(s).replace("_", " ") for s in stages if len(s) > 1})
        over = f" over {' and '.join(links)}" if links else ""
        staged = f" in {len(stages)} stages" if stages[1:] else ""
        ranks = f"{len(self.places)} ranks{over}{staged} ({where})" if self.places[1:] else where
        return f"{self._deployment.label}, {ranks}"

    async def wait_failed(self) -> str:
        """Wait until a rank dies, fails or falls silent, and say which."""
        silence_s = self._deployment.config.router.heartbeat_timeout_s
        try:
            failures = (self._wait_failed(rank) for rank in range(len(self._actors)))
            return str(await first_of(*failures, self._listen(silence_s)))
        except LockstepError as error:
            return str(error)

    async def stop(self) -> None:
        """Let the ranks release their links, which NCCL needs. `fence` still has to follow."""
        with contextlib.suppress(LockstepError):
            flush_s = FLUSH_TIMEOUT_S if self._deployment.config.group.cache.kv_cache_dir else 0
            await self._call(0, "stop", timeout_s=STOP_TIMEOUT_S + flush_s)
            followers = range(1, len(self._actors))
            await all_of(
                *(self._call(rank, "stop", timeout_s=STOP_TIMEOUT_S) for rank in followers)
            )

    def fence(self) -> None:
        """Kill every rank. On other nodes Ray forces a stopped process to die after 5 s."""
        for process in self._local:
            processes.kill(process)
        for actor in self._actors:
            ray.kill(actor)

    async def _load(self, without: frozenset[Shortcut]) -> tuple[str, GroupCapacity]:
        self._check_arithmetic(await self._on_each("prepare"))
        bundle = await asyncio.shield(self._deployment.bundle)
        await self.share_copies()
        stages = self._stages()
        invitations = await all_of(*map(self._invite, stages))
        next_stages = await self._open_pipes([stage[0] for stage in stages])
        plans = [
            RankPlan(
                config=self._deployment.config.group,
                requests=self._deployment.config.requests,
                invitation=invitations[rank // len(stages[0])],
                ranks_on_host=self._placer.ranks_on(place.node_id),
                number_on_host=self._placer.number_on_host(self._seats[rank]),
                first_on_host=all(p.node_id != place.node_id for p in self.places[:rank]),
                visible_gpus=tuple(
                    p.gpu_id for p in self.places if p.gpu_id and p.node_id == place.node_id
                ),
                without=without,
                secret=self._deployment.secret,
                next_stage=next_stages.get(rank),
            )
            for rank, place in enumerate(self.places)
        ]
        tower = self._deployment.tower.wanted
        results = await all_of(
            *(self._call(rank, "start", bundle, plan, tower) for rank, plan in enumerate(plans))
        )
        self.fingerprint = shared_by(await self._on_each("fingerprint"))
        await self.share_copies()  # an adapter may have come meanwhile
        address, capacity = results[0]
        return address, capacity

    async def _send_copies(self, rank: int, folders: list[str]) -> None:
        call = partial(self._call, rank, timeout_s=STARTING_SILENCE_S)
        for folder in await call("keep_copies", folders):
            blocks = blocks_of(folder)
            while block := await asyncio.to_thread(next, blocks, None):
                await call("append_to_copy", folder, *block)
            await call("complete_copy", folder)

    def _check_arithmetic(self, versions: Sequence[int]) -> None:
        for rank, version in enumerate(versions):
            if version != ARITHMETIC_VERSION:
                raise StartupError(
                    f"rank {rank} on {self.places[rank].host} has version {version} of the "
                    f"arithmetic, and the cluster has {ARITHMETIC_VERSION}, so it would give other "
                    "tokens. Install the same release of Lockstep on every node."
                )

    def _stages(self) -> list[range]:
        """Each stage's ranks, from the last stage to the first."""
        size = self._deployment.config.group.tensor_parallel_size
        return [range(first, first + size) for first in range(0, len(self._actors), size)]

    async def _invite(self, stage: range) -> Invitation | None:
        if len(stage) == 1:
            return None
        kind = self._link_kind(stage)
        invitation: Invitation = await self._call(stage[0], "invite", kind, len(stage))
        return invitation

    async def _open_pipes(self, firsts: list[int]) -> dict[int, Address]:
        """Where each stage's first rank sends. The last stage closes the ring."""
        if len(firsts) == 1:
            return {}
        addresses = await all_of(*(self._call(rank, "open_pipe") for rank in firsts))
        return {rank: addresses[index - 1] for index, rank in enumerate(firsts)}

    def _link_kind(self, stage: range) -> LinkKind:
        if self._deployment.config.group.device.device == "cuda":
            return "nccl"
        return "shared_memory" if len({self.places[r].node_id for r in stage}) == 1 else "gloo"

    async def _watch_start(self) -> NoReturn:
        """Raise when a starting rank falls silent, or when they all answer and none does work."""
        watch = StallWatch()
        while True:
            await asyncio.sleep(_LONGEST_BEAT_S)
            ranks = await self._on_each("activity", timeout_s=STARTING_SILENCE_S)
            if self._deployment.bundle.done():  # until then they wait for the launcher's download
                watch.note(ranks, _LONGEST_BEAT_S)

    async def _listen(self, silence_s: float) -> NoReturn:
        """Raise when a rank misses its heartbeat, which does not wait for any step."""
        while True:
            await asyncio.sleep(min(silence_s / 4, _LONGEST_BEAT_S))
            limit_s = max(silence_s, STARTING_SILENCE_S) if self._is_busy else silence_s
            await self._on_each("place", timeout_s=limit_s)

    async def _wait_failed(self, rank: int) -> NoReturn:
        raise StartupError(f"rank {rank} failed: {await self._call(rank, 'wait_failed')}")

    async def _on_each(self, method: str, timeout_s: float | None = None) -> list[Any]:
        ranks = range(len(self._actors))
        return await all_of(*(self._call(r, method, timeout_s=timeout_s) for r in ranks))

    async def _call(
        self, rank: int, method: str, *arguments: Any, timeout_s: float | None = None
    ) -> Any:
        call = getattr(self._actors[rank], method).remote(*arguments)
        return await answer(call, f"rank {rank}", timeout_s)
