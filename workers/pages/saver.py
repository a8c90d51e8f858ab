"""Keeps one tier up to date with the pool."""

import logging
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from lockstep.workers.pages.form import Bytes, Form, Name
from lockstep.workers.pages.jobs import Copying, Runner

logger = logging.getLogger(__name__)

# Only a tier that hangs has so many names waiting, and then the oldest are dropped.
MAX_QUEUED = 2**18
# After a failed write a tier is left alone for this long. The engine also stops waiting for a
# write that has taken this long.
REST_S = 5.0

# Gives memory for so many records of one kind, a row for each.
RowMaker = Callable[[int, int], Bytes]


class Source(Protocol):
    """A place that records come from. They are not checked yet."""

    @property
    def label(self) -> str: ...

    def has(self, name: Name) -> bool: ...

    def fetch(self, names: Sequence[Name]) -> list[Bytes | None]: ...

    def drop(self, name: Name) -> None: ...


class Tier(Source, Protocol):
    """A place that keeps records."""

    def touch(self, name: Name) -> bool:
        """Make a record the last to be evicted, and say whether it is there."""

    def put(self, name: Name, record: Bytes) -> None:
        """Keep a copy of a record, or raise `OSError`."""

    def clear(self) -> None: ...


class Saver:
    """Saves the records that it is told of, in order. `then` is the saver of the next tier down."""

    def __init__(
        self,
        tier: Tier,
        form: Form,
        read: Callable[[Sequence[Name], RowMaker], list[Bytes | None]],
        count: Callable[[str, int], None],
        runner: Runner,
        clock: Callable[[], float],
        then: "Saver | None",
    ) -> None:
        self._tier, self._form, self._read, self._count = tier, form, read, count
        self._runner, self._clock, self._then = runner, clock, then
        self._queue: OrderedDict[Name, bool] = OrderedDict()  # whether to keep it or to drop it
        self._rows: dict[int, Bytes] = {}  # by kind
        self._must_clear = False
        self.is_clearing = False  # from `clear` until the tier is empty
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._progress_s = 0.0
        self._failed_s = -math.inf

    @property
    def is_busy(self) -> bool:
        """Whether it has work, and is getting on with it."""
        return not self._idle.is_set() and self._clock() - self._progress_s < REST_S

    def add(self, names: Iterable[Name], keep: bool = True) -> None:
        with self._lock:
            for name in names:
                self._queue[name] = keep
                self._queue.move_to_end(name)
            while len(self._queue) > MAX_QUEUED:
                self._queue.popitem(last=False)
                self._count("unsaved_pages", 1)
            self._start()

    def clear(self) -> None:
        """Empty the tier, after any write that is under way."""
        with self._lock:
            self._queue.clear()
            self._must_clear = self.is_clearing = True
            self._start()

    def wait(self, timeout_s: float) -> bool:
        """Say whether it finished in time."""
        return self._idle.wait(timeout_s)

    def close(self) -> None:
        with self._lock:
            self._queue.clear()
        self._runner.close()

    def _start(self) -> None:
        if (self._queue or self._must_clear) and self._idle.is_set():
            self._idle.clear()
            self._progress_s = self._clock()
            self._runner.run(self._work())

    def _work(self) -> Copying:
        while True:
            with self._lock:
                must_clear, self._must_clear, batch = self._must_clear, False, self._take()
                if not (batch or must_clear):
                    self._idle.set()
                    return
            if must_clear:
                self._tier.clear()
                with self._lock:
                    self.is_clearing = self._must_clear
            self._save(batch)
            if self._then:
                self._then.add(name for name, keep in batch.items() if keep)
            self._progress_s = self._clock()
            yield

    def _take(self) -> dict[Name, bool]:
        batch, room = {}, 1.0
        while self._queue and room > 0:
            name, batch[name] = self._queue.popitem(last=False)
            room -= 1 / self._form.batch_size(name.kind)
        return batch

    def _reused_rows(self, kind: int, count: int) -> Bytes:
        """Every batch passes through the same memory, since the system must clear what is new."""
        if len(self._rows.get(kind, ())) < count:
            self._rows[kind] = self._form.new_rows(kind, count)
        return self._rows[kind][:count]

    def _save(self, batch: dict[Name, bool]) -> None:
        new, saved = [], 0
        for name, keep in batch.items():
            if not keep:
                self._tier.drop(name)
            elif not self._tier.touch(name):
                new.append(name)
        try:
            if new and self._clock() - self._failed_s > REST_S:
                for name, record in zip(new, self._read(new, self._reused_rows), strict=True):
                    if record is not None:
                        self._tier.put(name, record)
                        saved += 1
        except Exception as error:
            if self._failed_s < 0:
                logger.warning("KV pages cannot be kept in the %s: %s", self._tier.label, error)
            self._failed_s = self._clock()
        self._count(f"pages_to_{self._tier.label}", saved)
        self._count("unsaved_pages", len(new) - saved)
