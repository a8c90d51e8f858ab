"""The memory that resized pictures take: those of running requests, and those kept for reuse."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Hashable

from lockstep.cluster.requests.media import limits
from lockstep.cluster.requests.media.shown import Shown
from lockstep.protos.errors import QueueFullError, UnavailableError

ROOM_FLAG = "--max-picture-memory-mib"


class Room:
    """Bytes that requests hold by name, and wait for in the order of their coming."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._free_bytes = size_bytes
        self._held: dict[Hashable, int] = {}
        self._waiting: deque[tuple[Hashable, int, asyncio.Future[None]]] = deque()

    async def hold(self, holder: Hashable, size_bytes: int) -> None:
        """Wait for the bytes. However this ends, the caller must `release` them."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((holder, size_bytes, turn))
        self._grant()
        try:
            async with asyncio.timeout(limits.ROOM_TIMEOUT_S):
                await turn
        except TimeoutError:
            raise QueueFullError(f"other requests' pictures fill {ROOM_FLAG}") from None

    def release(self, holder: Hashable) -> None:
        """Free what the holder has, if anything."""
        self._free_bytes += self._held.pop(holder, 0)
        self._grant()

    def close(self) -> None:
        """Refuse those that wait."""
        while self._waiting:
            if not (turn := self._waiting.popleft()[2]).done():
                turn.set_exception(UnavailableError("the server is shutting down"))

    def _grant(self) -> None:
        while self._waiting:
            holder, size_bytes, turn = self._waiting[0]
            if not turn.cancelled():
                if size_bytes > self._free_bytes:
                    return
                self._held[holder] = size_bytes
                self._free_bytes -= size_bytes
                turn.set_result(None)
            self._waiting.popleft()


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
