"""Between float and integer matrices, in plain PyTorch."""

from typing import Literal

import torch
from torch import Tensor

from lockstep.kernels.extensions import IntegerMatrix
from lockstep.kernels.interface import Quantization

GROUP_SIZE = 32
_BITS: dict[Quantization, Literal[4, 8]] = {"int4": 4, "int8": 8}
_PIECE_VALUES = 2**22  # rounded at a time, so that a large matrix is never whole in f32


def quantize(weight: Tensor, quantization: Quantization, device: torch.device) -> IntegerMatrix:
    """Round each group of a row to even steps over its range. The result is on `device`."""
    bits, (outputs, inputs) = _BITS[quantization], weight.shape
    top, groups = 2**bits - 1, -(-inputs // GROUP_SIZE)
    levels = torch.empty(outputs, inputs, dtype=torch.uint8, device=device)
    scales, zeros = (torch.empty(outputs, groups, device=device) for _ in range(2))
    # CUDA divides by a Python number through its reciprocal, which would flip some levels.
    divisor = torch.full((), top, dtype=torch.float32, device=device)
    height = max(_PIECE_VALUES // inputs, 1)
    for first in range(0, outputs, height):
        rows = slice(first, first + height)
        padded = torch.nn.functional.pad(weight[rows].to(device), (0, -inputs % GROUP_SIZE))
        values = torch.unflatten(padded.float(), 1, (groups, GROUP_SIZE))
        # The range takes in 0, since a zero point is one of the levels.
        low, high = values.amin(2).clamp(max=0), values.amax(2).clamp(min=0)
        scales[rows] = (high / divisor - low / divisor).clamp(min=torch.finfo(torch.float32).tiny)
        zeros[rows] = (-low / scales[rows]).round()
        steps = (values / scales[rows, :, None]).round_().add_(zeros[rows, :, None])
        levels[rows] = steps.clamp_(0, top).flatten(1)[:, :inputs]
    return IntegerMatrix(levels, scales, zeros, bits, GROUP_SIZE)


def dequantize(weight: IntegerMatrix) -> Tensor:
    """The f32 matrix that multiplies `x` as it comes."""
    groups = torch.arange(weight.levels.shape[1], device=weight.levels.device) // weight.group_size
    matrix = weight.scales[:, groups] * (weight.levels - weight.zeros[:, groups])
    if weight.order is None:
        return matrix
    inputs = int(weight.order.max()) + 1
    return matrix.new_zeros(len(matrix), inputs).index_add_(1, weight.order, matrix)
