"""The steps around a matmul whose matrix differs from row to row, as with experts and adapters.

Rows are routed and sorted into groups on the card, so a graph can hold all of it.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.weights import Groups
from lockstep.kernels.extensions import Routing, SharedOutput

SORTED_ROWS = 1024  # A program of the sort reads this many rows at a time.
# Up to this many rows, each group's program is a single warp, as there may be hundreds of groups.
_FEW_ROWS = 32


@triton.jit
def _best(merits, label, COUNT: tl.constexpr):
    """Whether each place has one of the `COUNT` labels of most merit. Ties go to the lowest."""
    picked = label < 0
    for _ in range(COUNT):
        best = tl.max(tl.where(picked, float("-inf"), merits))
        picked |= label == tl.min(tl.where(~picked & (merits == best), label, merits.shape[0]))
    return picked


@triton.jit
def _route(
    scores, bias, scales, ids, shares, stride,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK)
    inside = expert < EXPERTS
    x = tl.load(scores + row * stride + expert, inside, float("-inf"))
    merits = x
    if bias is not None:
        weights = tl.sigmoid(x)
        merits = weights + tl.load(bias + expert, inside, float("-inf"))
    # A padding row may hold NaN, and still picks.
    merits = tl.where(merits == merits, merits, float("-inf"))
    if GROUPS > 1:
        group = expert // (EXPERTS // GROUPS)
        worth = tl.full((BLOCK,), float("-inf"), tl.float32)
        for g in range(GROUPS):
            own = tl.where(group == g, merits, float("-inf"))
            first, place = tl.max(own, 0, return_indices=True)
            second = tl.max(tl.where(expert == place, float("-inf"), own))
            worth = tl.where(group == g, first + second, worth)
        merits = tl.where(_best(worth, group, KEPT_GROUPS), merits, float("-inf"))
    picked = _best(merits, expert, PICKS)
    if bias is None:
        weights = tl.exp(x - tl.max(merits))
        weights /= tl.sum(tl.where(picked, weights, 0.0) if RENORMALIZE else weights)
    elif RENORMALIZE:
        weights /= tl.sum(tl.where(picked, weights, 0.0)) + 1e-20
    if scales is not None:
        weights *= tl.load(scales + expert, inside, 0.0)
    target = row * PICKS + tl.cumsum(picked.to(tl.int32), 0) - 1
    tl.store(ids + target, expert, picked)
    tl.store(shares + target, weights, picked)


def route(scores: Tensor, ids: Tensor, shares: Tensor, routing: Routing) -> None:
    """Fill `ids` and `shares`, both contiguous [rows, picks]."""
    rows, experts = scores.shape
    _route[(rows,)](
        scores, routing.bias, routing.scales, ids, shares, scores.stride(0),
        EXPERTS=experts, PICKS=ids.shape[1], RENORMALIZE=routing.renormalize, GROUPS=routing.groups,
        KEPT_GROUPS=routing.kept_groups, BLOCK=triton.next_power_of_2(experts), num_warps=1,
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
    block, warps = (_FEW_ROWS, 1) if rows <= _FEW_ROWS else (SORTED_ROWS, 8)
    _sort[(groups,)](
        ids, members, counts, rows,
        PICKS=picks, BLOCK_P=triton.next_power_of_2(picks), BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return Groups(ids, members, counts)


@triton.jit
def _mix(
    x, shares, shared, gate, out, shared_stride, gate_stride, out_stride, width,
    PICKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for pick in range(PICKS):
        entry = row * PICKS + pick
        y = tl.load(x + entry * width + columns, columns < width, 0.0).to(tl.float32)
        total += y * tl.load(shares + entry)
    if shared is not None:
        last = tl.load(shared + row * shared_stride + columns, columns < width, 0.0).to(tl.float32)
        if gate is not None:
            last *= tl.sigmoid(tl.load(gate + row * gate_stride))
        total += last
    tl.store(out + row * out_stride + columns, total, columns < width)


def mix(x: Tensor, shares: Tensor, out: Tensor, shared: SharedOutput | None) -> None:
    """Sum each row's picks of a contiguous `x` [rows * picks, width], by their shares."""
    rows, width = out.shape
    more = shared or (None, None)
    _mix[rows, triton.cdiv(width, 1024)](
        x, shares, *more, out, *(0 if t is None else t.stride(0) for t in more), out.stride(0),
        width, PICKS=shares.shape[1], BLOCK=1024, enable_fp_fusion=False,
    )  # fmt: skip
