"""Decides which tokens each step computes."""

from bisect import insort
from collections import Counter
from itertools import count
from operator import attrgetter

from lockstep.protos.model import Adapter
from lockstep.protos.sequences import GroupLoad
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.scheduling.adapters import AdapterSlots
from lockstep.workers.engine.scheduling.waiting import WaitingQueue
from lockstep.workers.engine.step.plan import Plan, Work
from lockstep.workers.engine.step.sequence import Sequence


class Scheduler:
    """Spends a budget of tokens on decoding first, then on prompts in the order of their turn.

    Every plan must be executed, in order: its pages are in the prefix cache from the moment it is
    made, which is how requests that arrive together compute their shared prefix once.
    `limits.max_seqs` is at most `limits.max_tokens` and `limits.max_logit_rows`, so every running
    sequence always fits in a step. A pipeline's decoding sequences are divided among as many
    batches as it has `stages`, and a prompt's chunks may be in several.
    """

    def __init__(self, cache: CacheManager, max_loras: int = 0, stages: int = 1) -> None:
        self.limits = cache.layout.limits
        self.cache = cache
        self._stages = stages
        self.adapters = AdapterSlots(max_loras)
        self.wanted_adapter: Adapter | None = None  # what the latest plan's admissions stopped at
        self._counts: Counter[str] = Counter()  # by their names in `GroupLoad`
        self.running: list[Sequence] = []  # by rank
        self._waiting = WaitingQueue()
        self._arrivals = count()
        self._spare_tokens = self._spare_rows = 0  # of the latest plan

    @property
    def load(self) -> GroupLoad:
        """The gauges and counters now."""
        return GroupLoad(
            running=len(self.running),
            waiting=len(self._waiting) - self._waiting.preempted,
            preempted=self._waiting.preempted,
            used_pages=self.cache.used_pages,
            **self._counts,
        )

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence whose `max_len` the pool can hold."""
        sequence.rank = (sequence.submission.priority, next(self._arrivals))
        self._waiting.push(sequence)

    def remove(self, sequence: Sequence, *, poisoned: bool = False) -> None:
        """Free a sequence. The pages of a poisoned one leave the cache."""
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self.cache.release(sequence)
        if poisoned:
            self.cache.forget(sequence)
        if not self.running:
            self.cache.pool.check_idle()

    def plan(self, now_s: float) -> Plan:
        """The next step's work. It is empty if nothing can run yet."""
        self._spare_tokens, self._spare_rows = self.limits.max_tokens, self.limits.max_logit_rows
        self.wanted_adapter = None
        preemptions = self._counts["preemptions"]
        plan: Plan = []
        prefilling, seats, grow = [], -(-len(self.running) // self._stages), self.cache.grow
        for sequence in self.running:  # preemption shortens the list from its end
            length = len(sequence.tokens) + (sequence.pending_row is not None)
            if length - sequence.planned > 1:
                if grow(sequence, length) or self._make_room(sequence, length):
                    prefilling.append(sequence)
            elif seats and self._wants_token(sequence, length):
                seats -= 1
                if grow(sequence, length) or self._make_room(sequence, length):
                    self._schedule(sequence, length, plan)
        # One prompt at a time is cut short, so those behind it find all that they share with it.
        if all(self._prefill(sequence, plan) for sequence in prefilling):
            while self._counts["preemptions"] == preemptions and (new := self._admit(now_s)):
                if not self._prefill(new, plan):
                    break
        self._counts["steps"] += bool(plan)
        self._counts["computed_tokens"] += self.limits.max_tokens - self._spare_tokens
        return plan

    def reserve_draft(self, sequence: Sequence, wanted: int) -> int:
        """Make room in the latest plan for up to `wanted` draft tokens, at no one's expense."""
        granted = min(
            wanted,
            self._spare_tokens,
            self._spare_rows,
            self.cache.room(sequence) - sequence.planned,
            sequence.max_len - sequence.planned - 1,
        )
        if granted <= 0:
            return 0
        self.cache.grow(sequence, sequence.planned + granted)
        self._spare_tokens -= granted
        self._spare_rows -= granted
        return granted

    def settle_draft(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Count the draft tokens that a step computed, and keep the accepted ones."""
        self.cache.accept_draft(sequence, accepted)
        self._counts["computed_tokens"] += drafted
        self._counts["draft_tokens"] += drafted
        self._counts["accepted_draft_tokens"] += accepted

    def _wants_token(self, sequence: Sequence, length: int) -> bool:
        # Only a lone stage can be handed a placeholder for a token that is still being sampled.
        if sequence.pending_row is not None and (self._stages > 1 or length >= sequence.max_len):
            return False
        return sequence.grammar is None or sequence.grammar.ready()

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Find the pages that it lacks by preempting the last in rank, which may be itself."""
        while not self.cache.grow(sequence, length, alone=len(self.running) == 1):
            if self._preempt_last() is sequence:
                return False
        return True

    def _preempt_last(self) -> Sequence:
        sequence = self.running.pop()
        sequence.most_computed = max(sequence.most_computed or 0, sequence.planned)
        self.cache.release(sequence)
        self._waiting.push(sequence)
        self._counts["preemptions"] += 1
        return sequence

    def _admit(self, now_s: float) -> Sequence | None:
        """Start the sequence whose turn it is, if there are pages for all the tokens it has."""
        has_room = self._spare_tokens and self._spare_rows
        if not (self._waiting and has_room and len(self.running) < self.limits.max_seqs):
            return None
        sequence = self._waiting.peek(now_s)
        # One that was preempted with a token still in a pipeline has to wait for that token.
        if sequence.pending_row is not None or not self._find_adapter(sequence):
            return None
        if not self.cache.admit(sequence, others=len(self.running)):
            return None
        self._waiting.take(sequence)
        insort(self.running, sequence, key=attrgetter("rank"))
        if sequence.most_computed is None:
            self._count_start(sequence, now_s)
        return sequence

    def _find_adapter(self, sequence: Sequence) -> bool:
        if adapter := sequence.submission.prompt.adapter:
            if (slot := self.adapters.find(adapter)) is None:
                self.wanted_adapter = adapter
                return False
            sequence.adapter_slot = slot
        return True

    def _count_start(self, sequence: Sequence, now_s: float) -> None:
        submission = sequence.submission
        sequence.queue_s = max(0.0, now_s - sequence.arrived_s)
        if self.cache.prefixes.enabled:
            sequence.cached_tokens = min(sequence.planned, len(submission.prompt.ids))
            if not submission.output_ids:
                self._counts["prefix_query_tokens"] += len(submission.prompt.ids)
                self._counts["prefix_hit_tokens"] += sequence.cached_tokens
        if submission.output_ids and submission.attempt:  # another group had got this far
            sequence.most_computed = len(sequence.tokens) - 1

    def _prefill(self, sequence: Sequence, plan: Plan) -> bool:
        """Schedule as many of its tokens as fit, and say whether all did."""
        end = len(sequence.tokens)
        if sequence.grammar is not None and not sequence.grammar.ready():
            end -= 1  # the last one gives the logits, which wait for the grammar
        stop = min(
            end, sequence.planned + self._spare_tokens, sequence.first_unscored + self._spare_rows
        )
        if stop > sequence.planned:
            self._schedule(sequence, stop, plan)
        return stop == end

    def _schedule(self, sequence: Sequence, stop: int, plan: Plan) -> None:
        start, picks = sequence.planned, stop >= len(sequence.tokens)
        scores = max(0, stop - picks - sequence.first_unscored) if sequence.unscored else 0
        plan.append(
            Work(sequence, start, stop, scores, picks, scores + picks, sequence.pending_row)
        )
        self._spare_tokens -= stop - start
        self._spare_rows -= scores + picks
        sequence.unscored -= scores
        if picks:
            sequence.pending_row = self.limits.max_logit_rows - self._spare_rows - 1
        if sequence.most_computed is not None and start < sequence.most_computed:
            self._counts["recomputed_tokens"] += min(stop, sequence.most_computed) - start
        self.cache.advance(sequence, stop)
