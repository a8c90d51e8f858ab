"""Paged attention over the tiles that `tiles.py` plans.

A softmax in progress is (peak, mass, total): the greatest score in base 2, the sum of the weights
relative to it, and the weighted sum of the values. A tile that covers only a piece of a row's
context leaves that triple as a part, and a second kernel merges the row's parts in order.

In fixed order, prefill and decode run one compiled kernel, which starts a new triple at every
multiple of `SPAN` and merges as the second kernel does. A row's bits then do not depend on whether
its context was split, or on which rows shared its tile.

A latent key is `LEAD` numbers and then the value, `DIM` wide, which is read once for both products.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.cuda.layout.tiles import SPAN, TILE_FIELDS, WIDE_TILE_TOKENS
from lockstep.kernels.cuda.triton.pages import for_kernels, load_pages
from lockstep.kernels.cuda.triton.pictures import FIELDS, HORIZON_FIELD
from lockstep.kernels.cuda.triton.rowwise import tanh
from lockstep.kernels.interface import Attention

NO_PEAK = tl.constexpr(-1e30)  # finite, so that merging two empty triples gives no NaN
LOG2_E = tl.constexpr(1.4426950408889634)
_FIELDS = tl.constexpr(TILE_FIELDS)
_SPLIT = tl.constexpr(2)  # where `CudaStep.counts` has the number of rows that were split
NO_WINDOW = 2**30
_MOST_PROGRAMS = 2**15  # CUDA allows fewer than twice this along a grid's second axis

# (query rows, keys, warps, stages) for 16-bit heads of up to 128, by compute capability. Each fits
# the card's registers and shared memory. Page ids take two of the stages, so five keep a second
# block of keys in flight. A card that is not listed takes the shapes of the smallest.
_SHAPES = {
    (8, 0): {"narrow": (16, 64, 4, 5), "wide": (128, 64, 8, 5), "fixed": (32, 64, 4, 3)},
    (8, 6): {"narrow": (16, 64, 4, 3), "wide": (128, 32, 8, 5), "fixed": (32, 64, 4, 3)},
    (9, 0): {"narrow": (16, 64, 4, 5), "wide": (128, 64, 8, 5), "fixed": (64, 32, 4, 5)},
}


@triton.jit
def in_base_2(products, scale, softcap):
    """The scores of some products of queries and keys, as powers of 2."""
    if softcap is not None:
        return tanh(products * (scale / softcap)) * (softcap * LOG2_E)
    else:
        return products * (scale * LOG2_E)


@triton.jit
def add_block(peak, mass, total, scores, values):
    """A softmax in progress, after one more block of keys."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    fade = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores - new_peak[:, None])
    mass = mass * fade + tl.sum(weights, 1)
    total = tl.dot(weights.to(values.dtype), values, total * fade[:, None], input_precision="ieee")
    return new_peak, mass, total


@triton.jit
def _attend_range(
    query, lead, position, keys, values, pages, start, end, oldest, plain_start, plain_end,
    scale, softcap, window, ahead,
    SLOT: tl.constexpr, LEAD: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    d = tl.arange(0, BLOCK_D)[None, :]
    peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for block in range(start, end, BLOCK_N):
        n = block + tl.arange(0, BLOCK_N)
        # Other slots may hold another request's NaN, which a weight of zero would not hide.
        wanted = (n >= oldest) & (n < end)
        page = tl.load(pages + n // PAGE, wanted, 0).to(tl.int64)
        slots = ((page * PAGE + n % PAGE) * SLOT)[:, None]
        readable = wanted[:, None] & (d < DIM)
        if LEAD > 0:
            e = tl.arange(0, lead.shape[1])[None, :]
            k = load_pages(keys + slots + e, wanted[:, None] & (e < LEAD), query.dtype)
            v = load_pages(values + slots + d, readable, query.dtype)
            scores = tl.dot(lead, tl.trans(k), input_precision="ieee")
            scores = tl.dot(query, tl.trans(v), scores, input_precision="ieee")
        else:
            k = load_pages(keys + (slots + d), readable, query.dtype)
            v = load_pages(values + (slots + d), readable, query.dtype)
            scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        scores = in_base_2(scores, scale, softcap)
        # Every row sees the whole of most blocks, where a mask would change nothing.
        if (block < plain_start) | (block + BLOCK_N > plain_end):
            age = position[:, None] - n[None, :]
            reached = age >= 0
            if ahead is not None:
                reached = age + ahead[:, None] >= 0
            scores = tl.where(wanted[None, :] & reached & (age < window), scores, float("-inf"))
        peak, mass, total = add_block(peak, mass, total, scores, v)
    return peak, mass, total


@triton.jit
def _merge(peak, mass, total, next_peak, next_mass, next_total):
    new_peak = tl.maximum(peak, next_peak)
    a = tl.exp2(peak - new_peak)
    b = tl.exp2(next_peak - new_peak)
    return new_peak, mass * a + next_mass * b, total * a[:, None] + next_total * b[:, None]


@triton.jit
def _tile_rows(tile, first_m, order, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """For each query of a block: whether it exists, its place in `order`, its row and its head."""
    # The query heads that read one KV head share the tile, so each page is read once for all.
    m = first_m + tl.arange(0, BLOCK_M)
    live = m < tl.load(tile, volatile=True) * GROUP
    place = tl.load(tile + 1, volatile=True) + m // GROUP
    row = tl.load(order + place, live, 0).to(tl.int64)
    return live, place, row, tl.program_id(0) * GROUP + m % GROUP


@triton.jit
def _attend_block(
    q, keys, values, out, part_totals, part_scales, tile, first_m, order, part_starts, positions,
    page_table, table_stride, out_stride, scale, softcap, window, sinks, pictures,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOT: tl.constexpr,
    PAGE: tl.constexpr, SPAN: tl.constexpr, LEAD: tl.constexpr, BLOCK_L: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0)
    live, _, row, head = _tile_rows(tile, first_m, order, GROUP, BLOCK_M)
    position = tl.load(positions + row)
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = live[:, None] & (d < DIM)
    KEY: tl.constexpr = LEAD + DIM
    q += ((row * (KV_HEADS * GROUP) + head) * KEY)[:, None]
    query = tl.load(q + LEAD + d, inside, 0.0)
    lead = None
    if LEAD > 0:
        e = tl.arange(0, BLOCK_L)[None, :]
        lead = tl.load(q + e, live[:, None] & (e < LEAD), 0.0)

    pages = page_table + tl.load(tile + 2).to(tl.int64) * table_stride
    earliest = tl.min(tl.where(live, position, 2**30))
    latest = tl.max(tl.where(live, position, 0))
    oldest = tl.maximum(earliest - window + 1, tl.load(tile + 3))
    start = oldest // BLOCK_N * BLOCK_N
    ahead = None
    furthest = latest
    if pictures is not None:
        horizon = tl.load(pictures + row * FIELDS + HORIZON_FIELD)
        ahead, furthest = horizon - position, tl.max(tl.where(live, horizon, 0))
    end = tl.minimum(tl.load(tile + 4), furthest + 1)
    plain_start = tl.maximum(latest - window + 1, oldest)
    plain_end = tl.minimum(earliest + 1, end)
    keys += kv_head * KEY
    values += kv_head * KEY
    if SPAN is None:
        peak, mass, total = _attend_range(
            query, lead, position, keys, values, pages, start, end, oldest, plain_start, plain_end,
            scale, softcap, window, ahead, SLOT, LEAD, DIM, PAGE, BLOCK_M, BLOCK_N, BLOCK_D,
        )  # fmt: skip
    else:
        peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
        mass = tl.zeros((BLOCK_M,), tl.float32)
        total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        for span in range(start // SPAN * SPAN, end, SPAN):
            span_peak, span_mass, span_total = _attend_range(
                query, lead, position, keys, values, pages,
                tl.maximum(span, start), tl.minimum(span + SPAN, end), oldest,
                plain_start, plain_end, scale, softcap, window, ahead,
                SLOT, LEAD, DIM, PAGE, BLOCK_M, BLOCK_N, BLOCK_D,
            )  # fmt: skip
            peak, mass, total = _merge(peak, mass, total, span_peak, span_mass, span_total)

    # These are read again, with volatile loads, so that the loop above need not hold them.
    live, place, row, head = _tile_rows(tile, first_m, order, GROUP, BLOCK_M)
    inside = live[:, None] & (d < DIM)
    piece = tl.load(tile + 5)
    if piece < 0:
        if sinks is not None:
            mass += tl.exp2(tl.load(sinks + head) * LOG2_E - peak)
        target = out + (row * out_stride + head * DIM)[:, None] + d
        tl.store(target, total / mass[:, None], inside)
    else:
        first_part = tl.load(part_starts + place, live, 0).to(tl.int64)
        part = (first_part + piece) * (KV_HEADS * GROUP) + head
        tl.store(part_totals + part[:, None] * DIM + d, total, inside)
        tl.store(part_scales + 2 * part, peak, live)
        tl.store(part_scales + 2 * part + 1, mass, live)


@triton.jit(do_not_specialize=["kind", "tile_blocks", "table_stride", "window"])
def _attend(
    q, keys, values, out, part_totals, part_scales, tiles, counts, kind, tile_blocks, order,
    part_starts, positions, page_table, table_stride, out_stride, scale, softcap, window, sinks,
    pictures,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOT: tl.constexpr,
    PAGE: tl.constexpr, SPAN: tl.constexpr, LEAD: tl.constexpr, BLOCK_L: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    # A graph's grid is fixed, so its programs take turns at however many blocks the step has.
    # Values hoisted out of this loop would crowd the inner one's registers.
    items = tl.load(counts + kind) * tile_blocks
    for item in tl.range(tl.program_id(1), items, tl.num_programs(1), disable_licm=True):
        tile = tiles + item // tile_blocks * _FIELDS
        first_m = item % tile_blocks * BLOCK_M
        if first_m < tl.load(tile) * GROUP:
            _attend_block(
                q, keys, values, out, part_totals, part_scales, tile, first_m, order, part_starts,
                positions, page_table, table_stride, out_stride, scale, softcap, window, sinks,
                pictures,
                GROUP, KV_HEADS, DIM, SLOT, PAGE, SPAN, LEAD, BLOCK_L, BLOCK_M, BLOCK_N, BLOCK_D,
            )  # fmt: skip


@triton.jit
def _merge_parts(
    part_totals, part_scales, out, order, part_starts, split_places, counts, out_stride, sinks,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    d = tl.arange(0, BLOCK_D)[None, :]
    for item in range(tl.program_id(1), tl.load(counts + _SPLIT), tl.num_programs(1)):
        place = tl.load(split_places + item)
        last = tl.load(part_starts + place + 1)
        # Each of BLOCK_P lanes merges every BLOCK_P-th part. One lane is the fixed order.
        peak = tl.full((BLOCK_P,), NO_PEAK, tl.float32)
        mass = tl.zeros((BLOCK_P,), tl.float32)
        total = tl.zeros((BLOCK_P, BLOCK_D), tl.float32)
        for block in range(tl.load(part_starts + place), last, BLOCK_P):
            p = block + tl.arange(0, BLOCK_P)
            live = p < last
            part = p.to(tl.int64) * HEADS + head
            peak, mass, total = _merge(
                peak, mass, total,
                tl.load(part_scales + 2 * part, live, NO_PEAK),
                tl.load(part_scales + 2 * part + 1, live, 0.0),
                tl.load(part_totals + part[:, None] * DIM + d, live[:, None] & (d < DIM), 0.0),
            )  # fmt: skip
        fade = tl.exp2(peak - tl.max(peak))
        whole_mass = tl.sum(mass * fade)
        if sinks is not None:
            whole_mass += tl.exp2(tl.load(sinks + head) * LOG2_E - tl.max(peak))
        result = tl.sum(total * fade[:, None], 0)[None, :] / whole_mass
        row = tl.load(order + place).to(tl.int64)
        tl.store(out + row * out_stride + head * DIM + d, result, d < DIM)


def tile_shape(
    capability: tuple[int, int],
    block_d: int,
    value_bytes: int,
    wide: bool,
    fixed_order: bool,
    latent: bool,
) -> dict[str, int]:
    shapes = _SHAPES.get(capability, _SHAPES[8, 6])
    rows, keys, warps, stages = shapes["fixed" if fixed_order else "wide" if wide else "narrow"]
    # Wider heads and wider values take smaller blocks, and fewer of them in flight.
    shrink = max(block_d // 128, 1) * (value_bytes // 2)
    # A latent key holds its own value, which leaves room for twice the keys. With fewer of them,
    # several warps would compute the same scores.
    if latent and (block_d, value_bytes) == (512, 2) and not (wide or fixed_order):
        keys *= 2
    # Blocks cannot shrink further, so more threads must share the two totals of the fixed order.
    if fixed_order and block_d >= 512 and not latent:
        warps = 8
    return {
        "BLOCK_M": max(rows // shrink, 16),
        "BLOCK_N": max(keys // shrink, 16),
        "num_warps": warps,
        "num_stages": stages if shrink == 1 else 3,
        "maxnreg": 255,  # left to itself, ptxas may spill to fit one more block on a processor
    }


def _programs(step: CudaStep, kv_heads: int, wide: bool, tile_blocks: int) -> int:
    """Programs for each KV head: one for each block that the step is likely to have."""
    grid, processors = step.batch.grid, step.planner.processors
    at_once = max(2 * processors // kv_heads, 1)
    if not wide:
        likely = min(4 * grid.decode_rows, max(grid.decode_rows, 2 * processors)) * tile_blocks
        return min(grid.narrow_tiles * tile_blocks, max(likely, at_once), _MOST_PROGRAMS)
    programs = grid.prompt_tiles * tile_blocks + at_once
    # A tile of a few rows fills only its first block. If the two counts had a common factor, all
    # such blocks would fall to a few of the programs.
    while math.gcd(programs, tile_blocks) > 1:
        programs += 1
    return min(grid.wide_tiles * tile_blocks, programs, _MOST_PROGRAMS)


def attend(step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor) -> None:
    """Attend `q`, which is contiguous [tokens, heads, head_dim], over the pages."""
    heads, kv_heads, dim = attention.heads, attention.kv_heads, attention.value_dim
    grid, fixed = step.batch.grid, step.planner.fixed_order
    table = step.page_tables[attention.table]
    lead = attention.head_dim - dim
    block_d, block_l = (max(triton.next_power_of_2(width), 16) for width in (dim, lead))
    value_bytes = max(q.element_size(), cache.keys.element_size())
    keys, values = for_kernels(cache.keys), for_kernels(cache.values)
    part_totals = q.new_empty((max(grid.parts, 1), heads, dim), dtype=torch.float32)
    part_scales = q.new_empty((max(grid.parts, 1), heads, 2), dtype=torch.float32)
    for tiles, count, wide in (
        (step.wide_tiles, grid.wide_tiles, True),
        (step.narrow_tiles, grid.narrow_tiles, False),
    ):
        if count == 0:
            continue
        shape = tile_shape(step.gpu.capability, block_d, value_bytes, wide, fixed, lead > 0)
        tokens = min(len(q), WIDE_TILE_TOKENS) if wide else 1
        tile_blocks = triton.cdiv(tokens * heads // kv_heads, shape["BLOCK_M"])
        _attend[kv_heads, _programs(step, kv_heads, wide, tile_blocks)](
            q, keys, values, out, part_totals, part_scales, tiles, step.counts,
            int(wide), tile_blocks, step.order, step.part_starts, step.positions, table,
            table.stride(0), out.stride(0), float(attention.scale),
            None if attention.softcap is None else float(attention.softcap),
            min(attention.window or NO_WINDOW, NO_WINDOW), attention.sinks,
            step.pictures if attention.sees_ahead else None,
            GROUP=heads // kv_heads, KV_HEADS=kv_heads, DIM=dim, SLOT=cache.slot_width,
            PAGE=step.limits.page_size, SPAN=SPAN if fixed else None, BLOCK_D=block_d,
            LEAD=lead, BLOCK_L=block_l, enable_fp_fusion=not fixed, **shape,
        )  # fmt: skip
    if grid.parts:
        at_once = max(4 * step.planner.processors // heads, 1)
        _merge_parts[heads, min(grid.decode_rows, at_once)](
            part_totals, part_scales, out, step.order, step.part_starts, step.split_places,
            step.counts, out.stride(0), attention.sinks, HEADS=heads, DIM=dim,
            BLOCK_P=1 if fixed else 16, BLOCK_D=block_d, enable_fp_fusion=not fixed,
        )  # fmt: skip
