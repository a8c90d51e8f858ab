"""One deployment of a model: its options, its bundle and its groups."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from lockstep.cluster.supervision.actors import all_of
from lockstep.cluster.supervision.groups.fleet import Fleet
from lockstep.cluster.supervision.groups.ranks import Deployment
from lockstep.cluster.supervision.groups.tower_choice import TowerChoice
from lockstep.cluster.supervision.models.idling import Idler
from lockstep.cluster.supervision.placement.placer import Placer
from lockstep.cluster.supervision.placement.resources import RankDemand
from lockstep.cluster.supervision.recipes import Options
from lockstep.cluster.supervision.scaling import Autoscaler, ReplicaRange
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.supervision.site import Site
from lockstep.cluster.views import EXAM_TIMEOUT_S, EditionGroups, GroupInfo, RouterView
from lockstep.protos.config import ClusterConfig, Role
from lockstep.protos.errors import StartupError
from lockstep.protos.fingerprints import shared_by
from lockstep.protos.model import ModelBundle

logger = logging.getLogger(__name__)

MAIN_ROLE: Role = "decode"


def roles_of(config: ClusterConfig) -> dict[Role, tuple[ClusterConfig, int]]:
    """Each kind of group that a model has, with its config and its count at the start.

    Scaling and rollouts count the main kind. The others only save time, so they run while the
    edition has room for all of its main groups.
    """
    deployment = config.deployment
    roles = {MAIN_ROLE: (config, ReplicaRange.of(deployment).start)}
    if deployment.prefill_replicas:
        size = deployment.prefill_tensor_parallel_size or config.group.tensor_parallel_size
        own = replace(config, group=replace(config.group, tensor_parallel_size=size))
        roles["prefill"] = (own, deployment.prefill_replicas)
    return roles


class Edition:
    """`on_change` is called whenever `groups` would give something else."""

    bundle: ModelBundle  # once `set_bundle` has been called
    stored_bundle: "ray.ObjectRef[ModelBundle]"

    def __init__(
        self,
        number: int,
        config: ClusterConfig,
        options: Options,
        site: Site,
        router: RouterService,
        on_change: Callable[[], None],
        replaces: "Edition | None" = None,
    ) -> None:
        self.number = number
        self.config = config
        self.options = options
        self.limits = ReplicaRange.of(config.deployment)
        self.autoscaler = Autoscaler(self.limits)
        idle_s = None if self.limits.least else config.deployment.idle_timeout_s
        self.idler = Idler(idle_s, parked=not self.limits.start)
        self.fingerprint = ""  # it stands while no group is ready
        self.is_quiet = False  # no call runs on it, and none can begin
        self._as_deployed: tuple[object, ...] = ()
        self._site = site
        self._router = router
        self._on_change = on_change
        self._roles = roles_of(config)
        self._started: dict[str, list[GroupInfo]] = {}
        self._fingerprints: set[str] = set()
        self._rivals: list[Placer] = list(replaces._placers.values()) if replaces else []
        self._placers: dict[str, Placer] = {role: self._new_placer(role) for role in self._roles}
        site.placers.extend(self._placers.values())
        bundle = asyncio.get_running_loop().create_future()
        label = config.model_name if replaces is None else f"{config.model_name}, edition {number}"
        self._tower = TowerChoice()
        self.fleets = {
            role: Fleet(
                Deployment(own, bundle, site.supervisor, site.secret, site.hub, label, self._tower),
                self._placers[role],
                partial(self._publish, role),
                lambda: self.view,
                site.numbering,
            )
            for role, (own, _) in self._roles.items()
        }

    @property
    def fleet(self) -> Fleet:
        """Its main groups."""
        return self.fleets[MAIN_ROLE]

    @property
    def placer(self) -> Placer:
        return self._placers[MAIN_ROLE]

    @property
    def view(self) -> RouterView | None:
        """As its router last saw it."""
        return self._router.view.editions.get(self.number) if self._router.view else None

    @property
    def has_bundle(self) -> bool:
        """Whether `set_bundle` has been called. A cluster's first editions start before that."""
        return self.fleet.deployment.bundle.done()

    @property
    def is_amended(self) -> bool:
        """Whether it has weights or adapters that its options would not load again."""
        return (self.bundle.version, self.bundle.adapters) != self._as_deployed

    def set_bundle(self, bundle: ModelBundle) -> None:
        """Groups that start from now on load this."""
        self.bundle, self.stored_bundle = bundle, ray.put(bundle)
        self._as_deployed = self._as_deployed or (bundle.version, dict(bundle.adapters))
        for fleet in self.fleets.values():
            future = fleet.deployment.bundle
            if future.done() and future.result() is not self.stored_bundle:
                future = asyncio.get_running_loop().create_future()
                fleet.deployment = replace(fleet.deployment, bundle=future)
            if not future.done():
                future.set_result(self.stored_bundle)

    def groups(self, patient: bool) -> EditionGroups:
        """For the router."""
        return EditionGroups(tuple(self._all_started()), self.fingerprint, patient)

    async def start(self) -> None:
        """Start the groups of a cluster's first edition, or raise the first error."""
        if self.limits.start:
            # Each of these must start, so a tower that does not fit one of them is given up.
            self._tower.voters = sum(count for _, count in self._roles.values())
            await all_of(*(self.fleets[role].start(n) for role, (_, n) in self._roles.items()))

    @contextlib.asynccontextmanager
    async def taking_room(self, groups: int) -> AsyncIterator[None]:
        """For the length of the rollout to this edition. Raise if its groups can never fit."""
        is_cramped = self._site.cramped_turn.locked() or not self.placer.has_room(groups)
        async with self._site.cramped_turn if is_cramped else contextlib.nullcontext():
            self.placer.check(groups, after_rollouts=True)
            for rival in self._rivals:
                rival.is_replaced = True
            try:
                yield
            finally:
                for rival in self._rivals:
                    rival.is_replaced = False

    def keep_helpers(self, wanted: bool) -> None:
        """Start or stop the other roles' groups. If they lack room, the model does without."""
        for role, (_, count) in self._roles.items():
            if role != MAIN_ROLE and self.fleets[role].replicas != count * wanted:
                with contextlib.suppress(StartupError):
                    self.fleets[role].resize(count * wanted)

    def require_exam(self, exam: object) -> None:
        """Until `waive_exam`, a group that starts must pass this before it serves."""

        async def examine(group: GroupInfo) -> None:
            call = "examine", self.number, group, exam
            compared = await self._router.ask(*call, timeout_s=2 * EXAM_TIMEOUT_S)
            requests = f"{compared} request{'s' * (compared != 1)}"
            alike = f", with the old groups' answers to {requests}" if compared else ""
            logger.info("g%d has passed its check%s", group.slot, alike)

        for fleet in self.fleets.values():
            fleet.examine = examine

    def waive_exam(self) -> None:
        """Let go of the exam, and of its prompts, for each fleet whose groups have all passed."""
        for role, (_, count) in self._roles.items():
            if role == MAIN_ROLE or self.fleets[role].census().serving >= count:
                self.fleets[role].examine = None

    def status(self) -> list[dict[str, Any]]:
        """Its groups."""
        whose = {"model": self.config.model_name, "edition": self.number}
        return [
            group | whose | {"role": role}
            for role, fleet in self.fleets.items()
            for group in fleet.status()
        ]

    def describe(self) -> dict[str, Any]:
        """What it is, for `/status`."""
        return {
            "edition": self.number,
            "source": self.config.model.model,
            "version": self.bundle.version if self.has_bundle else None,
            "fingerprint": self.fingerprint or None,
        }

    async def stop(self) -> None:
        await asyncio.gather(*(fleet.stop() for fleet in self.fleets.values()))
        ours = self._placers.values()
        self._site.placers[:] = [placer for placer in self._site.placers if placer not in ours]
        self._rivals = []

    def note_fingerprints(self) -> None:
        """A group that has left still counts while a running reply may hold its tokens."""
        found = {group.fingerprint for group in self._all_started()}
        if self.is_quiet and found:
            self._fingerprints = set()
        if found <= self._fingerprints:
            return
        self._fingerprints |= found
        self.fingerprint = shared_by(self._fingerprints)
        if len(self._fingerprints) > 1 and not self.is_quiet:
            logger.warning(
                "The groups have different fingerprints (%s), as groups on different cards do, so "
                "a reply's tokens depend on the group that serves it. Replies now carry %s.",
                ", ".join(sorted(self._fingerprints)),
                self.fingerprint,
            )

    def _all_started(self) -> list[GroupInfo]:
        return [group for groups in self._started.values() for group in groups]

    def _publish(self, role: Role, groups: list[GroupInfo]) -> None:
        self._started[role] = [replace(group, role=role) for group in groups]
        self.note_fingerprints()
        self._on_change()

    def _new_placer(self, role: Role) -> Placer:
        config = self._roles[role][0]
        return Placer(
            config.deployment.name,
            RankDemand.of(config.group, self._site.shared_ray),
            config.group.ranks,
            model=config.model_name,
            stages=config.group.pipeline_parallel_size,
            timeout_s=config.deployment.placement_timeout_s,
            # The edition that it replaces is about to go, and so gets no share of a host's cores.
            sharers=lambda: [p for p in self._site.placers if p not in self._rivals],
            serials=self._site.numbering.placements,
        )
