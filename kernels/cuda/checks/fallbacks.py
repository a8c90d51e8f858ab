"""Each operation in the reference's own PyTorch: the self-check's measure, and the last choice."""

from typing import Literal

import torch
from torch import Tensor

from lockstep.kernels import reference_math as reference
from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.cuda.layout.weights import Groups, Matrices
from lockstep.kernels.inputs import PendingSamples, SamplingInputs
from lockstep.kernels.interface import Activation, Attention, Norm
from lockstep.kernels.reference_sampling import sample_rows


def lookup(table: Matrices, ids: Tensor, out: Tensor, shift: int, scale: float, add: bool) -> None:
    wanted = ids[: len(out)] + shift
    inside = wanted.clamp(0, len(table.values) - 1)
    rows = torch.where((wanted == inside)[:, None], _floats(table, inside, out.shape[1]), 0.0)
    out.copy_(out + scale * rows if add else scale * rows)


def norm(x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None) -> None:
    out.copy_(reference.normalize((x if residual is None else residual.add_(x)).float(), norm))


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    y = x.float() @ weight.float().T
    out.copy_(y if bias is None else y + bias)


def activate(
    x: Tensor,
    factor: Tensor | None,
    out: Tensor,
    kind: Activation | Literal["softcap"] | None,
    cap: float,
) -> None:
    y = x.float()
    y = cap * torch.tanh(y / cap) if kind == "softcap" else reference.ACTIVATIONS[kind](y)
    out.copy_(y if factor is None else y * factor)


def write_kv(step: CudaStep, qkv: Tensor, attention: Attention, cache: CudaCache) -> Tensor:
    heads = qkv.float().view(len(qkv), -1, attention.head_dim)
    q, k, v = torch.split(heads, [attention.heads, attention.kv_heads, attention.kv_heads], 1)
    positions = step.positions[: len(qkv)].tolist()
    q = reference.rotate(reference.normalize(q, attention.q_norm), attention.rotary, positions)
    k = reference.rotate(reference.normalize(k, attention.k_norm), attention.rotary, positions)
    slots = step.slots[: step.batch.written_rows].long()
    for pages, new in ((cache.keys, k), (cache.values, v)):
        pages.flatten(0, 1)[slots] = new[: len(slots)].to(pages.dtype)
    return q.to(qkv.dtype).contiguous()


def attend(step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor) -> None:
    inputs = step.batch.inputs
    assert inputs is not None
    starts = inputs.seq_starts.tolist()
    for seq, length in enumerate(inputs.seq_lens.tolist()):
        pages = step.page_table[seq, : -(-length // step.limits.page_size)]
        k, v = (t.index_select(0, pages).flatten(0, 1) for t in (cache.keys, cache.values))
        # In runs of rows, so that a long prompt's scores are never all in memory.
        for first in range(starts[seq], starts[seq + 1], 64):
            last = min(first + 64, starts[seq + 1])
            seen = length - (starts[seq + 1] - last)
            y = reference.causal_attention(q[first:last].float(), k[:seen], v[:seen], attention)
            out[first:last] = y.flatten(1)


def route(scores: Tensor, ids: Tensor, shares: Tensor, renormalize: bool) -> None:
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : ids.shape[1]].sort().values
    ids.copy_(best)
    shares.copy_(
        scores.gather(1, best).softmax(1) if renormalize else scores.softmax(1).gather(1, best)
    )


def sort(ids: Tensor, groups: int) -> Groups:
    result = Groups(ids.new_zeros(groups, len(ids)), ids.new_zeros(groups))
    for group in range(groups):
        own = (ids.flatten() == group).nonzero()[:, 0]
        result.members[group, : len(own)], result.counts[group] = own, len(own)
    return result


def _floats(w: Matrices, own: Tensor | slice, inputs: int) -> Tensor:
    """Some rows in f32, with their columns as they are stored."""
    values = w.values[own]
    if w.scales is None or w.zeros is None:
        return values.float()
    if w.bits == 4:
        values = torch.stack([values & 15, values >> 4], -1).flatten(1)[:, :inputs]
    group = torch.arange(inputs, device=values.device) // w.group_size
    return w.scales[own][:, group] * (values.float() - w.zeros[own][:, group])


def _matrix(w: Matrices, index: int, rows: int, inputs: int) -> Tensor:
    matrix = _floats(w, slice(index * rows, (index + 1) * rows), inputs)
    return matrix if w.order is None else matrix[:, w.order[index].argsort()]


def multiply(
    x: Tensor, w: Matrices, bias: Tensor | None, groups: Groups | None, out: Tensor, add: bool
) -> None:
    for index, count in enumerate(groups.counts.tolist() if groups else [len(out)]):
        own = (
            groups.members[index, :count].long() if groups else torch.arange(count, device=x.device)
        )
        y = x[own // (len(out) // len(x))].float() @ _matrix(w, index, out.shape[1], x.shape[1]).T
        y = y if bias is None else y + bias
        out[own] = (out[own] + y if add else y).to(out.dtype)


def mix(x: Tensor, shares: Tensor, out: Tensor) -> None:
    out.copy_((x.view(*shares.shape, -1) * shares[..., None]).sum(1))


def sample(gpu: Gpu, raw: Tensor, inputs: SamplingInputs) -> PendingSamples:
    return sample_rows(raw, inputs)
