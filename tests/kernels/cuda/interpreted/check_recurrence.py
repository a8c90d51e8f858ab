"""The Triton kernels of recurrent layers. check_groups.py has whole models."""

import pytest
import torch

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.triton import recurrence
from tests.support.cuda.interpreted_gpu import InterpretedGpu
from tests.support.models.recurrence import (
    Recurring,
    check_against_the_reference,
    check_any_cut_gives_the_same_bits,
    random_layer,
)

RULES = pytest.mark.parametrize("rule", ["delta", "mamba2"])


@RULES
def test_odd_shapes_match_the_reference(rule, monkeypatch):
    # A head then takes two programs, and a program two sequences.
    monkeypatch.setattr(recurrence, "_STATE_VALUES", 64)
    monkeypatch.setattr(recurrence, "_SEQUENCES_AT_ONCE", 2)
    kernels = CudaKernels(InterpretedGpu(), torch.float32)
    check_against_the_reference(kernels, rule, (2, 4, 5, 11, 3), 2e-4)


@pytest.mark.usefixtures("trusted_kernels")
@pytest.mark.parametrize(("rule", "taps"), [("delta", 4), ("mamba2", 1)])
def test_any_cut_batch_or_return_gives_the_same_bits(rule, taps):
    kernels = CudaKernels(InterpretedGpu(), torch.bfloat16, deterministic=True)
    run = Recurring(kernels, random_layer(rule, (1, 1, 8, 4, taps)))
    check_any_cut_gives_the_same_bits(run, 8, steps=4)
