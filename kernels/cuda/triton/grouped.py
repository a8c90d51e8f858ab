"""The steps around a matmul whose matrix differs from row to row, as with experts and adapters.

Rows are routed and sorted into groups on the card, so a graph can hold all of it.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.weights import Groups

SORTED_ROWS = 1024  # at a time


@triton.jit
def _route(
    scores, ids, shares, stride,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK)
    x = tl.load(scores + row * stride + expert, expert < EXPERTS, float("-inf"))
    ordered = tl.where(x == x, x, float("-inf"))  # a padding row may hold NaN, and still picks
    picked = expert < 0
    for _ in range(PICKS):
        best = tl.max(tl.where(picked, float("-inf"), ordered))
        picked |= expert == tl.min(tl.where(~picked & (ordered == best), expert, BLOCK))
    weights = tl.exp(x - tl.max(ordered))
    if RENORMALIZE:
        weights = tl.where(picked, weights, 0.0)
    target = row * PICKS + tl.cumsum(picked.to(tl.int32), 0) - 1
    tl.store(ids + target, expert, picked)
    tl.store(shares + target, weights / tl.sum(weights), picked)


def route(scores: Tensor, ids: Tensor, shares: Tensor, renormalize: bool) -> None:
    """Fill `ids` and `shares`, both contiguous [rows, picks]."""
    rows, experts = scores.shape
    _route[(rows,)](
        scores, ids, shares, scores.stride(0), EXPERTS=experts, PICKS=ids.shape[1],
        RENORMALIZE=renormalize, BLOCK=triton.next_power_of_2(experts), num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _sort(
    ids, members, counts, rows, PICKS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr
):
    group = tl.program_id(0)
    pick = tl.arange(0, BLOCK_P)[None, :]
    count = 0
    # A row picks a group once at most, so the running count is over rows and not over entries.
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)[:, None]
        entries = row * PICKS + pick
        picked = tl.load(ids + entries, (row < rows) & (pick < PICKS), -1) == group
        entry = tl.max(tl.where(picked, entries, -1), 1)
        own = (entry >= 0).to(tl.int32)
        tl.store(members + group * rows + count + tl.cumsum(own, 0) - 1, entry, entry >= 0)
        count += tl.sum(own)
    tl.store(counts + group, count)


def sort(ids: Tensor, groups: int) -> Groups:
    """Group the entries of `ids` [rows, picks]. A row's ids are distinct, and -1 is no group."""
    (rows, picks), counts = ids.shape, ids.new_empty(groups)
    members = ids.new_empty(groups, rows)
    _sort[(groups,)](
        ids, members, counts, rows,
        PICKS=picks, BLOCK_P=triton.next_power_of_2(picks), BLOCK=SORTED_ROWS, num_warps=8,
    )  # fmt: skip
    return Groups(ids, members, counts)


@triton.jit
def _mix(x, shares, out, out_stride, width, PICKS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for pick in range(PICKS):
        entry = row * PICKS + pick
        y = tl.load(x + entry * width + columns, columns < width, 0.0).to(tl.float32)
        total += y * tl.load(shares + entry)
    tl.store(out + row * out_stride + columns, total, columns < width)


def mix(x: Tensor, shares: Tensor, out: Tensor) -> None:
    """Sum each row's picks of a contiguous `x` [rows * picks, width], by their shares."""
    rows, width = out.shape
    _mix[rows, triton.cdiv(width, 1024)](
        x, shares, out, out.stride(0), width,
        PICKS=shares.shape[1], BLOCK=1024, enable_fp_fusion=False,
    )  # fmt: skip
