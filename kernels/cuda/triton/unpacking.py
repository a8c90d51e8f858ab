"""Writes quantized weights out as floats, which cuBLAS multiplies faster when rows are many."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.weights import Matrices
from lockstep.kernels.cuda.triton.integers import dequantized, run_length
from lockstep.kernels.cuda.triton.minifloats import decoded, row_factors


@triton.jit(do_not_specialize=["height", "first", "rows"])
def _dequantize(
    values, scales, factors, out, height, first, rows,
    DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    row = tl.program_id(0) // blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    n, turn = first + tl.minimum(row, rows - 1), tl.program_id(0) % blocks
    if factors is None:
        weights = dequantized(
            values, scales, n, height, turn,
            DEPTH, GROUP_SIZE, BITS, BLOCK_K, RUN, out.dtype.element_ty,
        )  # fmt: skip
    else:
        weights = decoded(
            values, scales, n, height, turn,
            DEPTH, GROUP_SIZE, BITS, BLOCK_K, RUN, out.dtype.element_ty,
        ).to(tl.float32) * row_factors(factors, n, BITS)[:, None]  # fmt: skip
    k = turn * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    target = out + row.to(tl.int64)[:, None] * DEPTH + k
    tl.store(target, weights, (row[:, None] < rows) & (k < DEPTH))


def dequantize(w: Matrices, first: int, out: Tensor) -> None:
    """Fill a contiguous `out` with the rows from `first` on, their columns as they are stored."""
    _dequantize[(triton.cdiv(len(out), 32) * triton.cdiv(w.inputs, 256),)](
        w.values, w.scale_words, w.factors, out, len(w.values), first, len(out),
        DEPTH=w.inputs, GROUP_SIZE=w.group_size, BITS=w.bits, BLOCK_N=32, BLOCK_K=256,
        RUN=run_length(w, 256), enable_fp_fusion=False,
    )  # fmt: skip
