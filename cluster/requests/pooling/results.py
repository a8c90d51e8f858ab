"""From what a model gave to what a request asked for, with the same bits on every host.

docs/kernels.md defines the arithmetic. It is in f64, each sum runs from left to right, and nothing
calls the host's maths library.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.arithmetic import exp

Float64s = NDArray[np.float64]

_LEAST_NORM = 1e-12
_MOST_LOGIT = 200.0  # Past this a probability is 0 or 1 in f32.
_ROWS = 256  # So many are widened at a time, which bounds the memory.
_CHARS_PER_EXP = 64  # the work of one exponential, in characters to tokenize


@dataclass(frozen=True, slots=True)
class Finish:
    """What is done to the rows of one request."""

    width: int  # how many of a row's first values are kept
    activation: Literal["normalize", "sigmoid", "softmax"] | None
    pairs: Sequence[tuple[int, int]] = ()  # if there are any, the results are these rows' cosines

    def cost(self, rows: int) -> int:
        """The work, in characters to tokenize."""
        values = (rows + len(self.pairs)) * self.width
        return (
            values * _CHARS_PER_EXP if self.activation in ("sigmoid", "softmax") else values // 16
        )

    def __call__(self, rows: list[bytes]) -> list[bytes]:
        if self.pairs:
            pairs = (self._widened([rows[a], rows[b]]) for a, b in self.pairs)
            return [_packed(_sums(np.prod(_normalized(pair), 0, keepdims=True))) for pair in pairs]
        if self.activation is None:
            return [row[: 4 * self.width] for row in rows]
        apply = _ACTIVATIONS[self.activation]
        blocks = (self._widened(rows[at : at + _ROWS]) for at in range(0, len(rows), _ROWS))
        return [_packed(row) for block in blocks for row in apply(block)]

    def _widened(self, rows: list[bytes]) -> Float64s:
        values = np.frombuffer(b"".join(rows), "<f4").reshape(len(rows), -1)
        return values[:, : self.width].astype(np.float64)


def _packed(values: Float64s) -> bytes:
    return values.astype("<f4").tobytes()


def _sums(x: Float64s) -> Float64s:
    """Of each row. NumPy's `sum` is free to choose its order, and a running sum is not."""
    return np.add.accumulate(x, 1)[:, -1:]


def _normalized(x: Float64s) -> Float64s:
    return x / np.maximum(np.sqrt(_sums(x * x)), _LEAST_NORM)


def _exps(x: Float64s) -> Float64s:
    powers = x.clip(-_MOST_LOGIT, _MOST_LOGIT).ravel().tolist()
    return np.fromiter(map(exp, powers), np.float64, math.prod(x.shape)).reshape(x.shape)


def _sigmoid(x: Float64s) -> Float64s:
    return 1 / (1 + _exps(-x))


def _softmax(x: Float64s) -> Float64s:
    weights = _exps(x - x.max(1, keepdims=True))
    return weights / _sums(weights)


_ACTIVATIONS = {"normalize": _normalized, "sigmoid": _sigmoid, "softmax": _softmax}
