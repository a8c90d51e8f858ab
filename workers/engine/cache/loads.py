"""Fetches a sequence's pages from outside the pool, just before it would compute them."""

from dataclasses import dataclass, field

from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.cache.pages import PagePool
from lockstep.workers.engine.cache.prefix import PrefixCache
from lockstep.workers.engine.cache.states import StateSlots
from lockstep.workers.engine.step.plan import Work
from lockstep.workers.engine.step.sequence import Sequence
from lockstep.workers.pages.form import Name
from lockstep.workers.pages.inventory import table_key
from lockstep.workers.pages.load import Load
from lockstep.workers.pages.store import PageStore

# Fewer tokens are computed sooner than they are looked for, which takes a step.
LEAST_TOKENS = 32
# A load is late once it has taken this long, and then as long as computing its tokens would.
GRACE_S = 1.0
_FIRST_TOKEN_S = 0.002  # what a prompt's token is taken to cost until one has been timed
_TIMED_TOKENS = 64
# What was loaded may be evicted again, so a sequence may wait for several loads before it starts.
# In its first tries it also joins the load of a prompt that shares only a beginning with its own.
_MOST_TRIES, _SHARED_TRIES = 4, 2
# While copies from other groups are slower than computing, one in so many is still tried.
_PROBE_TURN = 8


@dataclass(slots=True, eq=False)
class _Attempt:
    load: Load
    shared: list[int]  # the cached pages that it builds on, and keeps from eviction
    first_key: bytes  # of the first page that the pool lacks, or else of the last
    named_source: str  # what the router suggested, which the load may have passed over
    after: int  # how many plans must be computed first, since they may use its pages
    sequences: dict[Sequence, None] = field(default_factory=dict)  # that wait for it
    started_s: float | None = None


class Loads:
    """A load takes the pages that its sequence would have taken, and leaves them in the cache.

    So the sequence then starts like any other that finds its prefix there, and a load that comes
    to nothing has cost only time. Sequences that lack the same page wait for the same load.
    """

    def __init__(
        self,
        store: PageStore,
        layout: PoolLayout,
        pool: PagePool,
        prefixes: PrefixCache,
        states: StateSlots | None,
    ) -> None:
        self.waiting: dict[Sequence, _Attempt] = {}
        self._store, self._layout, self._pool = store, layout, pool
        self._prefixes, self._states = prefixes, states
        self._size, self._tables = layout.limits.page_size, len(layout.windows)
        self._attempts: list[_Attempt] = []  # oldest first
        self._ended: list[Sequence] = []
        self._token_s = 0.0  # what a prompt's token costs to compute, once one has been timed
        self._neighbour_token_s = 0.0  # and to copy from another group
        self._hints = 0

    def begin(self, sequence: Sequence, start: int, found: int, plans: int) -> bool:
        """Make it wait for a load, if one might let it skip more than its first `start` pages.

        The pool has `found` of its pages, which is more if only a saved state is lacking.
        """
        count, known = self._skippable(sequence), sequence.pages_elsewhere
        gain = (count if known is None else known) - start
        if gain * self._size < LEAST_TOKENS or sequence.loads >= _MOST_TRIES:
            return False
        keys = sequence.keys[: count * self._tables : self._tables]
        first_key, may_differ = keys[min(found, count - 1)], sequence.loads < _SHARED_TRIES
        alike = (each for each in self._attempts if each.first_key == first_key)
        attempt = next((a for a in alike if may_differ or a.load.keys[-1] == keys[-1]), None)
        if attempt is None:
            source = self._source(sequence)
            if not self._may_find(keys[start:], source):
                return False
            load, shared = self._new_load(sequence, keys, start, source)
            attempt = _Attempt(load, shared, first_key, sequence.submission.source, plans)
            self._attempts.append(attempt)
        sequence.loads += 1
        attempt.sequences[sequence] = None
        self.waiting[sequence] = attempt
        return True

    def launch(self, computed_plans: int, now_s: float) -> None:
        """Start those whose pages no step uses any more."""
        for attempt in self._attempts:
            if attempt.started_s is None and attempt.after <= computed_plans:
                attempt.started_s = now_s
                self._store.load(attempt.load)

    def collect(self, now_s: float) -> list[Sequence]:
        """End the loads that are done or late, and give the sequences that now wait for none."""
        for attempt in list(self._attempts):
            load = attempt.load
            if load.is_done:
                self._end(attempt)
            elif attempt.started_s is not None:
                if not (load.has_begun or self._store.is_stuck):
                    attempt.started_s = now_s  # it queues behind loads that have their own limits
                tokens = ((load.end or load.start) - load.start) * self._size
                if now_s - attempt.started_s > GRACE_S + tokens * (self._token_s or _FIRST_TOKEN_S):
                    self._end(attempt, is_late=True)
        ended, self._ended = self._ended, []
        for sequence in ended:
            del self.waiting[sequence]
        return ended

    def leave(self, sequence: Sequence) -> None:
        """Forget a sequence that waits, and its load unless another needs that."""
        attempt = self.waiting.pop(sequence)
        if sequence in self._ended:
            self._ended.remove(sequence)
            return
        del attempt.sequences[sequence]
        if not attempt.sequences:
            self._end(attempt)

    def give_way(self, pages: int) -> None:
        """End the latest loads until so many pages are available. What they have filled stays."""
        while self._attempts and self._pool.available < pages:
            self._end(self._attempts[-1])

    def end_all(self) -> None:
        while self._attempts:
            self._end(self._attempts[-1])

    def time_prompt(self, work: Work) -> None:
        """Learn what a prompt's token costs here, if this computed work is a chunk of one."""
        sequence = work.sequence
        if work.stop - work.start >= _TIMED_TOKENS and sequence.most_computed is None:
            self._token_s = sequence.forward_s / max(1, work.stop - sequence.cached_tokens)

    def _skippable(self, sequence: Sequence) -> int:
        return min(sequence.first_unscored // self._size, len(sequence.keys) // self._tables)

    def _new_load(
        self, sequence: Sequence, keys: list[bytes], start: int, source: str
    ) -> tuple[Load, list[int]]:
        layout, pool, states = self._layout, self._pool, self._states
        count, tables = len(keys), self._tables

        def first_page(table: int, length: int) -> int:
            return layout.first_page(layout.windows[table], length * self._size)

        found, runs = self._prefixes.find(sequence)
        held, needed = [], 0
        for table, window in enumerate(layout.windows):
            if window:
                held.append(range(found - len(runs[table]), found))
                needed += min(count - (0 if held[-1].start else found), -(-window // self._size))
            else:
                runs[table] = pool.match(sequence.keys[table : count * tables : tables])
                held.append(range(len(runs[table])))
                needed += count - len(runs[table])
        pool.share(shared := [page for run in runs for page in run])
        spare = [pool.allocate() for _ in range(min(needed, pool.available))]
        slot = states.pool.allocate() if states else None
        saved = {i + 1 for i in range(start, count) if keys[i] in states.pool} if states else ()
        return Load(keys, start, held, saved, first_page, spare, slot, source), shared

    def _source(self, sequence: Sequence) -> str:
        """The group that the router named, unless copying from groups has not been paying."""
        if not sequence.submission.source:
            return ""
        self._hints += 1
        is_slower = 0 < self._token_s < self._neighbour_token_s
        return "" if is_slower and self._hints % _PROBE_TURN else sequence.submission.source

    def _may_find(self, keys: list[bytes], source: str) -> bool:
        """Only host memory can be asked without waiting."""
        store, kinds = self._store, self._store.form.payload_bytes
        if store.is_stuck or store.is_wary or (self._states and not self._states.spare):
            return False
        if source or store.folder:
            return True
        memory = store.memory
        return bool(memory and any(memory.has(Name(key, kind)) for kind in kinds for key in keys))

    def _end(self, attempt: _Attempt, is_late: bool = False) -> None:
        load, pool, states = attempt.load, self._pool, self._states
        load.stop()
        self._attempts.remove(attempt)
        if is_late:
            late = len(load.keys) - load.start if load.end is None else len(load.unwritten)
            self._store.count("late_pages", late)
        for key, table, page in load.filled_pages(self._store.form):
            pool.publish(page, table_key(key, table))
        # A page is of no use without those before it, so the last are evicted first.
        pool.release(reversed([*attempt.shared, *load.spare_pages]))
        if states and load.spare_slot is not None:
            if state_key := load.filled_state():
                states.pool.publish(load.spare_slot, state_key)
            states.pool.release([load.spare_slot])
        if load.neighbour_s is not None and load.end:
            self._neighbour_token_s = load.neighbour_s / ((load.end - load.start) * self._size)
        self._ended += attempt.sequences
        for sequence in attempt.sequences:
            self._note_outcome(sequence, attempt)

    def _note_outcome(self, sequence: Sequence, attempt: _Attempt) -> None:
        """Keep it from asking again what this load has answered for it too."""
        load = attempt.load
        if not load.is_done or load.end is None:
            sequence.loads = _MOST_TRIES
            return
        # A bad record has been dropped by now, so another try may reach an earlier state.
        if load.unwritten or sequence.submission.source not in ("", attempt.named_source):
            return
        count = self._skippable(sequence)
        last = min(load.gap, count - 1)  # the last of its pages that bears on the answer
        if last < len(load.keys) and sequence.keys[last * self._tables] == load.keys[last]:
            sequence.pages_elsewhere = min(load.end, count)
