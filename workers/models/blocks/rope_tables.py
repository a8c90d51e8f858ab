"""RoPE tables. They are fixed at load, so a token's rotation never depends on what follows it."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.arithmetic import log, power
from lockstep.kernels.interface import Rotary
from lockstep.workers.architectures.rope import (
    Dynamic,
    LinearScaling,
    Llama3,
    LongRope,
    QueryGrowth,
    Rope,
    Yarn,
)

Float64s = NDArray[np.float64]

# Pi as a float32, whose products with whole numbers are exact in float64, and what that lacks.
_PI_HEAD, _PI_TAIL = 3.1415927410125732, -8.742278000372485e-08
# The even terms are those of cos, and the odd ones those of sin.
_TAYLOR = [(1 if n % 4 < 2 else -1) / math.factorial(n) for n in range(22)]
_BLOCK_VALUES = 2**13  # The many passes over a block of this size stay in the CPU's cache.


def rope_tables(rope: Rope, max_model_len: int, device: torch.device) -> Rotary:
    """cos and sin for every position."""
    frequencies = _frequencies(rope, max_model_len)[: rope.dim // 2 - rope.still_pairs].astype(
        np.float32
    )
    positions = np.arange(max_model_len).astype(np.float32)
    tables = np.empty((2, max_model_len, len(frequencies)), np.float32)
    height = max(_BLOCK_VALUES // len(frequencies), 1)
    for first in range(0, max_model_len, height):
        rows = slice(first, first + height)
        # Angles are rounded to f32, as they are in training.
        angles = np.outer(positions[rows], frequencies).astype(np.float64)
        tables[0, rows], tables[1, rows] = _cos_and_sin(angles)
    tables *= np.float32(rope.amplitude)
    cos, sin = (torch.from_numpy(table).to(device) for table in tables)
    axes = torch.tensor(rope.axes, dtype=torch.int32, device=device) if rope.axes else None
    return Rotary(cos, sin, rope.interleaved, gap=rope.still_pairs, axes=axes)


def query_scales(growth: QueryGrowth, max_model_len: int, device: torch.device) -> Tensor:
    """The factor of a query at every position."""
    stretches = np.arange(max_model_len) // growth.trained
    scales = [1 + growth.rate * log(1 + stretch) for stretch in range(stretches[-1] + 1)]
    return torch.from_numpy(np.array(scales, np.float32)[stretches]).to(device)


def _cos_and_sin(angles: Float64s) -> tuple[Float64s, Float64s]:
    """By sums and products alone. NumPy's own functions give other last bits on other CPUs."""
    half_turns = np.rint(angles / math.pi)
    rest = angles - half_turns * _PI_HEAD - half_turns * _PI_TAIL
    sign, square = 1 - 2 * (half_turns - 2 * np.floor(half_turns / 2)), rest * rest

    def series(terms: list[float]) -> Float64s:
        total = np.zeros_like(square)
        for term in reversed(terms):
            total *= square
            total += term
        return total

    return series(_TAYLOR[0::2]) * sign, series(_TAYLOR[1::2]) * rest * sign


def _frequencies(rope: Rope, length: int) -> Float64s:
    """Radians per position, for each pair."""
    plain = _geometric(rope.theta, rope.dim)
    match rope.scaling:
        case None:
            return plain
        case LinearScaling(factor):
            return plain / factor
        case Dynamic(factor, trained):
            stretch = 1 + factor * max(length / trained - 1, 0)
            return _geometric(rope.theta * power(stretch, rope.dim / (rope.dim - 2)), rope.dim)
        case Llama3(factor, trained, slow, fast):
            slowed = 1 - _ramp(trained * plain / math.tau, slow, fast)
            return plain * (1 - slowed + slowed / factor)
        case Yarn(factor) as yarn:
            slowed = _ramp(np.arange(len(plain), dtype=np.float64), *_yarn_blend(rope, yarn))
            return plain * (1 - slowed + slowed / factor)
        case LongRope(trained, short, long):
            return plain / np.array(long if length > trained else short, dtype=np.float64)


def _geometric(theta: float, dim: int) -> Float64s:
    exponents = (np.arange(0, dim, 2) / dim).astype(np.float32).tolist()
    powers = np.array([power(theta, exponent) for exponent in exponents])
    return 1 / powers.astype(np.float32).astype(np.float64)


def _ramp(x: Float64s, start: float, end: float) -> Float64s:
    return np.clip((x - start) / (end - start or 0.001), 0, 1)


def _yarn_blend(rope: Rope, yarn: Yarn) -> tuple[float, float]:
    """The pairs that turn `yarn.fast` and `yarn.slow` times in the trained context."""
    start, end = (
        rope.dim / 2 * (log(yarn.trained / (math.tau * turns)) / log(rope.theta))
        for turns in (yarn.fast, yarn.slow)
    )
    if yarn.truncate:
        start, end = math.floor(start), math.ceil(end)
    return max(start, 0), min(end, rope.dim - 1)
