"""The Triton kernels of recurrent layers, alone and in whole models."""

import pytest
import torch

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.triton import recurrence
from lockstep.kernels.reference import ReferenceKernels
from tests.support.cuda.interpreted_gpu import InterpretedGpu
from tests.support.models.recurrence import (
    Recurring,
    check_any_cut_gives_the_same_bits,
    random_layer,
    random_rows,
)

RULES = pytest.mark.parametrize("rule", ["delta", "mamba2"])


@RULES
def test_odd_shapes_match_the_reference(rule, monkeypatch):
    # A head then takes two programs, and a program two sequences.
    monkeypatch.setattr(recurrence, "_STATE_VALUES", 64)
    monkeypatch.setattr(recurrence, "_SEQUENCES_AT_ONCE", 2)
    layer = random_layer(rule, (2, 4, 5, 11, 3))
    x, results = random_rows(layer, 5), []
    for kernels in (CudaKernels(InterpretedGpu(), torch.float32), ReferenceKernels()):
        run = Recurring(kernels, layer)
        first = run((x[:3], -1, {0: 0, 2: 1}))
        results.append([*first, *run((x[1:2], 0, {}), (x[:1], -1, {}), (x[3:], 1, {0: 1}))])
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)


@pytest.mark.usefixtures("trusted_kernels")
@pytest.mark.parametrize(("rule", "taps"), [("delta", 4), ("mamba2", 1)])
def test_any_cut_batch_or_return_gives_the_same_bits(rule, taps):
    kernels = CudaKernels(InterpretedGpu(), torch.bfloat16, deterministic=True)
    run = Recurring(kernels, random_layer(rule, (1, 1, 8, 4, taps)))
    check_any_cut_gives_the_same_bits(run, 8, steps=4)
