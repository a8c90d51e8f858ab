"""The one matmul kernel: float or quantized weights, and one matrix or one for each row group.

The weights are the first operand of the dot. The card wants at least 16 or 64 rows of that one and
only 8 of the other, and it takes the first from registers, where quantized weights become floats.

Unsplit, an output is one running sum over its inputs, whatever the numbers of rows and columns.
Split, the parts are added in rising order, whichever block ends last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.products import MAX_SPLITS, Matmul, Tile, Tiling
from lockstep.kernels.cuda.layout.weights import Groups
from lockstep.kernels.cuda.triton.integers import dequantized, run_length
from lockstep.kernels.cuda.triton.minifloats import decoded, row_factors
from lockstep.kernels.cuda.triton.rowwise import activated

_BAND = 16  # row tiles that run together, so that they share the weights in L2


@triton.jit
def _finish(
    total, bias, out, out_stride, entry, live, first_column, columns, alpha, limit,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    """Store a tile [columns, rows]. A gated one has the gate's columns in its first half."""
    WIDTH: tl.constexpr = total.shape[0] // 2 if GATED else total.shape[0]
    if bias is not None:
        place = tl.arange(0, total.shape[0])
        n = tl.minimum(first_column + place % WIDTH, columns - 1) + place // WIDTH * columns
        total += tl.load(bias + n).to(tl.float32)[:, None]
    # An activation reads rounded values, as it does when it is a kernel of its own.
    if GATED:
        both = tl.reshape(total.to(out.dtype.element_ty), (2, WIDTH, total.shape[1]))
        gate, factor = tl.split(tl.permute(both, (2, 1, 0)))
        gate, factor = gate.to(tl.float32), factor.to(tl.float32)
        if limit is not None:  # Unlike `minimum`, `where` lets a NaN reach the sampler.
            gate = tl.where(gate > limit, limit, gate)
            factor = tl.where(factor > limit, limit, tl.where(factor < -limit, -limit, factor))
            y = gate * tl.sigmoid(alpha * gate) * (factor + 1.0)
        else:
            y = activated(gate, 0.0, ACTIVATION) * factor
    elif ACTIVATION != "identity":
        y = activated(tl.trans(total).to(out.dtype.element_ty).to(tl.float32), 0.0, ACTIVATION)
    else:
        y = tl.trans(total)
    column = first_column + tl.arange(0, WIDTH)[None, :]
    target = out + entry.to(tl.int64)[:, None] * out_stride + column
    inside = live[:, None] & (column < columns)
    if ADD:
        y += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, y, inside)


@triton.jit(do_not_specialize=["rows", "height", "turns"])
def _matmul(
    x, values, scales, factors, bias, members, counts, parts, arrivals, out,
    x_stride, out_stride, columns, rows, height, turns, alpha, limit,
    DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr,
    GROUPS: tl.constexpr, REPEAT: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ADD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr, BAND: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    across = tl.cdiv(columns, WIDTH)
    block = tl.program_id(0)
    if members is None:
        matrix = 0
        count = rows
    else:
        # Groups take blocks in turn. The grid is an upper bound, so the last blocks are spare.
        group = tl.arange(0, BLOCK_G)
        sizes = tl.load(counts + group, group < GROUPS, 0)
        blocks = (sizes + (BLOCK_M - 1)) // BLOCK_M * across
        before = tl.cumsum(blocks, 0) <= block
        matrix = tl.sum(before.to(tl.int32))
        if matrix >= GROUPS:
            return
        block -= tl.sum(tl.where(before, blocks, 0))
        count = tl.load(counts + matrix)
    # Neighbouring blocks differ in their rows first, so they read the same weights at one time.
    band = block // (BAND * across) * BAND
    tall = tl.minimum(tl.cdiv(count, BLOCK_M) - band, BAND)
    block = block % (BAND * across)
    member = (band + block % tall) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = member < count
    entry = tl.minimum(member, count - 1)
    if members is not None:
        entry = tl.load(members + matrix * rows + entry)
    first_column = block // tall * WIDTH
    # Rows and columns past the end repeat the last one, which spares the loop a mask.
    place = tl.arange(0, BLOCK_N)
    n = tl.minimum(first_column + place % WIDTH, columns - 1)
    n += (matrix * (BLOCK_N // WIDTH) + place // WIDTH) * columns

    sources = x + (entry // REPEAT).to(tl.int64)[None, :] * x_stride
    first_turn = tl.program_id(1) * turns
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for turn in range(first_turn, tl.minimum(first_turn + turns, (DEPTH + BLOCK_K - 1) // BLOCK_K)):
        k = turn * BLOCK_K + tl.arange(0, BLOCK_K)
        if DEPTH % BLOCK_K != 0:
            b = tl.load(sources + k[:, None], live[None, :] & (k[:, None] < DEPTH), 0.0)
        elif BLOCK_M <= 64:  # Most of a short tile's rows may be missing, and are not worth a read.
            b = tl.load(sources + k[:, None], live[None, :], 0.0)
        else:
            b = tl.load(sources + k[:, None])
        if factors is not None:
            a = decoded(
                values, scales, n, height, turn,
                DEPTH, GROUP_SIZE, BITS, BLOCK_K, RUN, x.dtype.element_ty,
            )  # fmt: skip
        elif scales is not None:
            a = dequantized(
                values, scales, n, height, turn,
                DEPTH, GROUP_SIZE, BITS, BLOCK_K, RUN, x.dtype.element_ty,
            )  # fmt: skip
        elif DEPTH % BLOCK_K == 0:
            a = tl.load(values + n.to(tl.int64)[:, None] * DEPTH + k[None, :])
        else:
            a = tl.load(values + n.to(tl.int64)[:, None] * DEPTH + k, k[None, :] < DEPTH, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")

    if parts is not None:
        splits = tl.num_programs(1)
        if splits > 1:
            SIZE: tl.constexpr = BLOCK_M * BLOCK_N
            own = parts + tl.program_id(0) * splits * SIZE
            own += tl.arange(0, BLOCK_M)[None, :] * BLOCK_N + place[:, None]
            tl.store(own + tl.program_id(1) * SIZE, total, live[None, :])
            # One thread counts the block in. The barrier puts every thread's stores before that,
            # and the count's release and acquire pass them on to the block that arrives last.
            tl.debug_barrier()
            arrived = tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel", scope="gpu")
            if arrived != splits - 1:
                return
            tl.debug_barrier()
            tl.store(arrivals + tl.program_id(0), 0)
            total = tl.load(own, live[None, :], 0.0, cache_modifier=".cg")
            if SIZE <= 2048:  # All the parts of a small tile fit in registers, and load at once.
                for part in tl.static_range(1, MAX_SPLITS):
                    there = live[None, :] & (part < splits)
                    total += tl.load(own + part * SIZE, there, 0.0, cache_modifier=".cg")
            else:
                for later in range(1, splits):
                    total += tl.load(own + later * SIZE, live[None, :], 0.0, cache_modifier=".cg")
    if factors is not None:
        total *= row_factors(factors, n, BITS)[:, None]
    entry = member
    if members is not None:  # Reading these again frees their registers for the loop.
        entry = tl.load(members + matrix * rows + member, live, 0)
        if bias is not None:
            bias += matrix * (BLOCK_N // WIDTH) * columns
    _finish(
        total, bias, out, out_stride, entry, live, first_column, columns, alpha, limit,
        ACTIVATION, GATED, ADD,
    )  # fmt: skip


def row_tiles(rows: int, groups: Groups | None, height: int) -> int:
    """The most tiles that `rows` can take. Each group with a row may end in a partial tile."""
    used = min(len(groups.counts), rows) if groups else 1
    return (rows + used * (height - 1)) // height


def matmul(p: Matmul, tile: Tile, tiling: Tiling) -> None:
    """Compute `p`, whose matrices are contiguous."""
    w, groups, (rows, columns) = p.w, p.groups, p.out.shape
    x = in_stored_order(p)
    tiles = row_tiles(rows, groups, tile.rows) * triton.cdiv(p.height, tile.columns)
    splits, count = tiling.splits(tile, tiles, w.inputs), len(groups.counts) if groups else 1
    alpha, limit = p.clamp or (None, None)
    parts = arrivals = None
    if tile.fill:  # The same kernel serves whether or not this launch is split.
        size = tiles * splits * tile.rows * tile.columns if splits > 1 else 1
        parts, arrivals = x.new_empty(size, dtype=torch.float32), tiling.arrivals
    _matmul[tiles, splits](
        x, w.values, w.scale_words, w.factors, p.bias, groups and groups.members,
        groups and groups.counts, parts, arrivals, p.out, x.stride(0), p.out.stride(0), columns,
        groups.members.shape[1] if groups else rows, len(w.values),
        triton.cdiv(triton.cdiv(w.inputs, tile.depth), splits), alpha, limit,
        DEPTH=w.inputs, GROUP_SIZE=w.group_size, BITS=w.bits, RUN=run_length(w, tile.depth),
        GROUPS=count, REPEAT=rows // len(x), ACTIVATION=p.activation or "identity", GATED=p.gated,
        ADD=p.add, BLOCK_M=tile.rows, BLOCK_N=tile.columns, BLOCK_K=tile.depth,
        BLOCK_G=max(triton.next_power_of_2(count), 2), BAND=_BAND, MAX_SPLITS=MAX_SPLITS,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
        # Left to itself, the assembler spills a few registers of a tall tile to fit one more block.
        maxnreg=255 if tile.rows >= 64 else None,
    )  # fmt: skip


@triton.jit
def _reorder(
    x, order, ids, out, x_stride, DEPTH: tl.constexpr, REPEAT: tl.constexpr, BLOCK: tl.constexpr
):
    entry = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if ids is not None:
        order += tl.maximum(tl.load(ids + entry), 0) * DEPTH
    source = x + entry // REPEAT * x_stride + tl.load(order + k, k < DEPTH, 0)
    tl.store(out + entry * DEPTH + k, tl.load(source), k < DEPTH)


def in_stored_order(p: Matmul) -> Tensor:
    """`x`, or for act-order a row for each of `out`, with its inputs as its matrix has them."""
    if p.w.order is None:
        return p.x
    rows, inputs = len(p.out), p.w.inputs
    ordered = p.x.new_empty(rows, inputs)
    _reorder[rows, triton.cdiv(inputs, 1024)](
        p.x, p.w.order, p.groups and p.groups.ids, ordered, p.x.stride(0),
        DEPTH=inputs, REPEAT=rows // len(p.x), BLOCK=1024,
    )  # fmt: skip
    return ordered
