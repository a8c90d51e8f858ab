"""The text side: a request layer for each edition, behind a directory, and the doors onto it."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from lockstep.cluster.apis.responses.store import Responses
from lockstep.cluster.directory import Directory
from lockstep.cluster.doors.serve import Doors, open_doors
from lockstep.cluster.monitor import Monitor
from lockstep.cluster.polling import wait_until
from lockstep.cluster.requests.admission import Admission
from lockstep.cluster.requests.layer import SHUTTING_DOWN, RequestLayer
from lockstep.cluster.router.collector import thaw_soon
from lockstep.cluster.views import DirectoryView, Lineup, Listing, RouterAddress
from lockstep.protos.config import ClusterConfig, DoorConfig
from lockstep.protos.errors import LockstepError
from lockstep.protos.model import ModelBundle
from lockstep.protos.tenants import TenantTable
from lockstep.protos.text.requests import RequestObserver
from lockstep.protos.tokens.sequences import TokenBackend


class Footing(NamedTuple):
    """What an edition's request layer stands on, in the order of its arguments."""

    backend: TokenBackend
    observer: RequestObserver
    admission: Admission
    fingerprint: Callable[[], str]
    sequence_ids: Iterator[int] | None = None


class Ground(Protocol):
    """The token side, or a link to it."""

    def footing(self, number: int, model: str) -> Footing: ...

    def count_refusal(self, model: str, error: LockstepError) -> None:
        """A call was refused before it reached a request layer."""


class Front(Protocol):
    """All the doors, as the router sees them: one `TextSide`, or a hub of several."""

    @property
    def num_in_flight(self) -> int:
        """Requests that are held, being prepared, waiting or running."""

    def listings(self) -> Sequence[Listing]: ...

    def view(self) -> DirectoryView: ...

    async def open(self, monitor: Monitor) -> RouterAddress:
        """Begin to listen. A port in use raises `StartupError`."""

    async def add(self, number: int, config: ClusterConfig, bundle: ModelBundle) -> None:
        """Get ready for an edition, or give a known one a new bundle."""

    async def abort_all(self, number: int) -> None:
        """End every request of an edition, with the reason "abort"."""

    async def remove(self, number: int) -> None: ...

    async def set_lineup(self, lineup: Lineup) -> None: ...

    async def set_tenants(self, table: TenantTable) -> None: ...

    async def abort_elsewhere(self, key: str) -> bool:
        """As `Monitor.abort_elsewhere`."""

    async def finish(self, timeout_s: float) -> None:
        """Give what is in flight this long to end, and fail the rest."""

    async def close(self, grace_s: float) -> None:
        """Stop listening, and give the ends of replies this long to go out."""


class TextSide:
    """The `Front` of one process. It reaches the token side only through `ground`."""

    def __init__(
        self, config: DoorConfig, ground: Ground, store: Responses | None = None, door: int = 0
    ) -> None:
        self.config = config
        self.directory = Directory(ground.count_refusal)
        self._ground = ground
        self._store = store
        self._door = door
        self._layers: dict[int, RequestLayer] = {}
        self._doors: Doors | None = None

    @property
    def num_in_flight(self) -> int:
        return self.directory.num_waiting + sum(x.num_in_flight for x in self._layers.values())

    def listings(self) -> Sequence[Listing]:
        return self.directory.listings()

    def view(self) -> DirectoryView:
        return self.directory.view()

    async def open(self, monitor: Monitor) -> RouterAddress:
        self._doors = await open_doors(self.directory, self.config, monitor, self._store)
        return RouterAddress.here(self._doors.http_port, self._doors.grpc_port)

    async def add(self, number: int, config: ClusterConfig, bundle: ModelBundle) -> None:
        if (known := self._layers.get(number)) is not None:
            known.set_bundle(bundle)
            return
        footing = self._ground.footing(number, config.model_name)
        # Reading a tokenizer takes long enough to be felt in the other editions' streams.
        layer = await asyncio.to_thread(RequestLayer, bundle, config.requests, *footing)
        self._layers[number] = layer
        self.directory.add(number, layer)
        if self._door == 0:  # every door would say the same
            layer.log_parsers()

    async def abort_all(self, number: int) -> None:
        self._layers[number].abort_all()

    async def remove(self, number: int) -> None:
        self.directory.remove(number)
        if (layer := self._layers.pop(number, None)) is not None:
            layer.close()
        thaw_soon()

    async def set_lineup(self, lineup: Lineup) -> None:
        self.directory.set_lineup(lineup)

    async def set_tenants(self, table: TenantTable) -> None:
        self.config = replace(self.config, tenants=table)
        if self._doors is not None:
            self._doors.keys.set_tenants(table)

    async def abort_elsewhere(self, key: str) -> bool:
        return False

    async def finish(self, timeout_s: float, reason: str = SHUTTING_DOWN) -> None:
        self.directory.close()
        await wait_until(lambda: not self.num_in_flight, timeout_s)
        for layer in self._layers.values():
            layer.close(reason)

    async def close(self, grace_s: float) -> None:
        doors, self._doors = self._doors, None
        if doors is not None:
            await doors.close(grace_s)
