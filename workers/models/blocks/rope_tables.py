"""RoPE tables. They are fixed at load, so a token's rotation never depends on what follows it."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep.kernels.interface import Rotary
from lockstep.workers.architectures.rope import Dynamic, LinearScaling, Llama3, LongRope, Rope, Yarn

Float64s = NDArray[np.float64]


def rope_tables(rope: Rope, max_model_len: int, device: torch.device) -> Rotary:
    """cos and sin for every position."""
    # Angles are rounded to f32, as they are in training. Their cosines are taken in f64, so that
    # hosts whose maths libraries differ in the last bit still round to the same table.
    positions = np.arange(max_model_len, dtype=np.float32)
    angles = np.outer(positions, _frequencies(rope, max_model_len).astype(np.float32))
    cos, sin = (
        torch.from_numpy(wave(angles, out=np.empty_like(angles), dtype=np.float64))
        .mul_(rope.amplitude)
        .to(device)
        for wave in (np.cos, np.sin)
    )
    return Rotary(cos, sin, rope.interleaved)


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
            return _geometric(rope.theta * stretch ** (rope.dim / (rope.dim - 2)), rope.dim)
        case Llama3(factor, trained, slow, fast):
            slowed = 1 - _ramp(trained * plain / math.tau, slow, fast)
            return plain * (1 - slowed + slowed / factor)
        case Yarn(factor) as yarn:
            slowed = _ramp(np.arange(len(plain), dtype=np.float64), *_yarn_blend(rope, yarn))
            return plain * (1 - slowed + slowed / factor)
        case LongRope(trained, short, long):
            return plain / np.array(long if length > trained else short, dtype=np.float64)


def _geometric(theta: float, dim: int) -> Float64s:
    exponents = (np.arange(0, dim, 2) / dim).astype(np.float32).astype(np.float64)
    return 1 / (theta**exponents).astype(np.float32).astype(np.float64)


def _ramp(x: Float64s, start: float, end: float) -> Float64s:
    return np.clip((x - start) / (end - start or 0.001), 0, 1)


def _yarn_blend(rope: Rope, yarn: Yarn) -> tuple[float, float]:
    """The pairs that turn `yarn.fast` and `yarn.slow` times in the trained context."""
    start, end = (
        rope.dim / 2 * math.log(yarn.trained / (math.tau * turns), rope.theta)
        for turns in (yarn.fast, yarn.slow)
    )
    if yarn.truncate:
        start, end = math.floor(start), math.ceil(end)
    return max(start, 0), min(end, rope.dim - 1)
