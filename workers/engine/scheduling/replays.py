"""Schedules audits' replays, in a part of each step that clients' sequences never use."""

from collections import Counter
from dataclasses import replace

from lockstep.kernels.inputs import StepLimits
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.scheduling.admission import Admission
from lockstep.workers.engine.scheduling.pictures import PictureScheduler
from lockstep.workers.engine.step.plan import Plan, Work
from lockstep.workers.engine.step.sequence import Sequence

# A replay adds one token to a step for every so many that clients have in it. In an idle group it
# takes the same part of a whole step, so a client that arrives finds only a short step under way.
_CLIENT_TOKENS_PER_TOKEN = 8
# Beside a few streams it still gets this fraction of its most, or it would hardly advance.
_LEAST_SHARE = 1 / 16
_MOST_ROWS = 64


def with_room_for_replays(limits: StepLimits) -> StepLimits:
    """The largest step that a model must hold if clients' sequences keep within `limits`."""
    tokens = _most_tokens(limits)
    return replace(
        limits,
        max_tokens=limits.max_tokens + tokens,
        max_seqs=limits.max_seqs + 1,
        max_logit_rows=limits.max_logit_rows + min(tokens, _MOST_ROWS),
    )


def _most_tokens(limits: StepLimits) -> int:
    return max(1, limits.max_tokens // _CLIENT_TOKENS_PER_TOKEN)


class Replays:
    """Runs them one at a time by priority, in lent pages. `Admission` never sees one."""

    def __init__(
        self,
        cache: CacheManager,
        admission: Admission,
        counts: Counter[str],
        whole: bool,
        pictures: PictureScheduler | None,
    ) -> None:
        self._whole = whole
        self.queue: dict[Sequence, None] = {}
        self.refused: list[Sequence] = []  # these could run only at a client's expense
        self._cache, self._admission, self._counts = cache, admission, counts
        self._pictures = pictures
        self._most_tokens = _most_tokens(cache.layout.limits)
        self._least_tokens = max(1, int(self._most_tokens * _LEAST_SHARE))

    def remove(self, sequence: Sequence) -> None:
        """Free a replay."""
        self.queue.pop(sequence, None)
        self._cache.release(sequence)

    def add_to(self, plan: Plan) -> None:
        """Add the next replay's next tokens to a plan that is otherwise complete."""
        sequence = min(self.queue, key=lambda replay: replay.submission.priority)
        admission = self._admission
        is_idle = not (admission.running or admission.waiting.sequences or admission.loading)
        if not self._find_adapter(sequence, is_idle):
            return
        if not self._cache.lend(sequence):
            if is_idle:  # pinned pages are in its way, and will stay
                self.refused.append(sequence)
            return
        tokens = self._most_tokens
        if not is_idle:
            share = sum(work.stop - work.start for work in plan) // _CLIENT_TOKENS_PER_TOKEN
            tokens = max(share, self._least_tokens)
        if work := self._next_work(sequence, len(sequence.tokens) if self._whole else tokens):
            self._counts["steps"] += not plan
            self._counts["computed_tokens"] += work.stop - work.start
            self._counts["audit_tokens"] += work.stop - work.start
            plan.append(work)

    def _next_work(self, sequence: Sequence, tokens: int) -> Work | None:
        assert sequence.replay
        start, end = sequence.planned, len(sequence.tokens)
        if sequence.grammar is not None and not sequence.grammar.ready():
            end = sequence.replay.start - 1
        stop = min(end, start + tokens, sequence.first_unscored + _MOST_ROWS)
        if self._pictures and sequence.pictures_end:
            stop, _ = self._pictures.fit(sequence, stop, end, tokens, is_first=True)
        if stop <= start:
            return None
        picks = stop == len(sequence.tokens)
        scores = max(0, stop - picks - sequence.first_unscored)
        sequence.unscored -= scores
        self._cache.advance(sequence, stop)
        if picks:
            del self.queue[sequence]
        return Work(sequence, start, stop, scores, picks, scores + picks)

    def _find_adapter(self, sequence: Sequence, is_idle: bool) -> bool:
        """A load stops the steps, so a busy group does one only for a slot that is still empty."""
        if (adapter := sequence.submission.prompt.adapter) is None:
            return True
        admission = self._admission
        if (slot := admission.adapters.slot_of(adapter)) is not None:
            sequence.adapter_slot = slot
            return True
        if not (is_idle or admission.adapters.has_empty_slot):
            self.refused.append(sequence)
        elif admission.wanted_adapter is None:
            admission.wanted_adapter = adapter
        return False
