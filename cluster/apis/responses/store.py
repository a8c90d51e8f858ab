"""Stored responses: in memory, bounded in size and in age, and each for its owner alone."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from lockstep.protos.config import DoorConfig
from lockstep.protos.tenants import Owner

_ENTRY_BYTES = 1024  # about what Python needs for an entry, or for an item, beside its JSON

_Name = tuple[Owner, str]  # with a response's id


@dataclass(frozen=True)
class Stored:
    """A response as JSON, whose size is known and which no later request can change."""

    document: bytes
    earlier_items: bytes  # a list of all the items that it answered, earlier turns' included
    output: Mapping[str, bytes]  # its own items by id, as a later turn takes them

    @cached_property
    def size_bytes(self) -> int:
        pieces = (self.document, self.earlier_items, *self.output.values())
        return sum(map(len, pieces)) + _ENTRY_BYTES * (1 + len(self.output))


class Responses(Protocol):
    """A `ResponseStore`, perhaps in another process. `get` and `delete` may then block."""

    max_bytes: int

    def put(self, owner: Owner, response_id: str, stored: Stored) -> bool: ...

    def get(self, owner: Owner, response_id: str) -> Stored | None: ...

    def delete(self, owner: Owner, response_id: str) -> bool: ...

    def trim(self) -> None: ...

    async def settle(self) -> None:
        """Return once every door would find what has been put."""


@dataclass(slots=True)
class _Shelf:
    """One tenant's responses, the oldest first."""

    size_bytes: int = 0
    names: OrderedDict[_Name, None] = field(default_factory=OrderedDict)


class ResponseStore:
    """The tenant that holds most makes room for a new response, with its oldest.

    Threads may share it.
    """

    def __init__(
        self, max_bytes: int, max_age_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.size_bytes = 0
        self.max_bytes = max_bytes
        self._max_age_s = max_age_s
        self._clock = clock
        # The oldest first: when each expires, and the response.
        self._entries: OrderedDict[_Name, tuple[float, Stored]] = OrderedDict()
        self._shelves: dict[str, _Shelf] = {}  # of the tenants that hold any
        self._lock = threading.RLock()

    @classmethod
    def of(cls, config: DoorConfig) -> "ResponseStore":
        return cls(int(config.response_store_mib * 2**20), config.response_store_ttl_s)

    def put(self, owner: Owner, response_id: str, stored: Stored) -> bool:
        """False, and nothing makes room, if the response is larger than the whole store."""
        if (size_bytes := stored.size_bytes) > self.max_bytes:
            return False

        def would_hold(tenant: str) -> int:
            return self._shelves[tenant].size_bytes + size_bytes * (tenant == owner.tenant)

        with self._lock:
            self.trim()
            while self.size_bytes + size_bytes > self.max_bytes:
                self._forget(next(iter(self._shelves[max(self._shelves, key=would_hold)].names)))
            self._entries[owner, response_id] = self._clock() + self._max_age_s, stored
            shelf = self._shelves.setdefault(owner.tenant, _Shelf())
            shelf.names[owner, response_id] = None
            shelf.size_bytes += size_bytes
            self.size_bytes += size_bytes
        return True

    def get(self, owner: Owner, response_id: str) -> Stored | None:
        with self._lock:
            self.trim()
            entry = self._entries.get((owner, response_id))
        return entry[1] if entry else None

    def delete(self, owner: Owner, response_id: str) -> bool:
        """Whether there was such a response."""
        with self._lock:
            if (stored := self.get(owner, response_id)) is not None:
                self._forget((owner, response_id))
        return stored is not None

    def trim(self) -> None:
        """Forget what has expired."""
        with self._lock:
            while self._entries:
                name, (expires_s, _) = next(iter(self._entries.items()))
                if self._clock() < expires_s:
                    break
                self._forget(name)

    async def settle(self) -> None:
        """Nothing is ever on its way to a store in this process."""

    def _forget(self, name: _Name) -> None:
        size_bytes, tenant = self._entries.pop(name)[1].size_bytes, name[0].tenant
        shelf = self._shelves[tenant]
        del shelf.names[name]
        shelf.size_bytes -= size_bytes
        self.size_bytes -= size_bytes
        if not shelf.names:
            del self._shelves[tenant]


@dataclass(frozen=True, slots=True)
class OwnResponses:
    """The store as one request sees it."""

    store: Responses
    owner: Owner
    # A body names the items of one response one after another, and each would fetch it again.
    _latest: dict[str, Stored | None] = field(default_factory=dict, compare=False)

    def put(self, response_id: str, stored: Stored) -> bool:
        return self.store.put(self.owner, response_id, stored)

    def get(self, response_id: str) -> Stored | None:
        if response_id not in self._latest:
            self._latest.clear()
            self._latest[response_id] = self.store.get(self.owner, response_id)
        return self._latest[response_id]


def not_stored(name: str) -> str:
    """The same words whatever the cause, so that they tell nothing of another key's responses."""
    causes = "it was never stored for this key, or was deleted, or has expired"
    return f"{name[:100]!r} is not found: {causes}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id, which tells its response."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item: str) -> str:
    """The id of the response that has the item with this id."""
    return "resp_" + item.partition("_")[2].partition("_")[0]
