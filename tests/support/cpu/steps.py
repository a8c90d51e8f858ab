"""Hand-made steps for tests of single CPU kernels."""

import numpy as np
import torch

from lockstep.kernels.inputs import SamplingInputs, StepInputs, StepLimits
from lockstep.kernels.interface import Rows


def ints(values):
    return np.array(values, np.int32)


def floats(values):
    return np.array(values, np.float32)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def nans(*shape):
    return torch.full(shape, torch.nan)


def step_inputs(sequences, token_ids=None, logit_rows=(), adapter_slots=None):
    """`sequences` holds (first position, end position, pages) for each."""
    starts = np.cumsum([0] + [end - first for first, end, _ in sequences])
    table = np.zeros((len(sequences), max((len(s[2]) for s in sequences), default=0)), np.int32)
    for row, (_, _, pages) in zip(table, sequences, strict=True):
        row[: len(pages)] = pages
    return StepInputs(
        token_ids=ints([0] * starts[-1] if token_ids is None else token_ids),
        seq_starts=ints(starts),
        seq_lens=ints([end for _, end, _ in sequences]),
        page_table=table,
        logit_rows=ints(logit_rows),
        adapter_slots=adapter_slots,
    )


def loaded_step(kernels, sequences, page_size=4096, **inputs):
    step = kernels.new_step(StepLimits(4096, 64, 64, 4096, page_size))
    step.load(step_inputs(sequences, **inputs))
    return step


def token_rows(kernels, count):
    return Rows(loaded_step(kernels, [(0, count, [0])]), "tokens")


def linear(kernels, x, weight, *args, **options):
    """Pack and apply a matrix, and check that nothing around the result was written."""
    frame = nans(len(x) + 1, len(weight) + 2)
    packed = kernels.pack(weight, *args, **options)
    kernels.linear(token_rows(kernels, len(x)), x, packed, frame[:, 1:-1])
    assert frame[-1].isnan().all() and frame[:, 0].isnan().all() and frame[:, -1].isnan().all()
    return frame[:-1, 1:-1]


def sampling_inputs(rows, edits=None, masks=None, **given):
    """Greedy, but for what is `given` as one value or as one for each row."""
    defaults = {
        "temperature": np.float32(0),
        "top_k": np.int32(0),
        "top_p": np.float32(1),
        "min_p": np.float32(0),
        "uniform": np.float64(0.5),
        "forced_ids": np.int32(-1),
        "num_logprobs": np.int32(-1),
    }
    columns = {name: np.full(rows, given.pop(name, v), v.dtype) for name, v in defaults.items()}
    return SamplingInputs(**columns, edits=edits, masks=masks, **given)
