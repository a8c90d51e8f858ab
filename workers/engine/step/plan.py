"""What one step computes, and the arrays that tell a model so."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from lockstep.kernels.inputs import Int32s, Samples, StepInputs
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


NO_ROWS = pack_spans([], np.zeros((1, 0, 0), np.int32))


def adapter_slots(plan: Plan) -> Int32s:
    """`StepInputs.adapter_slots`."""
    return int32s(array("i", [work.sequence.adapter_slot for work in plan]))


def mark_placeholders(inputs: StepInputs, plan: Plan, rows_before: int) -> StepInputs:
    """Add `fed_rows`, if the plan takes any token from the logit rows of the step before."""
    fed_rows = array("i", [-1]) * rows_before
    for work, first_row in zip(plan, inputs.seq_starts.tolist(), strict=False):
        if work.placeholder_row is not None:
            fed_rows[work.placeholder_row] = first_row
    if fed_rows.count(-1) == rows_before:
        return inputs
    return replace(inputs, fed_rows=int32s(fed_rows))


def fill_placeholders(inputs: StepInputs, before: Samples) -> StepInputs:
    """Do on the host what `fed_rows` asks for, with samples that are there already."""
    assert inputs.fed_rows is not None
    token_ids, wanted = inputs.token_ids.copy(), inputs.fed_rows >= 0
    token_ids[inputs.fed_rows[wanted]] = before.token_ids[wanted]
    return replace(inputs, token_ids=token_ids, fed_rows=None)


def span_of(work: Work) -> Span:
    """Its tokens, with a placeholder for one that is still being sampled."""
    tokens = work.sequence.tokens[work.start : work.stop]
    if work.placeholder_row is not None:
        tokens.append(0)
    tokens.extend(work.draft)
    return tokens, work.stop + len(work.draft), work.logit_rows
