"""What one step computes, and the arrays that tell a model so."""

from array import array
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from lockstep.kernels.inputs import Int32s, RowStatus, Samples, StepInputs
from lockstep.workers.engine.step.sequence import Sequence


class Work(NamedTuple):
    """One sequence's part in a step: positions `start:stop`, then any draft tokens.

    Its logit rows are its last ones: `scores` that score prompt tokens, then one that picks the
    next token if it `picks`, then one after each draft token.
    """

    sequence: Sequence
    start: int
    stop: int
    scores: int
    picks: bool
    logit_rows: int
    # Set if its one token is still being sampled, from this logit row of the step before.
    placeholder_row: int | None = None
    draft: tuple[int, ...] = ()


Plan = list[Work]
# Tokens to compute, the length of the sequence that they end, and how many of them give logits.
Span = tuple["array[int]", int, int]


# A view of an `array`, which costs less than converting a list.
int32s = cast(Callable[["array[int]"], Int32s], partial(np.frombuffer, dtype=np.int32))


def pack_spans(spans: Iterable[Span], tables: Int32s) -> StepInputs:
    """Lay spans end to end as one batch. `tables` is [tables, spans, width]."""
    token_ids, starts, lengths, logit_rows = array("i"), array("i", [0]), array("i"), array("i")
    for tokens, length, rows in spans:
        token_ids += tokens
        end = len(token_ids)
        starts.append(end)
        lengths.append(length)
        logit_rows.extend(range(end - rows, end))
    return StepInputs(
        token_ids=int32s(token_ids),
        seq_starts=int32s(starts),
        seq_lens=int32s(lengths),
        page_table=tables[0],
        logit_rows=int32s(logit_rows),
        more_tables=tables[1:] if len(tables) > 1 else None,
    )


def adapter_slots(plan: Plan) -> Int32s:
    """`StepInputs.adapter_slots`."""
    return int32s(array("i", [work.sequence.adapter_slot for work in plan]))


def fill_placeholders(inputs: StepInputs, plan: Plan, before: Samples) -> None:
    """Write in the tokens that were still being sampled when the plan was made."""
    sampled = np.where(before.status == RowStatus.OK, before.token_ids, 0).tolist()
    for work, first_row in zip(plan, inputs.seq_starts.tolist(), strict=False):
        if work.placeholder_row is not None:
            inputs.token_ids[first_row] = sampled[work.placeholder_row]


def span_of(work: Work) -> Span:
    """Its tokens, with a placeholder for one that is still being sampled."""
    tokens = work.sequence.tokens[work.start : work.stop]
    if work.placeholder_row is not None:
        tokens.append(0)
    tokens.extend(work.draft)
    return tokens, work.stop + len(work.draft), work.logit_rows
