"""Guessing with a draft head, which reads the served model's hidden states."""

from array import array
from collections.abc import Sequence as Table
from dataclasses import replace

from lockstep.kernels.inputs import StepInputs
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.speculation.drafters import pick_guesses
from lockstep.workers.engine.step.executor import Executor
from lockstep.workers.engine.step.plan import Plan, int32s, pack_spans
from lockstep.workers.engine.step.sequence import Sequence


class HeadDrafter:
    """Runs the head over each step's rows once their next tokens are known, and guesses on.

    Row `r` of the head's batch reads row `r` of the hidden states that the latest forward pass
    left: the served model's for all of its rows, or the head's own for its logit rows. So the head
    follows every step, before the next begins, whether or not a draft is wanted.

    Its K and V live under the first table's page numbers. Each depends on the token after its
    position, which the pages' keys cover, so cached pages serve the head as they are.
    """

    def __init__(
        self, executor: Executor, cache: CacheManager, cost: float, token_ids: Table[int]
    ) -> None:
        layout = cache.layout
        assert layout.windows[0] is None and layout.lookahead == layout.depth == 1
        self.cost = cost
        self._executor = executor
        self._cache = cache
        self._token_ids = token_ids  # the served model's token for each of the head's logits
        self._batch: StepInputs | None = None  # the latest step, until the head has followed it
        self._last_rows: dict[Sequence, int] = {}  # there, the rows that end with a last token

    def backlog(self, sequence: Sequence) -> int:
        return 0

    def note_step(self, plan: Plan, inputs: StepInputs) -> None:
        assert self._batch is None, "the hidden states of the step before are gone"
        next_ids = array("i")
        for work in plan:
            tokens, end = work.sequence.tokens, work.stop + len(work.draft)
            known = tokens[work.start + 1 : end + 1]
            if known and len(tokens) <= end + 1:
                self._last_rows[work.sequence] = len(next_ids) + len(known) - 1
            # What the rows of a missed draft write is written again before any guess reads it.
            next_ids += known + array("i", [0]) * (end - work.start - len(known))
        self._batch = StepInputs(
            token_ids=int32s(next_ids),
            seq_starts=inputs.seq_starts,
            seq_lens=inputs.seq_lens,
            page_table=inputs.page_table,
            logit_rows=inputs.logit_rows[:0],
        )

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[tuple[int, ...]]:
        depths = {s: depth for s, depth in wanted if s.computed == len(s.tokens) - 1}
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence, _ in wanted}
        rows = {sequence: row for sequence, row in self._last_rows.items() if sequence in depths}
        batch, self._batch, self._last_rows = self._batch, None, {}
        if batch is not None:
            self._executor.forward(replace(batch, logit_rows=int32s(array("i", rows.values()))))
        guessing = list(rows)
        while guessing:
            positions = {s: len(s.tokens) + len(drafts[s]) for s in guessing}
            guesses = pick_guesses(self._executor, positions)
            for sequence, token in guesses.items():
                drafts[sequence].append(self._token_ids[token])
            going_on = dict.fromkeys(s for s in guesses if len(drafts[s]) < depths[s])
            if going_on:
                # Each keeps its row for one batch more, since the rows must meet the head's own.
                spans = [
                    (array("i", drafts[s][-1:] or [0]), position, int(s in going_on))
                    for s, position in positions.items()
                ]
                self._executor.forward(pack_spans(spans, self._cache.page_tables(guessing)[:1]))
            guessing = list(going_on)
        return [tuple(draft) for draft in drafts.values()]
