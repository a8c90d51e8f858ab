"""Matmuls whose weights are integers, or differ from row to row, as with experts and adapters.

Rows are sorted into groups on the card, so a graph can hold all of it. There is one tile shape,
so an output's bits depend on its own row alone.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.weights import Groups, Matrices

_TILE = 64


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


@triton.jit(do_not_specialize=["entries", "capacity"])
def _sort(ids, members, counts, entries, capacity, BLOCK: tl.constexpr):
    group = tl.program_id(0)
    count = 0
    for block in range(0, entries, BLOCK):
        entry = block + tl.arange(0, BLOCK)
        own = (tl.load(ids + entry, entry < entries, -1) == group).to(tl.int32)
        tl.store(members + group * capacity + count + tl.cumsum(own, 0) - 1, entry, own != 0)
        count += tl.sum(own)
    tl.store(counts + group, count)


def sort(ids: Tensor, groups: int) -> Groups:
    """Group the entries of `ids` [rows, picks]. A row's ids are distinct, and -1 is no group."""
    members, counts = ids.new_empty(groups, len(ids)), ids.new_empty(groups)
    _sort[(groups,)](ids, members, counts, ids.numel(), len(ids), BLOCK=1024)
    return Groups(members, counts)


@triton.jit
def _dequantized(
    values, scales, zeros, n, live, start,
    DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    if BITS == 4:
        pair = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        pairs = (DEPTH + 1) // 2
        packed = tl.load(values + n * pairs + pair, live & (pair < pairs), 0)
        levels = tl.interleave(packed & 15, packed >> 4)
    else:
        k = start + tl.arange(0, BLOCK_K)[None, :]
        levels = tl.load(values + n * DEPTH + k, live & (k < DEPTH), 0)
    # A block of K lies within one group.
    group = n * ((DEPTH + GROUP_SIZE - 1) // GROUP_SIZE) + start // GROUP_SIZE
    zero = tl.load(zeros + group, live, 0.0).to(tl.float32)
    return (levels.to(tl.float32) - zero) * tl.load(scales + group, live, 0.0)


@triton.jit(do_not_specialize=["rows", "capacity"])
def _multiply(
    x, values, scales, zeros, order, bias, members, counts, out,
    x_stride, out_stride, rows, capacity, columns,
    DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr, MATRICES: tl.constexpr,
    REPEAT: tl.constexpr, ADD: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(1)
    if members is None:
        matrix = 0
        entry = tile * TILE + tl.arange(0, TILE)
        live = entry < rows
    else:
        # Groups take row tiles in turn. The grid is an upper bound, so the last tiles are spare.
        group = tl.arange(0, BLOCK_G)
        tiles = (tl.load(counts + group, group < MATRICES, 0) + (TILE - 1)) // TILE
        if tile >= tl.sum(tiles):
            return
        before = tl.cumsum(tiles, 0) <= tile
        matrix = tl.sum(before.to(tl.int32))
        place = (tile - tl.sum(tl.where(before, tiles, 0))) * TILE + tl.arange(0, TILE)
        live = place < tl.load(counts + matrix)
        entry = tl.load(members + matrix * capacity + place, live, 0)
    m = entry.to(tl.int64)[:, None]
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    n = (column + matrix * columns).to(tl.int64)[:, None]
    wanted = column[:, None] < columns
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        source = k if order is None else tl.load(order + matrix * DEPTH + k, k < DEPTH, 0)
        a = tl.load(x + m // REPEAT * x_stride + source, live[:, None] & (k < DEPTH), 0.0)
        if scales is None:
            b = tl.load(values + n * DEPTH + k, wanted & (k < DEPTH), 0.0)
        else:
            b = _dequantized(
                values, scales, zeros, n, wanted, start, DEPTH, GROUP_SIZE, BITS, BLOCK_K
            ).to(a.dtype)
        total = tl.dot(a, tl.trans(b), total, input_precision="ieee")
    inside = live[:, None] & (column[None, :] < columns)
    target = out + m * out_stride + column[None, :]
    if bias is not None:
        total += tl.load(bias + column, column < columns, 0.0).to(tl.float32)[None, :]
    if ADD:
        total += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, total, inside)


def multiply(
    x: Tensor, w: Matrices, bias: Tensor | None, groups: Groups | None, out: Tensor, add: bool
) -> None:
    """Store or add each row of `out` from its group's matrix. `x` may have a row for several."""
    (rows, columns), depth = out.shape, x.shape[1]
    count, order, tiles = len(w.values) // columns, w.order, triton.cdiv(rows, _TILE)
    if groups is not None:
        tiles = min(tiles + count - 1, rows)
    elif order is not None:  # one order serves every row, so gather once
        x, order = x.index_select(1, order.view(-1)), None
    narrow = x.element_size() == 4 or (w.group_size < depth and w.group_size % 64 != 0)
    _multiply[triton.cdiv(columns, _TILE), tiles](
        x, w.values, w.scales, w.zeros, order, bias,
        groups and groups.members, groups and groups.counts, out,
        x.stride(0), out.stride(0), rows, groups.members.shape[1] if groups else 0, columns,
        DEPTH=depth, GROUP_SIZE=w.group_size, BITS=w.bits, MATRICES=count, REPEAT=rows // len(x),
        ADD=add, TILE=_TILE, BLOCK_K=32 if narrow else 64,
        BLOCK_G=max(triton.next_power_of_2(count), 2), num_warps=4, num_stages=4,
    )  # fmt: skip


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
