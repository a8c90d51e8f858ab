"""The memory that resized pictures take: those of running requests, and those kept for reuse."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable

from lockstep.cluster.requests.bounds.portions import Portions
from lockstep.cluster.requests.media import limits
from lockstep.cluster.requests.media.shown import Shown
from lockstep.protos.errors import QueueFullError

ROOM_FLAG = "--max-picture-memory-mib"


class Room:
    """Bytes that requests wait for, and then hold by name until they end."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._bytes = Portions(size_bytes, keeps_some_free=True)
        self._give_backs: dict[Hashable, Callable[[], None]] = {}

    async def hold(self, holder: Hashable, size_bytes: int) -> None:
        """Wait for the bytes, which the caller must `release`."""
        try:
            async with asyncio.timeout(limits.ROOM_TIMEOUT_S):
                self._give_backs[holder] = await self._bytes.take(size_bytes)
        except TimeoutError:
            raise QueueFullError(f"other requests' pictures fill {ROOM_FLAG}") from None

    def release(self, holder: Hashable) -> None:
        """Free what the holder has, if anything."""
        if (give_back := self._give_backs.pop(holder, None)) is not None:
            give_back()

    def close(self) -> None:
        """Refuse those that wait."""
        self._bytes.close()


class Recent:
    """The pictures that were last prepared. A chat sends all of its pictures on every turn."""

    def __init__(self) -> None:
        self._pictures: OrderedDict[Hashable, Shown] = OrderedDict()
        self._size_bytes = 0

    def get(self, key: Hashable) -> Shown | None:
        if key in self._pictures:
            self._pictures.move_to_end(key)
        return self._pictures.get(key)

    def put(self, key: Hashable, shown: Shown) -> None:
        if key not in self._pictures:
            self._pictures[key] = shown
            self._size_bytes += shown.size_bytes
        while self._size_bytes > limits.CACHE_BYTES:
            self._size_bytes -= self._pictures.popitem(last=False)[1].size_bytes
