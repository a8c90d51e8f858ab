"""A step of a model that pools: what it tells the model, and the updates that its rows give."""

import zlib
from dataclasses import replace

import numpy as np

from lockstep.kernels.inputs import Float32s, StepInputs
from lockstep.protos.tokens.sequences import NOT_FINITE_MARK, Pooling, SequenceUpdate
from lockstep.workers.engine.step.apply import NotFiniteError, update_of
from lockstep.workers.engine.step.plan import Plan, Work


def with_whole_inputs(inputs: StepInputs, plan: Plan) -> StepInputs:
    """For sequences that are whole in the step: where each one's pool and second text begin."""
    rows, types = inputs.seq_starts[:-1].copy(), None
    for index, work in enumerate(plan):
        task = work.sequence.submission.task
        assert isinstance(task, Pooling)
        if task.second_text:
            types = np.zeros_like(inputs.token_ids) if types is None else types
            types[rows[index] + task.second_text : rows[index] + work.stop] = 1
        if task.first_pooled:
            rows[index] += task.first_pooled
    return replace(inputs, logit_rows=rows, token_types=types)


class PooledRows:
    """A step's results, with a row for each sequence that it ended."""

    def __init__(self, values: Float32s) -> None:
        self._values = values.astype("<f4", copy=False)
        self._finite = np.asarray(np.isfinite(values).all(1))

    def apply(self, work: Work, row: int) -> SequenceUpdate | None:
        """The one update of a sequence whose last token was in the step."""
        sequence = work.sequence
        if not work.picks:
            return None
        if not (self._finite[row] or sequence.replay):
            raise NotFiniteError
        update, values = update_of(sequence, (), "stop"), self._values[row].tobytes()
        if sequence.marker:
            update.marks = ((zlib.crc32(values) or 1) if self._finite[row] else NOT_FINITE_MARK,)
        if not sequence.replay:
            update.pooled = values
        return update
