"""Two ways to guess a sequence's next tokens."""

from array import array
from itertools import cycle, islice

from lockstep.kernels.inputs import RowStatus, StepLimits
from lockstep.workers.engine.step.executor import Executor
from lockstep.workers.engine.step.picks import pack_rows, pick_row
from lockstep.workers.engine.step.plan import Span, pack_spans
from lockstep.workers.engine.step.sequence import Sequence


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

    Its K and V live under the same page numbers as the served model's. They are computed only
    when a draft is wanted, so the draft model costs nothing while speculation is backed off.
    """

    def __init__(self, executor: Executor, limits: StepLimits, max_len: int, cost: float) -> None:
        self.cost = cost
        self._executor = executor
        self._limits = limits
        self._max_len = max_len  # of the draft model
        self._filled: dict[int, bytes] = {}  # the key of each page that it has computed whole

    def backlog(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - 1 - self._skip_seen(sequence)

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[tuple[int, ...]]:
        depths = {s: min(depth, self._max_len - len(s.tokens)) for s, depth in wanted}
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in depths}
        spans = self._catch_up([sequence for sequence, depth in depths.items() if depth > 0])
        while spans:
            guesses = self._guess(spans)
            for sequence, token in guesses.items():
                drafts[sequence].append(token)
            spans = {
                s: Span(array("i", [token]), spans[s].length + 1, s.pages, 1)
                for s, token in guesses.items()
                if len(drafts[s]) < depths[s]
            }
        return [tuple(draft) for draft in drafts.values()]

    def _catch_up(self, sequences: list[Sequence]) -> dict[Sequence, Span]:
        """One batch of the tokens that it has not seen. Those left behind get no draft yet."""
        spans, budget = {}, self._limits.max_tokens
        for sequence in sequences:
            start = self._skip_seen(sequence)
            stop = min(len(sequence.tokens), start + budget)
            if stop > start:
                caught_up = stop == len(sequence.tokens)
                spans[sequence] = Span(sequence.tokens[start:stop], stop, sequence.pages, caught_up)
                budget -= stop - start
                self._mark_seen(sequence, start, stop)
        return spans

    def _skip_seen(self, sequence: Sequence) -> int:
        """Pass over shared pages that it has filled, and return the first position left."""
        size = self._limits.page_size
        index = sequence.draft_computed // size
        last = min(len(sequence.keys), (len(sequence.tokens) - 1) // size)
        while index < last and self._filled.get(sequence.pages[index]) == sequence.keys[index]:
            index += 1
        sequence.draft_computed = max(sequence.draft_computed, index * size)
        return sequence.draft_computed

    def _mark_seen(self, sequence: Sequence, start: int, stop: int) -> None:
        size = self._limits.page_size
        sequence.draft_computed = stop
        for index in range(start // size, -(-stop // size)):
            if index < min(stop // size, len(sequence.keys)):
                self._filled[sequence.pages[index]] = sequence.keys[index]
            else:
                self._filled.pop(sequence.pages[index], None)

    def _guess(self, spans: dict[Sequence, Span]) -> dict[Sequence, int]:
        self._executor.forward(pack_spans(spans.values()))
        picking = [sequence for sequence, span in spans.items() if span.logit_rows]
        if not picking:
            return {}
        rows = pack_rows([pick_row(sequence, spans[sequence].length) for sequence in picking])
        samples = self._executor.sample(rows).result()
        picks = zip(picking, samples.token_ids.tolist(), samples.status.tolist(), strict=True)
        return {sequence: token for sequence, token, status in picks if status == RowStatus.OK}
