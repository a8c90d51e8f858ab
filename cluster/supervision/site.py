"""What every model and actor of one cluster has in common."""

import asyncio
from dataclasses import dataclass, field

from lockstep.cluster.supervision.actors import Actor
from lockstep.cluster.supervision.groups.fleet import Numbering
from lockstep.cluster.supervision.hub import HubSettings
from lockstep.cluster.supervision.placement.placer import Placer
from lockstep.protos.config import ClusterConfig


@dataclass(frozen=True)
class Site:
    """Of `config`, only the parts that all models share count."""

    config: ClusterConfig
    supervisor: Actor
    secret: str = field(repr=False)
    hub: HubSettings
    shared_ray: bool
    label: str  # the first models' names, which Ray's dashboard shows beside the shared actors
    numbering: Numbering = field(default_factory=Numbering)
    placers: list[Placer] = field(default_factory=list)  # one for each fleet
    resolved: asyncio.Event = field(default_factory=asyncio.Event)  # the first models' bundles
    # Rollouts that lack spare room take turns, or each could be given what the other has freed.
    cramped_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
