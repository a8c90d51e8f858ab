"""Decides which tokens each step computes."""

from collections import Counter

from lockstep.protos.tokens.sequences import GroupLoad
from lockstep.workers.architectures.towers.layout import TowerLayout
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.scheduling.admission import Admission, tokens_left
from lockstep.workers.engine.scheduling.pictures import PictureScheduler
from lockstep.workers.engine.scheduling.replays import Replays
from lockstep.workers.engine.step.plan import Plan, Work
from lockstep.workers.engine.step.sequence import Sequence


class Scheduler:
    """Spends a budget of tokens on decoding first, then on prompts in the order of their turn.

    Every plan must be executed, in order: its pages are in the prefix cache from the moment it is
    made, which is how requests that arrive together compute their shared prefix once.
    `limits.max_seqs` is at most `limits.max_tokens` and `limits.max_logit_rows`, so every running
    sequence always fits in a step. A pipeline's decoding sequences are divided among as many
    batches as it has `stages`, and a prompt's chunks may be in several.

    With `whole` no prompt is cut, so the last of a step may overrun the budget by all but one of
    its tokens. Without `paged` the pages are only counted, and the model keeps nothing in them.
    """

    def __init__(
        self,
        cache: CacheManager,
        max_loras: int = 0,
        stages: int = 1,
        *,
        whole: bool = False,
        paged: bool = True,
        tower: TowerLayout | None = None,
    ) -> None:
        self.whole, self._paged = whole, paged
        self.limits = cache.layout.limits
        self.cache = cache
        self._stages = stages
        self._counts: Counter[str] = Counter()  # by their names in `GroupLoad`
        self.admission = Admission(cache, max_loras, self._counts)
        self.pictures = PictureScheduler(tower, self._counts) if tower else None
        self.replays = Replays(cache, self.admission, self._counts, whole, self.pictures)
        self.running = self.admission.running  # by rank
        self._spare_tokens = self._spare_rows = 0  # what the latest plan has not spent
        self._all_tokens = self._all_rows = 0  # its whole budget, which pictures may change
        self._cut_long_prompt = False  # whether that plan left much of a prompt for later

    @property
    def load(self) -> GroupLoad:
        """The gauges and counters now."""
        waiting, moves = self.admission.waiting, self.cache.moves
        return GroupLoad(
            running=len(self.running),
            waiting=len(waiting.sequences) - len(waiting.preempted) + len(self.admission.loading),
            preempted=len(waiting.preempted),
            used_pages=self.cache.used_pages if self._paged else 0,
            **self._counts,
            **(moves.counts if moves else {}),
        )

    def plan(self, now_s: float) -> Plan:
        """The next step's work. It is empty if nothing can run yet."""
        self._spare_tokens = self._all_tokens = self.limits.max_tokens
        self._spare_rows = self._all_rows = self.limits.max_logit_rows
        if self.pictures:
            self.pictures.begin_plan()
        admission, preemptions = self.admission, self._counts["preemptions"]
        admission.wanted_adapter = None
        if admission.loading:
            admission.end_loads(now_s)
        if waiting := admission.waiting.sequences:
            admission.start_early(now_s, self._cut_long_prompt)
        self._cut_long_prompt = False
        plan: Plan = []
        prefilling, seats, grow = [], -(-len(self.running) // self._stages), self.cache.grow
        for sequence in self.running:  # preemption shortens the list from its end
            length = len(sequence.tokens) + (sequence.pending_row is not None)
            if length - sequence.planned > 1 or sequence.planned < sequence.pictures_end:
                if grow(sequence, length) or admission.make_room(sequence, length):
                    prefilling.append(sequence)
            elif seats and self._wants_token(sequence, length):
                seats -= 1
                if grow(sequence, length) or admission.make_room(sequence, length):
                    self._schedule(sequence, length, plan)
        # A sequence waits behind a prompt that is cut short, to find all that it shares with it.
        if (not prefilling or self._share_among(prefilling, plan)) and waiting:
            while self._counts["preemptions"] == preemptions and (new := self._start_next(now_s)):
                if new in admission.loading:
                    continue
                if self.cache.must_wait(new):
                    # Those behind it wait too if it will fill a page, which they may share.
                    if tokens_left(new) > self.limits.page_size:
                        break
                elif not self._prefill(new, plan):
                    break
        self._counts["steps"] += bool(plan)
        self._counts["computed_tokens"] += self._all_tokens - self._spare_tokens
        return plan

    def reserve_draft(self, sequence: Sequence, wanted: int) -> int:
        """Make room in the latest plan for up to `wanted` draft tokens, at no one's expense."""
        left = sequence.max_len - sequence.planned - 1
        wanted = min(wanted, self._spare_tokens, self._spare_rows, left)
        granted = self.cache.reserve_draft(sequence, wanted) if wanted > 0 else 0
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

    def _start_next(self, now_s: float) -> Sequence | None:
        has_room = self._spare_tokens > 0 and self._spare_rows
        return self.admission.start_next(now_s) if has_room else None

    def _share_among(self, prompts: list[Sequence], plan: Plan) -> bool:
        """Serve the shortest first, with half kept for the first in rank. Say whether all fit."""
        first, all_fit = prompts[0], True
        kept_tokens = min(self._spare_tokens // 2, tokens_left(first))
        kept_rows = min(self._spare_rows // 2, first.unscored + 1)
        for sequence in sorted(prompts, key=tokens_left):
            if sequence is first:
                kept_tokens = kept_rows = 0
            all_fit &= self._prefill(sequence, plan, kept_tokens, kept_rows)
        return all_fit

    def _prefill(
        self, sequence: Sequence, plan: Plan, kept_tokens: int = 0, kept_rows: int = 0
    ) -> bool:
        """Schedule as many of its tokens as fit beside what is kept, and say whether all did."""
        end = len(sequence.tokens)
        if sequence.grammar is not None and not sequence.grammar.ready():
            end -= 1  # the last one gives the logits, which wait for the grammar
        stop = min(
            end,
            sequence.planned + self._spare_tokens - kept_tokens,
            sequence.first_unscored + self._spare_rows - kept_rows,
        )
        if self.whole:
            has_room = self._spare_tokens > kept_tokens and self._spare_rows > kept_rows
            stop = end if has_room else 0
        if sequence.pictures_end:
            stop = self._fit_pictures(sequence, stop, end, kept_tokens, kept_rows)
        if stop > sequence.planned:
            self._schedule(sequence, stop, plan)
        if stop < end and self.admission.is_long(sequence):
            self._cut_long_prompt = True
        return stop == end

    def _fit_pictures(
        self, sequence: Sequence, stop: int, end: int, kept_tokens: int, kept_rows: int
    ) -> int:
        """Move a chunk's end for its pictures. The budget pays the tower, and may overdraw."""
        assert self.pictures
        tokens, rows = self._spare_tokens - kept_tokens, self._spare_rows - kept_rows
        stop, spent = self.pictures.fit(sequence, stop, end, tokens, is_first=not kept_tokens)
        more_tokens = max(0, stop - sequence.planned + spent - tokens) - spent
        more_rows = max(0, stop - sequence.first_unscored - rows)
        self._spare_tokens += more_tokens
        self._all_tokens += more_tokens
        self._spare_rows += more_rows
        self._all_rows += more_rows
        return stop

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
            sequence.pending_row = self._all_rows - self._spare_rows - 1
        if sequence.most_computed is not None and start < sequence.most_computed:
            self._counts["recomputed_tokens"] += min(stop, sequence.most_computed) - start
        self.cache.advance(sequence, stop)
