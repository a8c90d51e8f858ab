"""The one owner of sequences' pages, and of their slots of recurrent state."""

from array import array
from collections.abc import Iterable

import numpy as np

from lockstep.kernels.inputs import Int32s, StepInputs
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.cache.moves import Moves
from lockstep.workers.engine.cache.pages import PagePool
from lockstep.workers.engine.cache.prefix import PrefixCache
from lockstep.workers.engine.cache.states import StateSlots
from lockstep.workers.engine.step.plan import Plan
from lockstep.workers.engine.step.sequence import Sequence
from lockstep.workers.pages.store import PageStore


class CacheManager:
    """Admits, grows, commits and releases.

    A page can be shared once the step that fills it is *planned*, because steps run in the order
    of their plans. It is given back once the steps that see it through a window are *computed*.
    A sequence's page `i` in table `t` is `pages[i * tables + t]`, or 0 once given back.

    An audit's replay only borrows its pages. To every other sequence they count as free.

    With recurrent layers, a prefix can be skipped only as far as both its pages and a saved state
    go, and a sequence that holds pages also holds a slot.
    """

    def __init__(self, layout: PoolLayout, prefix_caching: bool) -> None:
        self.layout = layout
        self.pool = PagePool(layout.pool_pages)
        self.prefixes = PrefixCache(self.pool, layout, prefix_caching)
        self.states = StateSlots(layout, self.prefixes) if layout.state_slots else None
        self.moves: Moves | None = None
        self._size, self._tables = layout.limits.page_size, len(layout.windows)
        self._borrower: Sequence | None = None
        self._tables_by_window: dict[int, list[int]] = {}
        for table, window in enumerate(layout.windows):
            if window:
                self._tables_by_window.setdefault(window, []).append(table)

    @property
    def used_pages(self) -> int:
        """The memory that clients' sequences hold, in pages of all layers."""
        return -(-(self.pool.used - self._lent()) * self.layout.num_pages // self.pool.num_pages)

    def attach(self, store: PageStore) -> None:
        """Let pages leave the pool and come into it. No sequence may have been admitted yet."""
        self.moves = Moves(store, self.layout, self.pool, self.prefixes, self.states)

    def is_loading(self, sequence: Sequence) -> bool:
        """Whether `admit` has begun to fetch its prefix, after which it must be admitted again."""
        return self.moves is not None and sequence in self.moves.loads.waiting

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens `admit` would skip."""
        return self._find(sequence)[0] * self._size

    def shortfall(self, sequence: Sequence, others: int) -> int:
        """How many more pages `admit` would need."""
        runs = self._find(sequence)[1]
        return self._shortfall(sequence, [page for run in runs for page in run], others)

    def admit(self, sequence: Sequence, others: int) -> bool:
        """Start it after its cached prefix, if there are pages for all the tokens that it has.

        If more of its prefix may be found outside the pool, it only `is_loading` afterwards.
        """
        count, runs, shared = self._find(sequence)
        cached, start = [page for run in runs for page in run], count * self._size
        if self._shortfall(sequence, cached, others) > 0:
            if others:
                return False
            self.pool.unpin_all()  # nothing else stands in its way, and nothing would change
        if self.moves and self.moves.loads.begin(sequence, count, shared, self.moves.plans):
            return True
        if self.states:
            if not self.states.can_admit(sequence, start):
                return False
            self.states.admit(sequence, start, shared * self._size)
        self.pool.share(cached)
        sequence.pages = array("i", [0]) * (count * self._tables)
        for table, run in enumerate(runs):
            first = (count - len(run)) * self._tables + table
            sequence.pages[first :: self._tables] = array("i", run)
        sequence.planned = sequence.computed = start
        grown = self.grow(sequence, len(sequence.tokens))
        assert grown, "it takes no more than `_shortfall` allowed for"
        self.prefixes.adopt(sequence, count)  # only now, as its pins may take up free pages
        return True

    def must_wait(self, sequence: Sequence) -> bool:
        """Whether it starts from a state that the plan in the making has yet to write."""
        return self.states is not None and self.states.must_wait(sequence)

    def grow(self, sequence: Sequence, length: int, alone: bool = False) -> bool:
        """Find pages for `length` positions, if there are enough. One that is `alone` gets them."""
        if length * self._tables <= len(sequence.pages) * self._size:
            return True
        if self._tables_by_window:  # then a prompt takes pages a step at a time, as it gives back
            length = min(length, sequence.planned + self.layout.step_reach)
        missing = -(-length // self._size) * self._tables - len(sequence.pages)
        if missing > self.pool.available and self._borrower not in (None, sequence):
            self._take_back()
        if missing > self.pool.available and self.moves and not sequence.replay:
            self.moves.loads.give_way(missing)
        if missing > self.pool.available:
            if not alone:
                return False
            self.pool.unpin_all()
        for _ in range(missing):
            sequence.pages.append(self.pool.allocate())
        return True

    def lend(self, sequence: Sequence) -> bool:
        """Find a replay the pages for its next step. A replay that had any before loses them."""
        if self._borrower is not sequence:
            self._take_back()
            if self.layout.most_pages(-(-len(sequence.tokens) // self._size)) > self.pool.available:
                return False
            self._borrower = sequence
        return self.grow(sequence, len(sequence.tokens))

    def reserve_draft(self, sequence: Sequence, wanted: int) -> int:
        """Make room for up to so many draft tokens in what is free, and return their number."""
        pages = len(sequence.pages) + self.pool.available + self._lent()
        granted = min(wanted, pages // self._tables * self._size - sequence.planned)
        if self.states:
            granted = min(granted, self.states.spare_briefly)
            self.states.reserve_draft(sequence, granted)
        self.grow(sequence, sequence.planned + granted)
        return granted

    def advance(self, sequence: Sequence, planned: int) -> None:
        """Note that a plan fills its pages this far, and let others share the full ones."""
        start, sequence.planned = sequence.planned, planned
        if planned // self._size > sequence.published:
            self.prefixes.publish(sequence)
        if self.states and not sequence.replay:
            self.states.advance(sequence, start, planned)

    def seal(self, plan: Plan, inputs: StepInputs) -> StepInputs:
        """Note that a plan is complete, and add its slots of recurrent state to its inputs."""
        return self.states.seal(plan, inputs) if self.states else inputs

    def accept_draft(self, sequence: Sequence, accepted: int) -> None:
        """Keep the positions of so many draft tokens. The rest will be written over."""
        if sequence.pages:  # in a pipeline it may have been preempted meanwhile
            sequence.planned += accepted
            if self.states:
                self.states.roll_back(sequence)

    def commit(self, plan: Plan) -> None:
        """Note that a plan is computed, and give back the pages that have left their windows."""
        for work in plan:
            sequence = work.sequence
            # Less is planned than was computed if a draft missed, or the sequence lost its pages.
            computed = min(work.stop + len(work.draft), sequence.planned)
            if computed > sequence.computed:
                if self._tables_by_window:
                    self._give_back(sequence, computed)
                sequence.computed = computed
            if self.states:
                self.states.settle(sequence)
        if self.moves:
            self.moves.commit(plan)

    def release(self, sequence: Sequence) -> None:
        """Free all its pages. The full ones stay cached."""
        self.prefixes.publish(sequence)
        if self.states:
            self.states.release(sequence)
        if self.moves and not sequence.replay:
            self.moves.note_release(sequence)
        pages, tables = sequence.pages, self._tables
        firsts = [self.layout.first_page(w, sequence.computed) for w in self.layout.windows]
        # A page is of no use without those before it, so the last are evicted first.
        whole = max(firsts) * tables  # from this entry on, no table has given a page back
        self.pool.release(reversed(pages[whole:]))
        kept = (i for i in reversed(range(whole)) if i // tables >= firsts[i % tables])
        self.pool.release(pages[i] for i in kept)
        del pages[:]
        sequence.planned = sequence.computed = sequence.published = sequence.draft_computed = 0
        if sequence is self._borrower:
            self._borrower = None

    def check_idle(self) -> None:
        """Raise if a page or a slot is lost, given that no client's sequence holds any."""
        if self.states:
            self.states.pool.check_idle()
        if self._borrower is None:
            self.pool.check_idle()

    def forget(self, sequence: Sequence) -> None:
        """Take every page of a poisoned sequence out of the cache, given-back ones included."""
        self.pool.forget(sequence.keys)
        if self.states:
            self.states.pool.forget(sequence.keys)
        if self.moves:
            self.moves.forget(sequence)

    def reset(self, folder_too: bool = False) -> None:
        """Forget every cached page and saved state. Sequences keep those that they hold."""
        if self.moves:
            self.moves.reset(folder_too)
        self.pool.forget_all()
        if self.states:
            self.states.pool.forget_all()

    def purge(self) -> None:
        """Empty the cache and every tier, since any may hold a page that was computed wrongly."""
        if self.moves:
            self.moves.store.distrust()
        self.reset(folder_too=True)

    def page_tables(self, sequences: Iterable[Sequence]) -> Int32s:
        """A step's tables: [tables, sequences, width]."""
        rows = [sequence.pages.tobytes() for sequence in sequences]
        width = max(map(len, rows))
        entries = np.frombuffer(bytearray().join([r.ljust(width, b"\0") for r in rows]), np.int32)
        return np.ascontiguousarray(entries.reshape(len(rows), -1, self._tables).transpose(2, 0, 1))

    def _find(self, sequence: Sequence) -> tuple[int, list[list[int]], int]:
        """`PrefixCache.find`, cut back to a saved state, and its count before that cut."""
        count, runs = self.prefixes.find(sequence)
        shared = count
        while self.states and (saved := self.states.last_saved(sequence, count)) < count:
            count, runs = self.prefixes.find(sequence, saved)
        return count, runs, shared

    def _shortfall(self, sequence: Sequence, cached: list[int], others: int) -> int:
        needed = self.layout.most_pages(-(-len(sequence.tokens) // self._size)) - len(cached)
        # A margin keeps the newcomer from being preempted as soon as another needs a page.
        margin = min(others, self.layout.num_pages // 100) * self._tables
        return needed + margin - self.pool.available_beside(cached) - self._lent()

    def _lent(self) -> int:
        if (borrower := self._borrower) is None:
            return 0
        given_back = (self.layout.first_page(w, borrower.computed) for w in self.layout.windows)
        return len(borrower.pages) - sum(given_back)

    def _take_back(self) -> None:
        if self._borrower is not None:
            self.release(self._borrower)

    def _give_back(self, sequence: Sequence, computed: int) -> None:
        first_page = self.layout.first_page
        for window, tables in self._tables_by_window.items():
            for index in range(first_page(window, sequence.computed), first_page(window, computed)):
                if index >= sequence.published:  # so that it stays cached
                    self.prefixes.publish(sequence)
                for entry in (index * self._tables + table for table in tables):
                    self.pool.release([sequence.pages[entry]])
                    sequence.pages[entry] = 0
