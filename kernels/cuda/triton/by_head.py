"""A small matrix for each head, which takes latent attention's heads into the latent and out.

One tile serves every number of rows, so a row's bits never depend on the batch.
"""

import triton
import triton.language as tl
from torch import Tensor

BY_HEAD_ROWS = 64
_COLUMNS = 64


@triton.jit(do_not_specialize=["rows"])
def _linear_by_head(
    x, matrices, out, x_stride, out_stride, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, KEPT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(2)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    x += row * x_stride + head * (INPUTS + KEPT)
    out += row * out_stride + head * (KEPT + OUTPUTS)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    # Columns past the end repeat the last one, which spares the loop a mask.
    matrices += (head * OUTPUTS + tl.minimum(n, OUTPUTS - 1)) * INPUTS
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, INPUTS, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        a = tl.load(x + k[None, :], (row < rows) & (k[None, :] < INPUTS), 0.0)
        b = tl.load(matrices + k[:, None], k[:, None] < INPUTS, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out + KEPT + n, total, (row < rows) & (n < OUTPUTS))
    if KEPT > 0:
        copied = (row < rows) & (n < KEPT)
        tl.store(out + n, tl.load(x + INPUTS + n, copied), copied)


def linear_by_head(x: Tensor, matrices: Tensor, out: Tensor, kept: int) -> None:
    """`ExpertKernels.linear_by_head`, with contiguous `matrices` [heads, outputs, inputs]."""
    heads, outputs, inputs = matrices.shape
    grid = (triton.cdiv(len(x), BY_HEAD_ROWS), triton.cdiv(max(outputs, kept), _COLUMNS), heads)
    _linear_by_head[grid](
        x, matrices, out, x.stride(0), out.stride(0), len(x),
        INPUTS=inputs, OUTPUTS=outputs, KEPT=kept, BLOCK_M=BY_HEAD_ROWS, BLOCK_N=_COLUMNS,
        BLOCK_K=128 // x.itemsize, num_warps=4, num_stages=3,
    )  # fmt: skip
