"""Attention both ways within whole sequences, and the pooling of their rows.

Blocks of queries and of keys are counted from their own sequence's first row, so a row's bits do
not depend on the batch. The launches depend on the number of rows alone, and so fit in a graph.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.step import CudaStep
from lockstep.kernels.cuda.triton.attention import (
    LOG2_E,
    NO_PEAK,
    NO_WINDOW,
    add_block,
    in_base_2,
    tile_shape,
)
from lockstep.kernels.cuda.triton.rotary import prepare_rows
from lockstep.kernels.spans import PoolMode, SpanAttention

_POOLED_ROWS, _POOLED_COLUMNS = 16, 128


@triton.jit
def _attend_block(
    q, keys, values, out, bias, first, length, q_stride, kv_stride, out_stride, scale, softcap,
    window, far,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """The pointers are at this head of the sequence's first row."""
    m = first + tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = (m < length)[:, None] & (d < DIM)
    query = tl.load(q + m.to(tl.int64)[:, None] * q_stride + d, inside, 0.0)
    peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    start = tl.maximum(first - window + 1, 0) // BLOCK_N * BLOCK_N
    for block in range(start, tl.minimum(first + BLOCK_M - 1 + window, length), BLOCK_N):
        n = block + tl.arange(0, BLOCK_N)
        # Later rows may hold another request's NaN, which a weight of zero would not hide.
        readable = (n < length)[:, None] & (d < DIM)
        places = n.to(tl.int64)[:, None] * kv_stride + d
        k = tl.load(keys + places, readable, 0.0)
        v = tl.load(values + places, readable, 0.0)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        scores = in_base_2(scores, scale, softcap)
        ahead = n[None, :] - m[:, None]
        if bias is not None:
            scores += tl.load(bias + far + tl.maximum(tl.minimum(ahead, far), -far)) * LOG2_E
        if (block + BLOCK_N > length) | (window < length):
            seen = (n < length)[None, :] & (tl.abs(ahead) < window)
            scores = tl.where(seen, scores, float("-inf"))
        peak, mass, total = add_block(peak, mass, total, scores, v)
    mass = tl.where(m < length, mass, 1.0)
    tl.store(out + m.to(tl.int64)[:, None] * out_stride + d, total / mass[:, None], inside)


@triton.jit(do_not_specialize=["rows", "window", "far"])
def _attend(
    q, keys, values, out, bias, row_seqs, seq_starts, rows, out_stride, scale, softcap, window, far,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    # A program takes the blocks of queries that begin among its rows: at most one of each sequence.
    head = tl.program_id(1)
    low = tl.program_id(0) * BLOCK_M
    own = low + tl.arange(0, BLOCK_M)
    seqs = tl.load(row_seqs + own, own < rows, -1)
    if bias is not None:
        bias += head * (2 * far + 1)
    for seq in range(tl.maximum(tl.load(row_seqs + low), 0), tl.max(seqs) + 1):
        start = tl.load(seq_starts + seq)
        length = tl.load(seq_starts + seq + 1) - start
        first = tl.cdiv(tl.maximum(low - start, 0), BLOCK_M) * BLOCK_M
        if first < length:
            row = start.to(tl.int64)
            kv = (row * KV_HEADS + head // (HEADS // KV_HEADS)) * DIM
            _attend_block(
                q + (row * HEADS + head) * DIM, keys + kv, values + kv,
                out + row * out_stride + head * DIM, bias, first, length, HEADS * DIM,
                KV_HEADS * DIM, out_stride, scale, softcap, window, far,
                DIM, BLOCK_M, BLOCK_N, BLOCK_D,
            )  # fmt: skip


def attend_spans(step: CudaStep, qkv: Tensor, spans: SpanAttention, out: Tensor) -> None:
    """`SpanKernels.attend_spans`, over as many rows as `qkv` has."""
    attention, bias = spans.attention, spans.distance_bias
    q, keys, values = prepare_rows(step, qkv, attention, spans.rotates_by_row)
    block_d = max(triton.next_power_of_2(attention.head_dim), 16)
    shape = tile_shape(step.gpu.capability, block_d, q.element_size(), True, True, False)
    _attend[triton.cdiv(len(q), shape["BLOCK_M"]), attention.heads](
        q, keys, values, out, bias, step.row_seqs, step.seq_starts, len(q), out.stride(0),
        float(attention.scale), None if attention.softcap is None else float(attention.softcap),
        min(attention.window or NO_WINDOW, NO_WINDOW), 0 if bias is None else bias.shape[1] // 2,
        HEADS=attention.heads, KV_HEADS=attention.kv_heads, DIM=attention.head_dim,
        BLOCK_D=block_d, enable_fp_fusion=not step.planner.fixed_order, **shape,
    )  # fmt: skip


@triton.jit
def _pool(
    x, out, logit_rows, row_seqs, seq_starts, seq_lens, x_stride, out_stride, width,
    MODE: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(logit_rows + tl.program_id(0))
    seq = tl.load(row_seqs + first)
    end = tl.load(seq_starts + seq + 1)
    to_position = tl.load(seq_lens + seq) - end
    if MODE == "first":
        end = first + 1
    if MODE == "last":
        first = end - 1
    totals = tl.full((BLOCK_R, BLOCK), float("-inf") if MODE == "max" else 0.0, tl.float32)
    counts = tl.zeros((BLOCK_R,), tl.float32)
    for block in range(first, end, BLOCK_R):
        rows = block + tl.arange(0, BLOCK_R)
        inside = (rows < end)[:, None] & (columns < width)[None, :]
        places = x + rows.to(tl.int64)[:, None] * x_stride + columns[None, :]
        values = tl.load(places, inside, 0.0).to(tl.float32)
        weights = tl.where(rows < end, 1.0, 0.0)
        if MODE == "weighted_mean":
            weights *= (rows + to_position + 1).to(tl.float32)
        counts += weights
        if MODE == "max":
            # A NaN becomes infinity, which no maximum drops, so that its sequence fails.
            values = tl.where(values == values, values, float("inf"))
            totals = tl.where(inside, tl.maximum(totals, values), totals)
        else:
            totals += values * weights[:, None]
    if MODE == "max":
        pooled = tl.max(totals, 0)
    elif MODE == "mean_sqrt":
        pooled = tl.sum(totals, 0) / tl.sqrt(tl.sum(counts))
    else:
        pooled = tl.sum(totals, 0) / tl.sum(counts)
    tl.store(out + tl.program_id(0).to(tl.int64) * out_stride + columns, pooled, columns < width)


def pool_rows(step: CudaStep, x: Tensor, mode: PoolMode, out: Tensor) -> None:
    """`SpanKernels.pool_rows`, for as many rows as `out` has."""
    rows, width = out.shape
    _pool[rows, triton.cdiv(width, _POOLED_COLUMNS)](
        x, out, step.logit_rows, step.row_seqs, step.seq_starts, step.seq_lens,
        x.stride(0), out.stride(0), width, MODE=mode, BLOCK_R=_POOLED_ROWS, BLOCK=_POOLED_COLUMNS,
    )  # fmt: skip
