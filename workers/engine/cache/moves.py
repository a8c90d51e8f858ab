"""The cache manager's part for pages that leave the pool or come into it."""

from collections import deque
from collections.abc import Iterator
from functools import partial

from lockstep.protos.tokens.sequences import HeldPrefixes
from lockstep.workers.engine.cache.holdings import Holdings
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.cache.loads import Loads
from lockstep.workers.engine.cache.pages import PagePool
from lockstep.workers.engine.cache.prefix import PrefixCache
from lockstep.workers.engine.cache.states import StateSlots
from lockstep.workers.engine.step.plan import Plan
from lockstep.workers.engine.step.sequence import Sequence
from lockstep.workers.pages.form import STATE, Name
from lockstep.workers.pages.inventory import KEY_BYTES, Stay
from lockstep.workers.pages.store import PageStore


class Moves:
    """Joins a pool to a `PageStore`, whose copies run on other threads.

    The pool changes as plans are made, ahead of the steps. So a page may be read, or one that was
    freed may be filled, only once every plan that was made before is computed.
    """

    def __init__(
        self,
        store: PageStore,
        layout: PoolLayout,
        pool: PagePool,
        prefixes: PrefixCache,
        states: StateSlots | None,
    ) -> None:
        self.store = store
        self.loads = Loads(store, layout, pool, prefixes, states)
        self.plans = 0  # made so far
        self.counts = dict(store.counts)  # as they were last reported
        self._computed_plans = 0
        self._states, self._inventory = states, store.inventory
        self._size, self._tables = layout.limits.page_size, len(layout.windows)
        self._saves = bool(store.memory or store.folder)
        self._holdings = Holdings(layout, partial(_holds, pool, store)) if store.address else None
        self._has_told_address = False
        self._used: list[Name] = []  # by the sequences that were released since the last plan
        self._last_prompt: object = None  # of the sequence that was released last
        # The number of a plan, the pages that are ready once it is computed, and what to save then.
        self._unready: deque[tuple[int, list[Stay], list[Name]]] = deque()
        pool.watcher = self._inventory.pages
        if states:
            states.pool.watcher = self._inventory.states

    @property
    def has_work(self) -> bool:
        """Whether a step, even an empty one, has anything left to hand over or to report."""
        is_due = self._unready or self._used or self._inventory.pages.new
        return bool(is_due or self._inventory.states.new or self.store.is_saving or self.has_news)

    @property
    def has_news(self) -> bool:
        memory = self.store.memory
        has_changed = self._inventory.pages.gone or (memory and memory.evicted)
        is_untold = self._holdings and self._holdings.news
        return bool(has_changed or is_untold or self.counts != self.store.counts)

    def take_news(self) -> HeldPrefixes | None:
        """Bring `counts` up to date, and say what the router has yet to learn."""
        self.counts = dict(self.store.counts)
        gone, memory, holdings = self._inventory.pages.gone, self.store.memory, self._holdings
        while memory and memory.evicted:
            gone.append(memory.evicted.popleft().key)
        if holdings:
            for key in gone:
                holdings.check(key)
        gone.clear()
        self._inventory.states.gone.clear()
        if not holdings or (self._has_told_address and not holdings.news):
            return None
        news, holdings.news, self._has_told_address = holdings.news, {}, True
        return HeldPrefixes(self.store.address, news)

    def advance(self, plan: Plan, now_s: float) -> None:
        """Called for each plan, even an empty one, once a draft head has followed the last step."""
        self.loads.launch(self._computed_plans, now_s)
        self.plans += bool(plan)
        pages, states = self._inventory.pages, self._inventory.states
        if pages.new or states.new or self._used:
            made = [name for stay in pages.new for name in self._names(stay.key[:KEY_BYTES])]
            self._unready.append((self.plans, pages.new + states.new, made + self._used))
            pages.new, states.new, self._used, self._last_prompt = [], [], [], None
        while self._unready and self._unready[0][0] <= self._computed_plans:
            _, stays, names = self._unready.popleft()
            for stay in stays:
                stay.is_ready = True
            if names:
                self.store.save(names)

    def commit(self, plan: Plan) -> None:
        self._computed_plans += 1
        self.loads.time_prompt(plan[-1])

    def note_release(self, sequence: Sequence) -> None:
        """Its pages are now the last that any tier should evict, and its states are worth saving.

        The state at a sequence's latest page changes too often to be saved any sooner.
        """
        sequence.loads, sequence.pages_elsewhere = 0, None
        if self._holdings:
            self._holdings.note(sequence)
        if not self._saves:
            return
        keys = sequence.keys[: sequence.published * self._tables : self._tables]
        if (prompt := sequence.submission.prompt) is self._last_prompt:  # it is a further choice
            keys = keys[len(prompt.ids) // self._size :]
        self._last_prompt = prompt
        if self._states:
            self._used += [Name(key, STATE) for key in keys if key in self._states.pool]
        self._used += [name for key in reversed(keys) for name in self._names(key)]

    def forget(self, sequence: Sequence) -> None:
        keys, kinds = sequence.keys[:: self._tables], self.store.form.payload_bytes
        self.store.discard([Name(key, kind) for key in keys for kind in kinds])

    def reset(self, folder_too: bool) -> None:
        """Let no load end in the cache, and empty host memory. Others may be using the folder."""
        self.loads.end_all()
        self.store.clear(folder_too)

    def close(self) -> None:
        """Leave every page that was computed in the folder, and end the copies."""
        self.loads.end_all()
        self.advance([], 0.0)
        self.store.flush()
        self.store.close()

    def _names(self, key: bytes) -> Iterator[Name]:
        return (Name(key, kind) for kind in (self.store.form.paged_kinds if self._saves else ()))


def _holds(pool: PagePool, store: PageStore, key: bytes) -> bool:
    memory, kinds = store.memory, store.form.paged_kinds
    return key in pool or bool(memory and any(memory.has(Name(key, kind)) for kind in kinds))
