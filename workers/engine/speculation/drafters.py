"""Two ways to guess a sequence's next tokens from its tokens alone."""

from array import array
from itertools import cycle, islice

from lockstep.kernels.inputs import RowStatus
from lockstep.workers.engine.cache.drafts import DraftPages, DraftStates
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.step.executor import Executor
from lockstep.workers.engine.step.picks import pack_rows, pick_row
from lockstep.workers.engine.step.plan import Span, pack_spans
from lockstep.workers.engine.step.sequence import Sequence


def pick_guesses(executor: Executor, positions: dict[Sequence, int]) -> dict[Sequence, int]:
    """Sample each one's logit row with the random number that the served model will use there."""
    if not positions:
        return {}
    rows = pack_rows([pick_row(sequence, position) for sequence, position in positions.items()])
    samples = executor.sample(rows).result()
    picks = zip(positions, samples.token_ids.tolist(), samples.status.tolist(), strict=True)
    return {sequence: token for sequence, token, status in picks if status == RowStatus.OK}


class NgramDrafter:
    """Guesses that the latest tokens go on as they did the last time they occurred."""

    cost = 0.0

    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(shortest, longest + 1)

    def backlog(self, sequence: Sequence) -> int:
        return 0

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[tuple[int, ...]]:
        return [self._look_up(sequence.tokens, depth) for sequence, depth in wanted]

    def _look_up(self, tokens: "array[int]", depth: int) -> tuple[int, ...]:
        text, width = tokens.tobytes(), tokens.itemsize
        end, follows = len(text) - width, None
        for size in self._sizes:  # a longer match can only end at or before a shorter one
            ending = text[-size * width :]
            found = text.rfind(ending, 0, end)
            while found > 0 and found % width:  # it straddles tokens
                found = text.rfind(ending, 0, found + len(ending) - 1)
            if found < 0:
                break
            end = found + len(ending)
            follows = end // width
        if follows is None:
            return ()
        # A match near the end is a loop, which is guessed to go round again.
        return tuple(islice(cycle(tokens[follows : follows + depth]), depth))


class ModelDrafter:
    """Guesses with a smaller model, which samples with the same random numbers.

    Its K and V are computed only when a draft is wanted, so the draft model costs nothing while
    speculation is backed off. To catch up it needs every page, so none may be given back.
    One with recurrent layers has `state_slots`, and computes each sequence from its start.
    """

    def __init__(
        self,
        executor: Executor,
        cache: CacheManager,
        max_len: int,
        cost: float,
        state_slots: int = 0,
    ) -> None:
        assert cache.layout.windows == (None,)
        self.cost = cost
        self._executor = executor
        self._cache = cache
        self._max_len = max_len  # of the draft model
        self._pages = DraftPages(cache.layout.limits.page_size)
        self._states = DraftStates(state_slots) if state_slots else None

    def backlog(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - 1 - self._first_unseen(sequence)

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[tuple[int, ...]]:
        depths = {s: min(depth, self._max_len - len(s.tokens)) for s, depth in wanted}
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in depths}
        sequences = [sequence for sequence, depth in depths.items() if depth > 0]
        spans = self._catch_up(self._states.hold(sequences) if self._states else sequences)
        guessed = 0
        while spans:
            guesses = self._guess(spans, guessed)
            guessed += 1
            for sequence, token in guesses.items():
                drafts[sequence].append(token)
            spans = {
                s: (array("i", [token]), len(s.tokens) + len(drafts[s]), 1)
                for s, token in guesses.items()
                if len(drafts[s]) < depths[s]
            }
            for sequence, (_, length, _) in spans.items():
                self._pages.mark_guessed(sequence, length - 1)
        return [tuple(draft) for draft in drafts.values()]

    def _first_unseen(self, sequence: Sequence) -> int:
        return sequence.draft_computed if self._states else self._pages.skip_seen(sequence)

    def _catch_up(self, sequences: list[Sequence]) -> dict[Sequence, Span]:
        """One batch of the tokens that it has not seen. Those left behind get no draft yet."""
        spans, budget = {}, self._cache.layout.limits.max_tokens
        for sequence in sequences:
            start = self._first_unseen(sequence)
            stop = min(len(sequence.tokens), start + budget)
            if stop > start:
                caught_up = stop == len(sequence.tokens)
                spans[sequence] = (sequence.tokens[start:stop], stop, int(caught_up))
                budget -= stop - start
                self._pages.mark_seen(sequence, start, stop)
        return spans

    def _guess(self, spans: dict[Sequence, Span], guessed: int) -> dict[Sequence, int]:
        inputs = pack_spans(spans.values(), self._cache.page_tables(spans))
        if self._states:
            inputs = self._states.add_to(inputs, spans, guessed)
        self._executor.forward(inputs)
        picking = {sequence: length for sequence, (_, length, rows) in spans.items() if rows}
        return pick_guesses(self._executor, picking)
