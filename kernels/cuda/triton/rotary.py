"""Norm and rotate Q and K, and write K and V to their pages, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.cuda.triton.pages import for_kernels, store_pages
from lockstep.kernels.cuda.triton.pictures import FIELDS, FIRST_AXIS_FIELD
from lockstep.kernels.interface import Attention

_HEADS_PER_PROGRAM = 8
_VALUES_PER_PROGRAM = 2048  # Wide heads take more programs, so that none runs out of registers.


@triton.jit
def _norm_heads(x, partner, chosen, weight, eps, d, partner_d, DIM: tl.constexpr):
    inverse = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + eps)
    normed = x * inverse * tl.load(weight + d, d < DIM, 0.0)
    normed_partner = partner * inverse * tl.load(weight + partner_d, d < DIM, 0.0)
    return tl.where(chosen, normed, x), tl.where(chosen, normed_partner, partner)


@triton.jit(do_not_specialize=["table", "tables"])
def _write_kv(
    qkv, q, keys, values, positions, slots, cos, sin, query_scales, q_weight, k_weight, v_weight,
    qkv_stride, q_eps, k_eps, v_eps, clip, table, tables, pictures, axes,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOT: tl.constexpr,
    PAIRS: tl.constexpr, DISTANCE: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]  # among Q, K and V heads
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = (head < HEADS + (1 if values is None else 2) * KV_HEADS) & (d < DIM)
    is_q = head < HEADS
    is_v = head >= HEADS + KV_HEADS
    is_k = ~(is_q | is_v)

    if INTERLEAVED:
        turns = d < 2 * PAIRS
        leads = d % 2 == 0
        pair = d // 2
        partner_d = tl.where(turns, d ^ 1, d)
    else:
        leads = d < DISTANCE
        pair = tl.where(leads, d, d - DISTANCE)
        turns = pair < PAIRS
        partner_d = tl.where(turns, tl.where(leads, d + DISTANCE, pair), d)
    source = qkv + row * qkv_stride + head * DIM
    x = tl.load(source + d, inside, 0.0).to(tl.float32)
    partner = tl.load(source + partner_d, inside & ~is_v, 0.0).to(tl.float32)
    if clip is not None:
        x = tl.clamp(x, -clip, clip, propagate_nan=tl.PropagateNan.ALL)
        partner = tl.clamp(partner, -clip, clip, propagate_nan=tl.PropagateNan.ALL)
    if q_weight is not None:
        x, partner = _norm_heads(x, partner, is_q, q_weight, q_eps, d, partner_d, DIM)
    if k_weight is not None:
        x, partner = _norm_heads(x, partner, is_k, k_weight, k_eps, d, partner_d, DIM)
    if v_weight is not None:
        x, partner = _norm_heads(x, partner, is_v, v_weight, v_eps, d, partner_d, DIM)
    if cos is not None:
        if axes is not None:
            axis = tl.load(axes + pair, turns, 0)
            place = tl.load(pictures + row * FIELDS + FIRST_AXIS_FIELD + axis)
        else:
            place = tl.load(positions + row)
        angle = place.to(tl.int64) * PAIRS + pair
        sine = tl.load(sin + angle, turns, 0.0)
        turned = x * tl.load(cos + angle, turns, 1.0) + partner * tl.where(leads, -sine, sine)
        x = tl.where(is_v, x, turned)
    if query_scales is not None:
        x = tl.where(is_q, x * tl.load(query_scales + tl.load(positions + row)), x)

    tl.store(q + (row * HEADS + head) * DIM + d, x, inside & is_q)
    slot = tl.load(slots + row * tables + table).to(tl.int64)
    inside = inside & (slot >= 0)  # a padding row has no slot
    target = slot * SLOT + (head - HEADS) * DIM + d
    store_pages(keys + target, x, inside & is_k)
    if values is not None:
        store_pages(values + target - KV_HEADS * DIM, x, inside & is_v)


def write_kv(step: CudaStep, qkv: Tensor, attention: Attention, cache: CudaCache) -> Tensor:
    """Fill this step's slots of the cache, and return Q as [tokens, heads, head_dim]."""
    tables = step.limits.page_tables
    return _launch(
        qkv, attention, cache, step.positions, step.slots, attention.table, tables, step.pictures
    )


def prepare_rows(
    step: CudaStep, qkv: Tensor, attention: Attention, rotates_by_row: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V of a layer that keeps no pages, each as [tokens, heads, head_dim]."""
    keys, values = (
        qkv.new_empty(len(qkv), 1, attention.kv_heads, attention.head_dim) for _ in range(2)
    )
    positions = step.row_numbers if rotates_by_row else step.positions
    q = _launch(qkv, attention, CudaCache(keys, values), positions, step.row_numbers, 0, 1)
    return q, keys[:, 0], values[:, 0]


def _launch(
    qkv: Tensor,
    attention: Attention,
    cache: CudaCache,
    positions: Tensor,
    slots: Tensor,
    table: int,
    tables: int,
    pictures: Tensor | None = None,
) -> Tensor:
    heads, dim, rotary = attention.heads, attention.head_dim, attention.rotary
    kv_heads = 0 if attention.queries_only else attention.kv_heads
    norms = (attention.q_norm, attention.k_norm, attention.v_norm)
    pairs = rotary.cos.shape[1] if rotary else 0
    axes = rotary.axes if rotary and pictures is not None else None
    q = qkv.new_empty(len(qkv), heads, dim)
    values = None if attention.latent else for_kernels(cache.values)
    block_d = triton.next_power_of_2(dim)
    block_h = min(_HEADS_PER_PROGRAM, max(_VALUES_PER_PROGRAM // block_d, 1))
    _write_kv[len(qkv), triton.cdiv(qkv.shape[1] // dim, block_h)](
        qkv, q, for_kernels(cache.keys), values, positions, slots,
        rotary.cos.contiguous() if rotary else None, rotary.sin.contiguous() if rotary else None,
        attention.query_scales, *(norm.weight if norm else None for norm in norms),
        qkv.stride(0), *(norm.eps if norm else 0.0 for norm in norms),
        None if attention.clip is None else float(attention.clip),
        table, tables, None if axes is None else pictures, axes,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, SLOT=cache.slot_width, PAIRS=pairs,
        DISTANCE=pairs + (rotary.gap if rotary else 0),
        INTERLEAVED=rotary is not None and rotary.interleaved,
        BLOCK_H=block_h, BLOCK_D=block_d, enable_fp_fusion=False,
    )  # fmt: skip
    return q
