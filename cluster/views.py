"""What the supervisor and the router tell each other."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.protos.config import Role
from lockstep.protos.model import Adapter
from lockstep.protos.tokens.sequences import GroupCapacity, GroupLoad

EXAM_TIMEOUT_S = 600.0  # for an edition to answer the trial requests of a rollout


@dataclass(frozen=True, slots=True)
class GroupInfo:
    """A started group. Its slot outlives it; a rebuild has the same slot and a higher epoch."""

    slot: int
    epoch: int
    address: str
    capacity: GroupCapacity
    draining: bool = False
    fingerprint: str = ""  # that it has proved; groups on different cards have different ones
    role: Role = "decode"


@dataclass(frozen=True, slots=True)
class GroupView:
    """A group as the router sees it."""

    slot: int
    epoch: int
    serving: bool  # connected, and not fenced
    draining: bool
    assigned: int  # sequences; a draining group with none may be stopped
    capacity: GroupCapacity
    load: GroupLoad
    at_fault: bool = False  # an audit has convicted it, so it works only if no other group can
    role: Role = "decode"
    lending: int = 0  # requests elsewhere that may still be fetching its pages

    @property
    def running(self) -> int:
        """Sequences being computed. The group's last report may predate an abort."""
        return min(self.load.running, self.assigned)

    @property
    def waiting(self) -> int:
        """Its other sequences, the preempted among them."""
        return self.assigned - self.running


@dataclass(frozen=True, slots=True)
class AuditView:
    """What audits are doing."""

    pending: int  # waiting or running
    open_cases: int  # mismatches that are being looked into
    verdicts: tuple[str, ...]  # the latest of this router, oldest first


@dataclass(frozen=True, slots=True)
class RouterView:
    """The router's gauges, which also drive scaling."""

    groups: tuple[GroupView, ...]
    queued_requests: int  # in the router, because no group has room
    queued_tokens: int
    # Over the groups that serve and do not drain, the sound ones if any; 0 when there is none.
    kv_usage: float  # pages in use, 0 to 1
    seat_usage: float  # sequences assigned over `max_num_seqs`; may pass 1
    sequences: int = 0  # unfinished, wherever they are
    audits: AuditView | None = None


class AdaptersInUse(NamedTuple):
    """The adapters of requests that have begun to answer, and of those that have not."""

    running: set[Adapter]
    waiting: set[Adapter]


class RouterAddress(NamedTuple):
    """Where a started router listens."""

    pid: int
    http_port: int
    grpc_port: int
    relay: tuple[str, int] | None = None  # where doors in other processes find it

    @classmethod
    def here(
        cls, http_port: int, grpc_port: int, relay: tuple[str, int] | None = None
    ) -> "RouterAddress":
        return cls(os.getpid(), http_port, grpc_port, relay)


@dataclass(frozen=True, slots=True)
class Listing:
    """A served model, and the edition that takes its new calls."""

    names: tuple[str, ...]  # its own first, then its other names and its adapters'
    edition: int
    held: str = ""  # why its calls wait, if they do: the rest of a sentence that its name begins
    max_waiting: int = 0
    wait_s: float = 0.0

    @property
    def name(self) -> str:
        """The model as metrics, `/status` and the supervisor name it."""
        return self.names[0]


@dataclass(frozen=True, slots=True)
class Lineup:
    """Every served model. `serial` rises with each change."""

    serial: int = 0
    listings: tuple[Listing, ...] = ()


@dataclass(frozen=True, slots=True)
class DirectoryView:
    """The doors' calls, once they follow the lineup of this `serial`."""

    serial: int = 0
    calls: Mapping[int, int] = field(default_factory=dict)  # unfinished, by edition
    waiting: Mapping[str, int] = field(default_factory=dict)  # for a held model, by its name
    arrivals: Mapping[str, int] = field(default_factory=dict)  # so far, by model


@dataclass(frozen=True, slots=True)
class EditionGroups:
    """An edition's started groups."""

    groups: tuple[GroupInfo, ...] = ()
    fingerprint: str = ""  # that its replies carry. It stands while no group is ready.
    patient: bool = False  # new requests wait for a group, rather than being refused


@dataclass(frozen=True, slots=True)
class Roster:
    """All that the router is to follow. It has its lineup's serial."""

    lineup: Lineup = Lineup()
    editions: Mapping[int, EditionGroups] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ClusterView:
    """The router's process now: each edition's router, and the doors."""

    editions: Mapping[int, RouterView]
    doors: DirectoryView
    in_flight: Mapping[str, int] = field(default_factory=dict)  # HTTP requests and RPCs, by tenant


class Census(NamedTuple):
    """An edition's groups, counted for the decisions on rollouts and idleness."""

    groups: int = 0  # those that are to stay, which the next two are among
    serving: int = 0
    unplaced: int = 0  # Ray has not yet found room for them
    leaving: int = 0  # they still hold their seats
    error: str = ""  # why one of them is not to be expected

    @property
    def starting(self) -> int:
        return self.groups - self.serving - self.unplaced
