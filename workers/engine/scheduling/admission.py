"""Decides which sequences run: who starts, who goes out of turn, and who makes way."""

from collections import Counter

from lockstep.protos.model import Adapter
from lockstep.workers.engine.cache.loads import LEAST_TOKENS
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.scheduling.adapters import AdapterSlots
from lockstep.workers.engine.scheduling.places import Places
from lockstep.workers.engine.scheduling.turns import SHARES
from lockstep.workers.engine.scheduling.waiting import WaitingQueue
from lockstep.workers.engine.step.sequence import Sequence

# A sequence that loses its pages computes them again. So only a prompt of few tokens takes others'
# pages at once. A longer one first waits so many steps for running sequences to end.
_FEW_TOKENS = 64
_PATIENCE_STEPS = 32


def tokens_left(sequence: Sequence) -> int:
    """How many of its tokens no plan has computed, with the tower's work counted as tokens."""
    return len(sequence.tokens) - sequence.planned + sequence.tower_tokens


class Admission:
    """A sequence is running or waiting.

    One that makes way for want of a seat is *paused*: it waits with its pages, so nothing is
    computed again. One that makes way for want of pages is *preempted*, the paused ones first.

    One whose turn has come may first be *loading*: it keeps a seat free and lets others start,
    while its prefix is fetched into the cache. Then it waits again, at the front.
    """

    def __init__(self, cache: CacheManager, max_loras: int, counts: Counter[str]) -> None:
        self._cache, self._limits, self._counts = cache, cache.layout.limits, counts
        self._places = Places(cache.layout)
        self.running = self._places.running
        self.waiting = WaitingQueue(self._places)
        self.paused: dict[Sequence, None] = {}
        self.loading: set[Sequence] = set()
        self.adapters = AdapterSlots(max_loras)
        self.wanted_adapter: Adapter | None = None  # what the latest plan's admissions stopped at
        self._stuck: Sequence | None = None  # it had the turn, and lacked pages or an adapter
        # The sequences that have started ahead of the stuck one, each with its uncached tokens.
        self._passers: dict[Sequence, int] = {}
        size = self._limits.page_size
        self._most_passing_tokens = max(size, cache.layout.num_pages * size // SHARES)

    def remove(self, sequence: Sequence, poisoned: bool) -> None:
        """Free a sequence. The pages of a poisoned one leave the cache."""
        if sequence in self.waiting.sequences:
            self.waiting.remove(sequence)
            self.waiting.note_change(sequence)
            self.paused.pop(sequence, None)
            if sequence is self._stuck:
                self._stuck = None
        elif sequence in self.loading and self._cache.moves:
            self.loading.remove(sequence)
            self._cache.moves.loads.leave(sequence)
        else:
            self._unseat(sequence)
        if sequence.pages:
            self._cache.release(sequence)
        if poisoned:
            self._cache.forget(sequence)
        if not self._holders():
            self._cache.check_idle()

    def end_loads(self, now_s: float) -> None:
        """Queue those whose loads are over."""
        assert self._cache.moves
        for sequence in reversed(self._cache.moves.loads.collect(now_s)):
            self.loading.remove(sequence)
            self.waiting.push(sequence, has_run=sequence.most_computed is not None)
            if sequence.most_computed is not None:
                self.waiting.preempted.add(sequence)
            self.waiting.note_change(sequence)

    def make_room(self, sequence: Sequence, length: int) -> bool:
        """Find the pages that it lacks by preempting the last in rank, which may be itself."""
        while not self._cache.grow(sequence, length, len(self.running) + len(self.paused) == 1):
            victim = next(iter(self.paused), self.running[-1])
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def start_next(self, now_s: float) -> Sequence | None:
        """Start the sequence whose turn it is, if there are pages for all the tokens it has."""
        free_seats = self._limits.max_seqs - len(self.running)
        if not (self.waiting.sequences and free_seats):
            return None
        has_turn = free_seats > len(self.loading)
        # The seats that are kept for loads can be had by a prompt that is too short for one.
        sequence = self.waiting.peek(now_s) if has_turn else self.waiting.shortest()
        if sequence is None or not (has_turn or len(sequence.tokens) <= LEAST_TOKENS):
            return None
        # One that made way with a token still being sampled has to wait for that token.
        if sequence.pending_row is not None:
            return None
        self._stuck = sequence
        if not self._find_adapter(sequence):
            return None
        while not self._find_pages(sequence):
            if self.running or self.loading:
                return None
            self._preempt(next(iter(self.paused)))
        self._stuck = None
        self._passers.clear()
        self._start(sequence, now_s, overdue=has_turn and self.waiting.note_turn(sequence))
        return sequence

    def start_early(self, now_s: float, behind_long_prompt: bool) -> None:
        """Begin a plan by starting those that need not wait for a free place or for their turn."""
        while self.waiting.sequences and self.running:
            best = self.waiting.best()
            outranks = self._standing(best) < self.running[-1].rank[:2]
            if outranks and self._try_early(best, now_s, may_load=True):
                continue
            if not self.running:  # all were preempted in vain, as paused ones share their pages
                break
            if not (outranks or behind_long_prompt or self._stuck or self.waiting.preempted):
                break
            shortest = self.waiting.shortest()
            if shortest is None or shortest is self._stuck or (outranks and shortest is best):
                break
            if not self._try_early(shortest, now_s, not (self._stuck or self.wanted_adapter)):
                break
        self._stuck = None

    def _standing(self, sequence: Sequence) -> tuple[float, bool]:
        """The first two fields of the rank that a waiting sequence would get."""
        return sequence.submission.priority, self._places.must_borrow(sequence)

    def _try_early(self, sequence: Sequence, now_s: float, may_load: bool) -> bool:
        limits, running, standing = self._limits, self.running, self._standing(sequence)
        outranks = standing < running[-1].rank[:2]
        if sequence.pending_row is not None or (len(running) >= limits.max_seqs and not outranks):
            return False
        known = sequence.planned if sequence.pages else self._cache.cached_tokens(sequence)
        left = len(sequence.tokens) - known
        prompts = [other for other in running if len(other.tokens) - other.planned > 1]
        is_short = any(self.is_long(p) and 2 * left <= tokens_left(p) for p in prompts)
        passes = not (outranks or is_short)
        if passes and not self._may_pass_the_stuck(left):
            return False
        rivals = (p for p in prompts if p.rank[:2] <= standing and tokens_left(p) < 2 * left)
        if (
            sum(map(tokens_left, rivals)) >= self._prompt_budget()
            or self._would_compute_twice(sequence, known, prompts)
            or not self._find_adapter(sequence, may_load)
        ):
            return False
        if not self._find_pages_early(sequence, left, outranks):
            sequence.refusals += outranks
            return False
        if self._cache.is_loading(sequence):
            self._start(sequence, now_s, overdue=False)
            return True
        # Where replies could use up a whole step, it needs some of their tokens besides a seat.
        seats = min(limits.max_seqs, limits.max_tokens + 1 - min(left, limits.max_tokens // 2))
        while len(running) >= seats and standing < running[-1].rank[:2]:
            self._pause(running[-1])
        self._start(sequence, now_s, overdue=False)
        if passes:
            self._passers[sequence] = left
        return True

    def is_long(self, prompt: Sequence) -> bool:
        """Whether what is left of a running prompt could keep others out of the next step."""
        return 2 * tokens_left(prompt) > self._prompt_budget() or bool(prompt.unscored)

    def _prompt_budget(self) -> int:
        return max(1, self._limits.max_tokens - len(self.running))

    def _may_pass_the_stuck(self, left: int) -> bool:
        """Passers hold few pages, and only while the stuck one has others to wait for anyway."""
        return (
            self._stuck is not None
            and len(self._passers) < len(self.running)
            and sum(self._passers.values()) + left <= self._most_passing_tokens
        )

    def _would_compute_twice(self, sequence: Sequence, known: int, prompts: list[Sequence]) -> bool:
        """Whether one of these prompts is about to compute the next page of the sequence too."""
        end = (known // self._limits.page_size + 1) * self._limits.page_size
        if end > sequence.first_unscored:
            return False

        def beginning(of: Sequence) -> object:
            prompt = of.submission.prompt
            return prompt.scope, of.tokens[:end], prompt.picture_key(0, end)

        own = beginning(sequence)
        return any(p.planned < end and beginning(p) == own for p in prompts)

    def _find_pages_early(self, sequence: Sequence, left: int, outranks: bool) -> bool:
        if left <= _FEW_TOKENS or sequence.refusals >= _PATIENCE_STEPS:
            return self._find_pages(sequence) or (outranks and self._take_pages(sequence))
        # The free pages are kept for those that wait for pages already, unless it is more urgent.
        are_kept = self._stuck or self.waiting.preempted
        is_urgent = sequence.submission.priority < self.running[-1].rank[0]
        return (is_urgent or not are_kept) and self._find_pages(sequence)

    def _take_pages(self, sequence: Sequence) -> bool:
        """Preempt those that it outranks until it has pages, unless they hold too few."""
        standing = self._standing(sequence)
        victims = [s for s in (*self.paused, *reversed(self.running)) if s.rank[:2] > standing]
        lacks = self._cache.shortfall(sequence, others=self._holders())
        if sum(len(victim.pages) for victim in victims) < lacks:
            return False
        for victim in victims:
            if victim is not sequence:
                self._preempt(victim)
                if self._find_pages(sequence):
                    return True
        return False

    def _find_pages(self, sequence: Sequence) -> bool:
        if sequence in self.paused:
            return self._cache.grow(sequence, len(sequence.tokens))
        return self._cache.admit(sequence, others=self._holders())

    def _holders(self) -> int:
        """How many sequences hold pages, or have a load that does."""
        return len(self.running) + len(self.paused) + len(self.loading)

    def _find_adapter(self, sequence: Sequence, may_load: bool = True) -> bool:
        if adapter := sequence.submission.prompt.adapter:
            if (slot := self.adapters.find(adapter)) is None:
                if may_load:
                    self.wanted_adapter = adapter
                return False
            sequence.adapter_slot = slot
        return True

    def _start(self, sequence: Sequence, now_s: float, overdue: bool) -> None:
        if self._cache.is_loading(sequence):
            self.waiting.remove(sequence, starts=True)
            self.loading.add(sequence)
            return
        if sequence in self.paused:
            del self.paused[sequence]
        elif sequence.most_computed is None:
            self._count_start(sequence, now_s)
        self.waiting.remove(sequence, starts=True)
        self._places.add(sequence, overdue)
        sequence.refusals = 0
        self.waiting.note_change(sequence)

    def _count_start(self, sequence: Sequence, now_s: float) -> None:
        submission = sequence.submission
        sequence.queue_s = max(0.0, now_s - sequence.arrived_s)
        if self._cache.prefixes.enabled:
            sequence.cached_tokens = min(sequence.planned, len(submission.prompt.ids))
            if not submission.output_ids:
                self._counts["prefix_query_tokens"] += len(submission.prompt.ids)
                self._counts["prefix_hit_tokens"] += sequence.cached_tokens
        if submission.output_ids and submission.attempt:  # another group had got this far
            sequence.most_computed = len(sequence.tokens) - 1

    def _unseat(self, sequence: Sequence) -> None:
        self._places.remove(sequence)
        self.waiting.note_change(sequence)
        self._passers.pop(sequence, None)

    def _pause(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        self.waiting.push(sequence)
        self.paused[sequence] = None

    def _preempt(self, sequence: Sequence) -> None:
        if sequence not in self.paused:
            self._pause(sequence)
        del self.paused[sequence]
        sequence.most_computed = max(sequence.most_computed or 0, sequence.planned)
        self._cache.release(sequence)
        self.waiting.preempted.add(sequence)
        self.waiting.note_change(sequence)
        self._counts["preemptions"] += 1
