"""Rounding a matrix to integers."""

import pytest
import torch

from lockstep.kernels import integers
from lockstep.kernels.integers import dequantize, quantize

CPU = torch.device("cpu")


@pytest.mark.parametrize(("quantization", "top"), [("int4", 15), ("int8", 255)])
@pytest.mark.parametrize("inputs", [1, 32, 75])
def test_every_value_is_within_half_a_step_whatever_the_other_rows(
    quantization, top, inputs, monkeypatch
):
    weight = torch.randn(inputs, 9, generator=torch.Generator().manual_seed(0)).bfloat16().T
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    weight[3] *= 1e37
    weight[4] *= 1e-30
    matrix = quantize(weight, quantization, CPU)
    assert matrix.levels.max() <= top and 0 <= matrix.zeros.min() <= matrix.zeros.max() <= top
    for own, rounded in zip(weight.split(32, 1), dequantize(matrix).split(32, 1), strict=True):
        step = (own.double().amax(1).clamp(min=0) - own.double().amin(1).clamp(max=0)) / top
        assert ((own - rounded).abs().amax(1) <= 0.501 * step).all()
    monkeypatch.setattr(integers, "_PIECE_VALUES", 2 * inputs)
    assert dequantize(quantize(weight[4:], quantization, CPU)).equal(dequantize(matrix)[4:])
