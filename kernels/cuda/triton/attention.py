"""Paged attention over the tiles that `tiles.py` plans.

A softmax in progress is (peak, mass, total): the greatest score in base 2, the sum of the weights
relative to it, and the weighted sum of the values. A tile that covers only a piece of a row's
context leaves that triple as a part, and a second kernel merges the row's parts in order.

In fixed order, prefill and decode run one compiled kernel, which starts a new triple at every
multiple of `SPAN` and merges as the second kernel does. A row's bits then do not depend on whether
its context was split, or on which rows shared its tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.cuda.layout.tiles import SPAN, TILE_FIELDS, WIDE_TILE_TOKENS
from lockstep.kernels.cuda.triton.rowwise import tanh
from lockstep.kernels.interface import Attention

_NO_PEAK = tl.constexpr(-1e30)  # finite, so that merging two empty triples gives no NaN
_LOG2_E = tl.constexpr(1.4426950408889634)
_FIELDS = tl.constexpr(TILE_FIELDS)
_NO_WINDOW = 2**30


@triton.jit
def _attend_range(
    query, position, keys, values, pages, start, end, oldest, scale, softcap, window,
    SLOT: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    d = tl.arange(0, BLOCK_D)[None, :]
    peak = tl.full((BLOCK_M,), _NO_PEAK, tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for block in range(start, end, BLOCK_N):
        n = block + tl.arange(0, BLOCK_N)
        # Other slots may hold another request's NaN, which a weight of zero would not hide.
        wanted = (n >= oldest) & (n < end)
        page = tl.load(pages + n // PAGE, wanted, 0).to(tl.int64)
        offsets = ((page * PAGE + n % PAGE) * SLOT)[:, None] + d
        readable = wanted[:, None] & (d < DIM)
        k = tl.load(keys + offsets, readable, 0.0).to(query.dtype)
        v = tl.load(values + offsets, readable, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        if softcap is not None:
            scores = tanh(scores * (scale / softcap)) * (softcap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        age = position[:, None] - n[None, :]
        scores = tl.where(wanted[None, :] & (age >= 0) & (age < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(query.dtype), v, total * fade[:, None], input_precision="ieee")
        peak = new_peak
    return peak, mass, total


@triton.jit
def _merge(peak, mass, total, next_peak, next_mass, next_total):
    new_peak = tl.maximum(peak, next_peak)
    a = tl.exp2(peak - new_peak)
    b = tl.exp2(next_peak - new_peak)
    return new_peak, mass * a + next_mass * b, total * a[:, None] + next_total * b[:, None]


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend(
    q, keys, values, out, part_totals, part_scales, tiles, order, part_starts, positions,
    page_table, table_stride, out_stride, scale, softcap, window,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    SPAN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0)
    tile = tiles + tl.program_id(2) * _FIELDS
    count = tl.load(tile)
    if tl.program_id(1) * BLOCK_M >= count * GROUP:
        return
    # The query heads that read one KV head share the tile, so each page is read once for all.
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = m < count * GROUP
    place = tl.load(tile + 1) + m // GROUP
    row = tl.load(order + place, live, 0).to(tl.int64)
    head = kv_head * GROUP + m % GROUP
    position = tl.load(positions + row)
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = live[:, None] & (d < DIM)
    query = tl.load(q + ((row * (KV_HEADS * GROUP) + head) * DIM)[:, None] + d, inside, 0.0)

    pages = page_table + tl.load(tile + 2).to(tl.int64) * table_stride
    oldest = tl.maximum(tl.min(tl.where(live, position, 2**30)) - window + 1, 0)
    start = tl.maximum(tl.load(tile + 3), oldest) // BLOCK_N * BLOCK_N
    end = tl.minimum(tl.load(tile + 4), tl.max(tl.where(live, position, 0)) + 1)
    keys += kv_head * DIM
    values += kv_head * DIM
    if SPAN is None:
        peak, mass, total = _attend_range(
            query, position, keys, values, pages, start, end, oldest, scale, softcap, window,
            KV_HEADS * DIM, DIM, PAGE, BLOCK_M, BLOCK_N, BLOCK_D,
        )  # fmt: skip
    else:
        peak = tl.full((BLOCK_M,), _NO_PEAK, tl.float32)
        mass = tl.zeros((BLOCK_M,), tl.float32)
        total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        for span in range(start // SPAN * SPAN, end, SPAN):
            span_peak, span_mass, span_total = _attend_range(
                query, position, keys, values, pages,
                tl.maximum(span, start), tl.minimum(span + SPAN, end), oldest, scale, softcap,
                window, KV_HEADS * DIM, DIM, PAGE, BLOCK_M, BLOCK_N, BLOCK_D,
            )  # fmt: skip
            peak, mass, total = _merge(peak, mass, total, span_peak, span_mass, span_total)

    piece = tl.load(tile + 5)
    if piece < 0:
        target = out + (row * out_stride + head * DIM)[:, None] + d
        tl.store(target, total / mass[:, None], inside)
    else:
        first_part = tl.load(part_starts + place, live, 0).to(tl.int64)
        part = (first_part + piece) * (KV_HEADS * GROUP) + head
        tl.store(part_totals + part[:, None] * DIM + d, total, inside)
        tl.store(part_scales + 2 * part, peak, live)
        tl.store(part_scales + 2 * part + 1, mass, live)


@triton.jit
def _merge_parts(
    part_totals, part_scales, out, order, part_starts, out_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0)
    head = tl.program_id(1)
    first = tl.load(part_starts + place)
    last = tl.load(part_starts + place + 1)
    if first == last:
        return
    d = tl.arange(0, BLOCK_D)[None, :]
    # Each of BLOCK_P lanes merges every BLOCK_P-th part. One lane is the fixed order.
    peak = tl.full((BLOCK_P,), _NO_PEAK, tl.float32)
    mass = tl.zeros((BLOCK_P,), tl.float32)
    total = tl.zeros((BLOCK_P, BLOCK_D), tl.float32)
    for block in range(first, last, BLOCK_P):
        p = block + tl.arange(0, BLOCK_P)
        live = p < last
        part = p.to(tl.int64) * HEADS + head
        peak, mass, total = _merge(
            peak, mass, total,
            tl.load(part_scales + 2 * part, live, _NO_PEAK),
            tl.load(part_scales + 2 * part + 1, live, 0.0),
            tl.load(part_totals + part[:, None] * DIM + d, live[:, None] & (d < DIM), 0.0),
        )  # fmt: skip
    fade = tl.exp2(peak - tl.max(peak))
    result = tl.sum(total * fade[:, None], 0)[None, :] / tl.sum(mass * fade)
    row = tl.load(order + place).to(tl.int64)
    tl.store(out + row * out_stride + head * DIM + d, result, d < DIM)


def _tile_shape(block_d: int, value_bytes: int, wide: bool, fixed_order: bool) -> dict[str, int]:
    """Block sizes that fit the registers, and sm_86's 99 KB of shared memory."""
    shrink = max(block_d // 128, 1) * (value_bytes // 2)
    rows, warps, stages = 16, 4, 3
    if fixed_order:
        rows = 64
    elif wide:
        # One such block fills a processor, so it must hide its own loads. Page ids take two stages.
        rows, warps, stages = 128, 8, 5 if shrink == 1 else 3
    return {
        "BLOCK_M": max(rows // shrink, 16),
        "BLOCK_N": 64 // min(shrink, 4),
        "num_warps": warps,
        "num_stages": stages,
    }


def attend(step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor) -> None:
    """Attend `q`, which is contiguous [tokens, heads, head_dim], over the pages."""
    heads, kv_heads, dim = attention.heads, attention.kv_heads, attention.head_dim
    grid, fixed = step.batch.grid, step.planner.fixed_order
    table = step.page_tables[attention.table]
    block_d = max(triton.next_power_of_2(dim), 16)
    value_bytes = max(q.element_size(), cache.keys.element_size())
    part_totals = q.new_empty((max(grid.parts, 1), heads, dim), dtype=torch.float32)
    part_scales = q.new_empty((max(grid.parts, 1), heads, 2), dtype=torch.float32)
    for tiles, count, wide in (
        (step.wide_tiles, grid.wide_tiles, True),
        (step.narrow_tiles, grid.narrow_tiles, False),
    ):
        if count == 0:
            continue
        shape = _tile_shape(block_d, value_bytes, wide, fixed)
        tokens = min(len(q), WIDE_TILE_TOKENS) if wide else 1
        _attend[kv_heads, triton.cdiv(tokens * heads // kv_heads, shape["BLOCK_M"]), count](
            q, cache.keys, cache.values, out, part_totals, part_scales, tiles, step.order,
            step.part_starts, step.positions, table, table.stride(0),
            out.stride(0), float(attention.scale),
            None if attention.softcap is None else float(attention.softcap),
            min(attention.window or _NO_WINDOW, _NO_WINDOW),
            GROUP=heads // kv_heads, KV_HEADS=kv_heads, DIM=dim, PAGE=step.limits.page_size,
            SPAN=SPAN if fixed else None, BLOCK_D=block_d, enable_fp_fusion=not fixed, **shape,
        )  # fmt: skip
    if grid.parts:
        _merge_parts[grid.decode_rows, heads](
            part_totals, part_scales, out, step.order, step.part_starts, out.stride(0),
            HEADS=heads, DIM=dim, BLOCK_P=1 if fixed else 16, BLOCK_D=block_d,
            enable_fp_fusion=not fixed,
        )  # fmt: skip
