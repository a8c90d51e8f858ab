"""All that a group keeps or finds outside its pool, and the copies in both directions."""

import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache
from typing import Protocol

import numpy as np

from lockstep.protos.config import FLUSH_TIMEOUT_S
from lockstep.protos.tokens.sequences import PAGE_COUNTERS
from lockstep.workers.pages.form import STATE, Bytes, Name, Records, payload_of
from lockstep.workers.pages.inventory import KEY_BYTES, Inventory, Stay
from lockstep.workers.pages.jobs import Copying, Runner, Threads
from lockstep.workers.pages.load import Load
from lockstep.workers.pages.memory import MemoryTier
from lockstep.workers.pages.ranks import PageNumbers
from lockstep.workers.pages.saver import RowMaker, Saver, Source, Tier

logger = logging.getLogger(__name__)

LOADERS = 4
WARY_S = 600.0  # how long a group that an audit has put in doubt moves no pages
_READY_RETRY_S = 0.001


class Caches(Protocol):
    """The pool's memory, over all ranks. See `GroupCaches`."""

    def read(self, kind: int, places: PageNumbers, payloads: Bytes) -> None: ...

    def write(self, kind: int, places: PageNumbers, payloads: Bytes) -> None: ...


class Remote(Source, Protocol):
    """Another group."""

    def close(self) -> None: ...


class PageStore:
    """The engine's thread only hands it work. Other groups call `offers` and `lend`.

    Pages are saved while they are still in the pool, so that an eviction waits for nothing. That
    is as soon as they are computed, unless the only tier is too small to hold the pool as well as
    what has left it. Then a page waits until most of the pool has been used since.
    """

    # A page that another group asks for may be in the step that is under way.
    ready_timeout_s = 2.0

    def __init__(
        self,
        records: Records,
        caches: Caches,
        pool_pages: int,
        memory: MemoryTier | None = None,
        folder: Tier | None = None,
        dial: Callable[[str, Sequence[Name]], Remote] | None = None,
        new_runner: Callable[[int, str], Runner] = Threads,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.form, self.inventory = records.form, Inventory(records.form)
        self.memory, self.folder = memory, folder
        self.address = ""  # at which other groups reach it
        self.counts = dict.fromkeys(PAGE_COUNTERS, 0)
        self.on_close = ExitStack()
        self._records, self._caches, self._dial, self._clock = records, caches, dial, clock
        self._tiers: list[Tier] = [tier for tier in (memory, folder) if tier]
        self._counting = threading.Lock()
        self._loaders = new_runner(LOADERS, "lockstep-page-loads")
        self._copying: set[Load] = set()
        self._savers: list[Saver] = []  # the first hands its names to the second
        for tier in reversed(self._tiers):
            runner, then = new_runner(1, "lockstep-page-saves"), next(iter(self._savers), None)
            saver = Saver(tier, self.form, self._records_of, self.count, runner, clock, then)
            self._savers.insert(0, saver)
        self._recent: OrderedDict[Name, None] = OrderedDict()  # not yet near eviction
        self._most_recent = 0
        self._wary_until_s = -math.inf
        if memory and not folder and (kinds := self.form.paged_kinds):
            room = memory.limit_bytes // sum(map(self.form.record_bytes, kinds))
            self._most_recent = max(0, pool_pages - room // 2) * len(kinds)

    @property
    def is_saving(self) -> bool:
        return any(saver.is_busy for saver in self._savers)

    @property
    def is_stuck(self) -> bool:
        """Whether every loader is held up in a load that was given up on."""
        return sum(load.is_stopped for load in tuple(self._copying)) >= LOADERS

    @property
    def is_wary(self) -> bool:
        """Whether `distrust` was called lately. Then it neither saves, lends nor loads."""
        return self._clock() < self._wary_until_s

    def count(self, counter: str, pages: int) -> None:
        with self._counting:
            self.counts[counter] += pages

    def save(self, names: Sequence[Name]) -> None:
        """Note that these ready pages were made or used just now, the last of them latest."""
        names = [name for name in names if self.offers(name)]
        if self._most_recent:
            for name in names:
                if name.kind != STATE:  # slots are few, and soon used again
                    self._recent[name] = None
                    self._recent.move_to_end(name)
            names = [name for name in names if name.kind == STATE]
            while len(self._recent) > self._most_recent:
                names.append(self._recent.popitem(last=False)[0])
        if self._savers:
            self._savers[0].add(names)

    def discard(self, names: Sequence[Name]) -> None:
        """Take records out of the tiers."""
        for saver in self._savers:
            saver.add(names, keep=False)

    def clear(self, folder_too: bool) -> None:
        """Empty the tier in memory, and perhaps the folder."""
        self._recent.clear()
        if self.memory:
            self.memory.clear()  # at once, so that the next request finds nothing
        for tier, saver in zip(self._tiers, self._savers, strict=True):
            if folder_too or tier is self.memory:
                saver.clear()

    def distrust(self) -> None:
        """Move no page until the other groups have surely been purged too."""
        self._wary_until_s = self._clock() + WARY_S

    def load(self, load: Load) -> None:
        """Begin to fill its pages. No step that used them may be left to compute."""
        self._loaders.run(self._fill(load))

    def offers(self, name: Name) -> bool:
        is_here = (self.memory and self.memory.has(name)) or self.inventory.locate(name)
        return bool(is_here) and not self.is_wary

    def lend(self, names: Sequence[Name]) -> list[Bytes | None]:
        deadline_s = self._clock() + self.ready_timeout_s
        for name in names:
            while (found := self.inventory.locate(name)) and not _is_ready(found):
                if self._clock() >= deadline_s:
                    break
                time.sleep(_READY_RETRY_S)
        return self._records_of(names, self.form.new_rows)

    def flush(self) -> None:
        """Write every ready page of the pool to the folder, if that takes no more than a while."""
        if not self.folder:
            return
        pages, states = self.inventory.pages.by_key, self.inventory.states.by_key
        keys = dict.fromkeys(key[:KEY_BYTES] for key in reversed(pages))
        names = [Name(key, kind) for key in keys for kind in self.form.paged_kinds]
        names += [Name(key, STATE) for key in states]
        self.save([n for n in names if (found := self.inventory.locate(n)) and _is_ready(found)])
        deadline_s = self._clock() + FLUSH_TIMEOUT_S
        if not all(saver.wait(max(0.0, deadline_s - self._clock())) for saver in self._savers):
            logger.warning("Not all KV pages reached their folder in %g s", FLUSH_TIMEOUT_S)

    def close(self) -> None:
        self._loaders.close()
        while self._savers:  # they refer to this, and the model must not wait for the collector
            self._savers.pop().close()
        if self.memory:
            self.memory.clear()
        self.on_close.close()

    def _records_of(self, names: Sequence[Name], rows_for: RowMaker) -> list[Bytes | None]:
        """From host memory, or else from the pool."""
        kept = self.memory.fetch(names) if self.memory else [None] * len(names)
        records = dict(zip(names, kept, strict=True))
        located: dict[int, dict[Name, dict[int, Stay]]] = {}
        for name, record in records.items():
            if record is None and (found := self.inventory.locate(name)) and _is_ready(found):
                located.setdefault(name.kind, {})[name] = found
        for kind, stays in located.items():
            tables = range(self.form.tables[kind][-1] + 1)
            places = [[at[t].page if t in at else -1 for t in tables] for at in stays.values()]
            batch = rows_for(kind, len(places))
            self._caches.read(kind, np.array(places, np.int64), payload_of(batch))
            for (name, found), row in zip(stays.items(), batch, strict=True):
                if not any(stay.is_gone for stay in found.values()):
                    records[name] = self._records.seal(name, row)
        # A copy that began before `distrust` must not leave either.
        return [None] * len(names) if self.is_wary else [records[name] for name in names]

    def _fill(self, load: Load) -> Copying:
        if load.is_stopped:
            return
        self._copying.add(load)
        load.has_begun = True
        try:
            with ExitStack() as stack:
                started_s, tiers = self._clock(), zip(self._tiers, self._savers, strict=False)
                sources: list[Source] = [tier for tier, saver in tiers if not saver.is_clearing]
                if remote := self._reach(load):
                    sources.append(stack.enter_context(closing(remote)))
                load.choose(self.form, cache(lambda name: any(s.has(name) for s in sources)))
                if load.source and not remote and load.end is not None:
                    self.count("missing_pages", len(load.keys) - load.end)
                origins = set()
                for kind in self.form.payload_bytes:
                    names = [name for name in load.unwritten if name.kind == kind]
                    for first in range(0, len(names), size := self.form.batch_size(kind)):
                        yield
                        if load.is_stopped:
                            return
                        origins |= self._copy(load, names[first : first + size], sources)
                if remote and origins == {remote.label} and not load.unwritten:
                    load.neighbour_s = self._clock() - started_s
        finally:
            self._copying.discard(load)
            load.is_done = True

    def _reach(self, load: Load) -> Remote | None:
        if not (self._dial and load.source):
            return None
        try:
            return self._dial(load.source, load.names(self.form))
        except OSError as error:
            logger.debug("The group at %s lends no pages: %s", load.source, error)
            return None

    def _copy(self, load: Load, names: list[Name], sources: Sequence[Source]) -> set[str]:
        """Write each record from the first source that has it whole, and say which gave any."""
        good: dict[Name, tuple[Bytes, str]] = {}
        missing = set(names)
        for source in sources:
            asked = [name for name in names if name not in good and source.has(name)]
            for name, record in zip(asked, source.fetch(asked) if asked else (), strict=True):
                if record is None:
                    continue
                missing.discard(name)
                if fault := self._records.fault(name, record):
                    self.count(f"{fault}_pages", 1)
                    source.drop(name)
                else:
                    good[name] = payload_of(record), source.label
        payloads = np.stack([payload for payload, _ in good.values()]) if good else None
        with load.lock:
            if load.is_stopped:
                return set()
            self.count("missing_pages", len(missing))
            if payloads is not None:
                places = np.array([load.places(name) for name in good], np.int64)
                self._caches.write(names[0].kind, places, payloads)
            for name, (_, label) in good.items():
                del load.unwritten[name]
                self.count(f"pages_from_{label}", 1)
        return {label for _, label in good.values()}


def _is_ready(found: dict[int, Stay]) -> bool:
    return all(stay.is_ready for stay in found.values())
