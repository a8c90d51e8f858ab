"""The kernels of recurrent layers compile for each card, at published and at extreme shapes."""

import math

import pytest
import torch

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.interface import Norm
from lockstep.kernels.recurrence import Recurrence, StateShape
from tests.support.cuda.budgets.machine_code import cost
from tests.support.cuda.fake_gpu import CUDA, compile_launches, fake_gpu
from tests.support.cuda.parity import step_inputs
from tests.support.marks import slow


@pytest.mark.parametrize(
    ("rule", "shape", "capability"),
    [
        ("delta", (16, 32, 128, 128, 4), 86),
        slow("delta", (16, 32, 128, 128, 4), 90),
        slow("mamba2", (8, 128, 128, 80, 4), 86),
        slow("mamba2", (8, 256, 256, 64, 4), 90),
        slow("delta", (1, 3, 21, 1, 1), 80),
    ],
    ids=str,
)
def test_nothing_spills_and_the_scan_sums_within_a_warp(rule, shape, capability):
    shape = StateShape(*shape)
    with fake_gpu(divmod(capability, 10)) as gpu:
        kernels, width = CudaKernels(gpu, torch.bfloat16), shape.heads * shape.value_dim
        filters = torch.empty(shape.taps, shape.channels, device=CUDA)
        vector = torch.empty(shape.channels, device=CUDA)
        extra, norm = vector if rule == "mamba2" else None, Norm("rms", vector, None, 1e-6)
        layer = Recurrence(
            rule, shape, filters, extra, vector, vector, (0.0, math.inf), extra, norm
        )
        step = kernels.new_step(StepLimits(16, 1, 1, 1, 16))
        step.load(step_inputs([(16, 16, [0])]))
        x, out = kernels.buffer(16, sum(layer.widths)), kernels.buffer(16, width)
        kernels.recur(step, x, layer, kernels.new_states(2, shape), out)
    costs = {binary.name: cost(binary) for binary in compile_launches(gpu.launches, capability)}
    assert len(costs) == 3 and not any(used.spilled_bytes for used in costs.values())
    assert costs["_scan"].shared_bytes <= 1024
