"""Stored responses: in memory, bounded in size and in age, and each for its owner alone."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from lockstep.protos.config import DoorConfig

_ENTRY_BYTES = 1024  # about what Python needs for an entry, or for an item, beside its JSON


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

    def put(self, owner: bytes, response_id: str, stored: Stored) -> bool: ...

    def get(self, owner: bytes, response_id: str) -> Stored | None: ...

    def delete(self, owner: bytes, response_id: str) -> bool: ...

    def trim(self) -> None: ...

    async def settle(self) -> None:
        """Return once every door would find what has been put."""


class ResponseStore:
    """The oldest responses make room for new ones. Threads may share it."""

    def __init__(
        self, max_bytes: int, max_age_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.size_bytes = 0
        self.max_bytes = max_bytes
        self._max_age_s = max_age_s
        self._clock = clock
        # By owner and id, the oldest first: when each expires, and the response.
        self._entries: OrderedDict[tuple[bytes, str], tuple[float, Stored]] = OrderedDict()
        self._lock = threading.RLock()

    @classmethod
    def of(cls, config: DoorConfig) -> "ResponseStore":
        return cls(int(config.response_store_mib * 2**20), config.response_store_ttl_s)

    def put(self, owner: bytes, response_id: str, stored: Stored) -> bool:
        """False, and nothing makes room, if the response is larger than the whole store."""
        if stored.size_bytes > self.max_bytes:
            return False
        with self._lock:
            self._entries[owner, response_id] = self._clock() + self._max_age_s, stored
            self.size_bytes += stored.size_bytes
            self.trim()
        return True

    def get(self, owner: bytes, response_id: str) -> Stored | None:
        with self._lock:
            self.trim()
            entry = self._entries.get((owner, response_id))
        return entry[1] if entry else None

    def delete(self, owner: bytes, response_id: str) -> bool:
        """Whether there was such a response."""
        with self._lock:
            if (stored := self.get(owner, response_id)) is not None:
                del self._entries[owner, response_id]
                self.size_bytes -= stored.size_bytes
        return stored is not None

    def trim(self) -> None:
        """Forget what is past either bound."""
        with self._lock:
            while self._entries:
                expires_s, stored = next(iter(self._entries.values()))
                if self.size_bytes <= self.max_bytes and self._clock() < expires_s:
                    break
                self._entries.popitem(last=False)
                self.size_bytes -= stored.size_bytes

    async def settle(self) -> None:
        """Nothing is ever on its way to a store in this process."""


@dataclass(frozen=True, slots=True)
class OwnResponses:
    """The store as one request sees it."""

    store: Responses
    owner: bytes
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
