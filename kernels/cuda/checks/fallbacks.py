"""Each operation in the reference's own PyTorch: the self-check's measure, and the last choice."""

from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.levels import unpack_levels
from lockstep.kernels.cuda.layout.products import Matmul, Tiling
from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.cuda.layout.weights import Groups, Matrices
from lockstep.kernels.extensions import Routing, SharedOutput
from lockstep.kernels.inputs import PendingSamples, PictureField, SamplingInputs
from lockstep.kernels.interface import Activation, Attention, Norm
from lockstep.kernels.minifloats import scale_values, values_of
from lockstep.kernels.recurrence import Recurrence
from lockstep.kernels.reference import formulas
from lockstep.kernels.reference import recurrence as reference_recurrence
from lockstep.kernels.reference import spans as reference_spans
from lockstep.kernels.reference.recurrence import TensorStates
from lockstep.kernels.reference.sampling import sample_rows
from lockstep.kernels.spans import PoolMode, SpanAttention


def norm(x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None) -> None:
    out.copy_(formulas.normalize((x if residual is None else residual.add_(x)).float(), norm))


def activate(
    x: Tensor,
    factor: Tensor | None,
    out: Tensor,
    kind: Activation | Literal["softcap", "scale"] | None,
    cap: float,
) -> None:
    y = x.float()
    if kind == "softcap":
        y = cap * torch.tanh(y / cap)
    elif kind == "scale":
        y = cap * y
    else:
        y = formulas.ACTIVATIONS[kind](y)
    out.copy_(y if factor is None else y * factor)


def clamp(x: Tensor, low: float, high: float, out: Tensor) -> None:
    out.copy_(x.float().clamp(low, high))


def write_kv(step: CudaStep, qkv: Tensor, attention: Attention, cache: CudaCache) -> Tensor:
    positions = step.positions[: len(qkv)].tolist()
    pictures = None if step.pictures is None else step.pictures[: len(qkv)]
    q, k, v = formulas.prepare_heads(qkv.float(), attention, positions, pictures)
    slots = step.slots[: step.batch.written_rows, attention.table].long()
    if not attention.queries_only:
        for pages, new in ((cache.keys, k), (cache.values, v)):
            pages.flatten(0, 1)[slots] = formulas.rounded_for_pages(new[: len(slots)], pages.dtype)
    return q.to(qkv.dtype).contiguous()


def attend(step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor) -> None:
    inputs = step.batch.inputs
    assert inputs is not None
    starts, ahead = inputs.seq_starts.tolist(), [0] * len(q)
    if attention.sees_ahead and step.pictures is not None:
        horizons = step.pictures.select(1, int(PictureField.HORIZON))
        ahead = (horizons[: len(q)] - step.positions[: len(q)]).tolist()
    for seq, length in enumerate(inputs.seq_lens.tolist()):
        pages = step.page_tables[attention.table, seq, : -(-length // step.limits.page_size)]
        k, v = (t.index_select(0, pages).flatten(0, 1) for t in (cache.keys, cache.values))
        # In runs of rows, so that a long prompt's scores are never all in memory. A run cannot end
        # within a picture whose rows see each other.
        cuts = [*range(starts[seq], starts[seq + 1], 64), starts[seq + 1]]
        for first, last in pairwise(c for c in cuts if c == cuts[0] or not ahead[c - 1]):
            seen = length - (starts[seq + 1] - last)
            # A page before the window may have been given back, and hold anything.
            own = slice(max(seen - (last - first) + 1 - (attention.window or seen), 0), seen)
            extra = torch.tensor(ahead[first:last], device=q.device) if any(ahead) else None
            y = formulas.causal_attention(q[first:last].float(), k[own], v[own], attention, extra)
            out[first:last] = y.flatten(1)


def attend_spans(step: CudaStep, qkv: Tensor, spans: SpanAttention, out: Tensor) -> None:
    assert step.batch.inputs is not None
    reference_spans.attend_spans(step.batch.inputs, qkv, spans, out, step.positions.tolist())


def pool_rows(step: CudaStep, x: Tensor, mode: PoolMode, out: Tensor) -> None:
    assert step.batch.inputs is not None
    reference_spans.pool_rows(step.batch.inputs, x, mode, out)


def recur(step: CudaStep, x: Tensor, layer: Recurrence, states: TensorStates, out: Tensor) -> None:
    assert step.batch.inputs is not None
    reference_recurrence.recur(step.batch.inputs, x, layer, states, out)


def sample(gpu: Gpu, raw: Tensor, inputs: SamplingInputs) -> PendingSamples:
    return sample_rows(raw, inputs)


def lookup(table: Matrices, ids: Tensor, out: Tensor, shift: int, scale: float, add: bool) -> None:
    wanted = ids[: len(out)] + shift
    inside = wanted.clamp(0, len(table.values) - 1)
    rows = torch.where((wanted == inside)[:, None], _floats(table, inside), 0.0)
    out.copy_(out + scale * rows if add else scale * rows)


def route(scores: Tensor, ids: Tensor, shares: Tensor, routing: Routing) -> None:
    found = formulas.route(scores, ids.shape[1], routing)
    ids.copy_(found[0])
    shares.copy_(found[1])


def sort(ids: Tensor, groups: int) -> Groups:
    result = Groups(ids, ids.new_zeros(groups, len(ids)), ids.new_zeros(groups))
    for group in range(groups):
        own = (ids.flatten() == group).nonzero()[:, 0]
        result.members[group, : len(own)], result.counts[group] = own, len(own)
    return result


def _floats(w: Matrices, own: Tensor | slice) -> Tensor:
    """Some rows in f32, with their columns as they are stored."""
    if w.scales is None:
        return w.values[own].float()
    group = torch.arange(w.inputs, device=w.values.device) // w.group_size
    if w.factors is not None:
        scales = scale_values(w.scales[:, own].transpose(0, 1).flatten(1)).index_select(1, group)
        codes = unpack_levels(w.values[own], w.bits, w.inputs)
        return values_of(codes, w.bits) * scales * w.factors[own].unsqueeze(1)
    scales, zeros = w.scales[:, own].float()[group].permute(2, 1, 0).unbind()
    return scales * (unpack_levels(w.values[own], w.bits, w.inputs) - zeros)


def _product(p: Matmul, x: Tensor, index: int) -> Tensor:
    """Some rows of `x` times one of the matrices, in f32."""
    own = slice(index * p.height, (index + 1) * p.height)
    matrix = _floats(p.w, own)
    y = (x if p.w.order is None else x.index_select(1, p.w.order[index])).float() @ matrix.T
    y = y if p.bias is None else y + p.bias[own]
    if not p.gated:
        return formulas.ACTIVATIONS[p.activation](y)
    gate, factor = y.chunk(2, 1)
    return formulas.gated(gate, factor, p.activation, p.clamp)


def matmul(p: Matmul, tiling: Tiling) -> None:
    if p.groups is None:
        y = _product(p, p.x, 0)
        p.out.copy_(p.out + y if p.add else y)
        return
    for index, count in enumerate(p.groups.counts.tolist()):
        if count:
            own = p.groups.members[index, :count].long()
            y = _product(p, p.x[own // (len(p.out) // len(p.x))], index)
            p.out[own] = (p.out[own] + y if p.add else y).to(p.out.dtype)


def mix(x: Tensor, shares: Tensor, out: Tensor, shared: SharedOutput | None) -> None:
    out.copy_(formulas.mix(x, shares, shared))


def linear_by_head(x: Tensor, matrices: Tensor, out: Tensor, kept: int) -> None:
    out.copy_(formulas.linear_by_head(x, matrices, kept))
