"""Encoders' kernels compile for each card, at published shapes, and spill nothing."""

import pytest
import torch

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.interface import Attention
from lockstep.kernels.spans import SpanAttention
from tests.support.cpu.steps import step_inputs
from tests.support.cuda.budgets.machine_code import cost
from tests.support.cuda.fake_gpu import CUDA, compile_launches, fake_gpu
from tests.support.marks import slow


def span_launches(dim=64, dtype=torch.bfloat16, capability=86, biased=True):
    with fake_gpu(divmod(capability, 10)) as gpu:
        kernels, attention = CudaKernels(gpu, dtype), Attention(12, 12, dim, 0.1)
        bias = torch.empty(12, 183, device=CUDA) if biased else None
        step = kernels.new_step(StepLimits(16, 1, 1, 1, 16))
        step.load(step_inputs([(0, 16, [0])], logit_rows=[0]))
        qkv, out = kernels.buffer(16, attention.qkv_width), kernels.buffer(16, 12 * dim)
        kernels.attend_spans(step, qkv, SpanAttention(attention, distance_bias=bias), out)
        kernels.pool_rows(step, out, "mean", kernels.buffer(1, 12 * dim))
    return gpu.launches


@pytest.mark.parametrize(
    ("dim", "dtype", "capability", "biased"),
    [
        (64, torch.bfloat16, 86, True),
        slow(32, torch.float32, 80, False),
        slow(64, torch.float32, 86, True),
        slow(72, torch.bfloat16, 90, False),
        slow(128, torch.float16, 80, False),
    ],
    ids=str,
)
def test_nothing_spills(dim, dtype, capability, biased):
    launches = span_launches(dim, dtype, capability, biased)
    costs = {binary.name: cost(binary) for binary in compile_launches(launches, capability)}
    assert len(costs) == 3 and not any(used.spilled_bytes for used in costs.values())
    assert max(used.shared_bytes for used in costs.values()) <= 99 * 1024
