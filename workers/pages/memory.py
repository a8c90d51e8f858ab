"""The tier in host memory."""

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence

from lockstep.workers.pages.form import Bytes, Name

# What the books take for each record, which matters only for tiny ones.
_OVERHEAD_BYTES = 400


class MemoryTier:
    """Keeps the records that were used last, up to a size."""

    label = "memory"

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.evicted: deque[Name] = deque()  # for the engine to empty
        self._records: OrderedDict[Name, Bytes] = OrderedDict()
        self._used_bytes = 0
        self._lock = threading.Lock()

    def has(self, name: Name) -> bool:
        return name in self._records

    def fetch(self, names: Sequence[Name]) -> list[Bytes | None]:
        return [self._records.get(name) for name in names]

    def touch(self, name: Name) -> bool:
        with self._lock:
            if is_here := name in self._records:
                self._records.move_to_end(name)
            return is_here

    def put(self, name: Name, record: Bytes) -> None:
        record = record.copy()
        with self._lock:
            self._remove(name)
            self._records[name] = record
            self._used_bytes += len(record) + _OVERHEAD_BYTES
            while self._used_bytes > self.limit_bytes:
                self._remove(next(iter(self._records)))

    def drop(self, name: Name) -> None:
        with self._lock:
            self._remove(name)

    def clear(self) -> None:
        with self._lock:
            self.evicted += self._records
            self._records, self._used_bytes = OrderedDict(), 0

    def _remove(self, name: Name) -> None:
        if (record := self._records.pop(name, None)) is not None:
            self._used_bytes -= len(record) + _OVERHEAD_BYTES
            self.evicted.append(name)
