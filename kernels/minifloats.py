"""What the bits of a `MinifloatMatrix` mean, and its parts, in plain PyTorch."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.kernels.extensions import MinifloatMatrix

# The bytes that an E5M3 scale may be: from 2^-14, through 1, to 61,440.
LEAST_SCALE, UNIT_SCALE, GREATEST_SCALE = 8, 120, 247


def values_of(codes: Tensor, bits: int) -> Tensor:
    """The f32 value of each code, given one to a byte.

    With its sign moved to the top, a code is the middle of an f16, subnormal or not.
    """
    words, top = codes.to(torch.int16), bits - 1
    halves = words >> top << 15 | (words & (1 << top) - 1) << (7 if bits == 8 else 9)
    return halves.view(torch.float16).float() * (2.0**8 if bits == 8 else 2.0**14)


def scale_values(scales: Tensor) -> Tensor:
    """Scales in f32. An E5M3 byte is an f16's exponent and the top of its mantissa."""
    if scales.dtype != torch.uint8:
        return scales
    return (scales.to(torch.int16) << 7).view(torch.float16).float()


def codes_of(weight: MinifloatMatrix) -> Tensor:
    """uint8 [outputs, inputs], with one code to a byte."""
    codes = weight.codes
    return codes if weight.bits == 8 else torch.stack([codes & 15, codes >> 4], 2).flatten(1)


def unpacked(weight: MinifloatMatrix) -> Tensor:
    """The f32 matrix."""
    groups = torch.arange(weight.inputs, device=weight.codes.device) // weight.group_size
    scales = scale_values(weight.scales) * weight.factors[:, None]
    return values_of(codes_of(weight), weight.bits) * scales[:, groups]


def some_inputs(weight: MinifloatMatrix, inputs: range) -> MinifloatMatrix:
    """Some columns, which start at a multiple of 16 unless the rows have one scale each.

    A cut inside a group leaves smaller groups, which repeat their scales.
    """
    size, per_byte = math.gcd(weight.group_size, inputs.start), 8 // weight.bits
    if weight.bits == 8 and weight.group_size >= weight.inputs:
        size = len(inputs)
    starts = torch.arange(inputs.start, inputs.stop, size, device=weight.scales.device)
    return replace(
        weight,
        codes=weight.codes[:, inputs.start // per_byte : inputs.stop // per_byte].contiguous(),
        scales=weight.scales.index_select(1, starts // weight.group_size),
        group_size=size,
    )
