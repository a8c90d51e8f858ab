"""A matmul that sums each output in one order, whatever the numbers of rows and columns."""

import triton
import triton.language as tl
from torch import Tensor

# One tile shape for every batch: another could use other instructions, which round differently.
_TILE = 64
_BAND = 16  # row tiles that run together, so that they share the weights in L2


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x, weight, bias, out, x_stride, out_stride, rows, columns, depth,
    TILE: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    per_band = BAND * tl.cdiv(columns, TILE)
    first = tl.program_id(0) // per_band * BAND
    height = tl.minimum(tl.cdiv(rows, TILE) - first, BAND)
    place = tl.program_id(0) % per_band
    m = ((first + place % height) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    n = (place // height * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + m * x_stride + k[None, :], (m < rows) & (k[None, :] < depth), 0.0)
        b = tl.load(weight + n * depth + k[:, None], (n < columns) & (k[:, None] < depth), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + n, n < columns, 0.0).to(tl.float32)
    tl.store(out + m * out_stride + n, total, (m < rows) & (n < columns))


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out = x @ weight.T + bias`, for a contiguous `weight`."""
    rows, columns = out.shape
    _matmul[(triton.cdiv(rows, _TILE) * triton.cdiv(columns, _TILE),)](
        x, weight, bias, out, x.stride(0), out.stride(0), rows, columns, x.shape[1],
        TILE=_TILE, BLOCK_K=128 // x.element_size(), BAND=_BAND, num_warps=4, num_stages=4,
    )  # fmt: skip
