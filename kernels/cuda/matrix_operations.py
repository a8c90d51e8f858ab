"""The operations that read matrices, each with its candidates in order of preference."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.kernels.cuda.checks import matrix_fallbacks as fallbacks
from lockstep.kernels.cuda.checks import matrix_trials as trials
from lockstep.kernels.cuda.checks.selfcheck import TOLERANCE, Candidate, Operation
from lockstep.kernels.cuda.layout.products import DEQUANTIZE, Matmul, Tiling, plain_tile
from lockstep.kernels.cuda.triton import grouped, integers, matmul, rowwise

_DEQUANTIZED_VALUES = 2**27  # The most that are floats at one time, which take 256 MiB.


def cublas_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out = x @ weight.T + bias`, written in place unless `out` is of a wider type."""
    if out.dtype == x.dtype:
        if bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)
    elif bias is None and x.is_cuda and hasattr(torch.ops.aten.mm, "dtype"):
        # From torch 2.8, logits can skip the rounding to 16 bits, which makes false ties.
        out.copy_(torch.ops.aten.mm.dtype(x, weight.T, out.dtype))
    else:
        out.copy_(torch.nn.functional.linear(x, weight, bias))


def _cublas(p: Matmul, tiling: Tiling) -> None:
    cublas_matmul(p.x, p.w.values, p.bias, p.out)


def _through_floats(p: Matmul) -> None:
    """Write a single integer matrix out as floats, a piece at a time, for cuBLAS to multiply."""
    x, width = matmul.in_stored_order(p), p.out.shape[1]
    y = x.new_empty(len(x), p.height) if p.gated else p.out
    step = max(_DEQUANTIZED_VALUES // p.w.inputs // 256, 1) * 256
    floats = x.new_empty(min(step, p.height), p.w.inputs)
    for first in range(0, p.height, step):
        own, piece = slice(first, first + step), floats[: p.height - first]
        integers.dequantize(p.w, first, piece)
        cublas_matmul(x, piece, None if p.bias is None else p.bias[own], y[:, own])
    if p.gated or p.activation:
        rowwise.activate(y[:, :width], y[:, width:] if p.gated else None, p.out, p.activation, 0.0)


def tiled(p: Matmul, tiling: Tiling) -> None:
    """Compute `p` with the tile for its number of rows."""
    if (tile := tiling.tile(p)) == DEQUANTIZE:
        _through_floats(p)
    else:
        matmul.matmul(p, tile, tiling)


def _with_plain_tile(p: Matmul, tiling: Tiling) -> None:
    matmul.matmul(p, plain_tile(p), tiling)


class MatrixOperations:
    """Table lookups, matmuls, and the routing of rows to experts and adapters."""

    def __init__(self, dtype: torch.dtype, deterministic: bool) -> None:
        def operation(name: str, trial: Callable[..., list[Tensor]], *run: Candidate) -> Operation:
            return Operation(name, run, trial, TOLERANCE[dtype], may_fall_back=not deterministic)

        def simple(
            name: str, trial: Callable[..., list[Tensor]], *runs: Callable[..., object]
        ) -> Operation:
            # The reference may read values back, so it is never captured.
            last = Candidate("PyTorch", runs[1], graph_tokens=0)
            return operation(name, trial, Candidate("Triton", runs[0]), last)

        self.fixed_order = deterministic
        self.lookup = simple("lookup", trials.lookup, rowwise.lookup, fallbacks.lookup)
        self.route = simple("routing", trials.route, grouped.route, fallbacks.route)
        self.sort = simple("row sorting", trials.sort, grouped.sort, fallbacks.sort)
        self.mix = simple("expert sum", trials.mix, grouped.mix, fallbacks.mix)
        self._plain = simple("matmul", trials.matmul, _with_plain_tile, fallbacks.matmul)
        # Any matmul. Its tiles are measured against the plain tile, and that against PyTorch. The
        # plain tile keeps one order of summation, so --deterministic may fall back to it too.
        one_tile = Candidate("one plain tile", lambda p, tiling: self._plain(p.variant, p, tiling))
        self.multiply = Operation(
            "tiled matmul",
            [Candidate("Triton", tiled), one_tile],
            trials.tiles,
            TOLERANCE[dtype],
            may_fall_back=True,
        )
        # A single matrix of floats, with no activation.
        self.matmul = self._plain
        if not deterministic:
            self.matmul = operation(
                "matmul",
                trials.matmul,
                Candidate("cuBLAS", _cublas),
                Candidate("Triton", lambda p, tiling: self.multiply(p.variant, p, tiling)),
                Candidate("PyTorch", fallbacks.matmul),
            )

    @property
    def others(self) -> tuple[Operation, ...]:
        """Every operation but `matmul`. Triton is the first choice of each."""
        return (self.lookup, self.route, self.sort, self._plain, self.multiply, self.mix)
