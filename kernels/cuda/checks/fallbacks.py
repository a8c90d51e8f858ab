"""Each operation in the reference's own PyTorch: the self-check's measure, and the last choice."""

from typing import Literal

import torch
from torch import Tensor

from lockstep.kernels import reference_math as reference
from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.inputs import PendingSamples, SamplingInputs
from lockstep.kernels.interface import Activation, Attention, Norm
from lockstep.kernels.reference_sampling import sample_rows


def norm(x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None) -> None:
    out.copy_(reference.normalize((x if residual is None else residual.add_(x)).float(), norm))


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
    slots = step.slots[: step.batch.written_rows, attention.table].long()
    for pages, new in ((cache.keys, k), (cache.values, v)):
        pages.flatten(0, 1)[slots] = new[: len(slots)].to(pages.dtype)
    return q.to(qkv.dtype).contiguous()


def attend(step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor) -> None:
    inputs = step.batch.inputs
    assert inputs is not None
    starts = inputs.seq_starts.tolist()
    for seq, length in enumerate(inputs.seq_lens.tolist()):
        pages = step.page_tables[attention.table, seq, : -(-length // step.limits.page_size)]
        k, v = (t.index_select(0, pages).flatten(0, 1) for t in (cache.keys, cache.values))
        # In runs of rows, so that a long prompt's scores are never all in memory.
        for first in range(starts[seq], starts[seq + 1], 64):
            last = min(first + 64, starts[seq + 1])
            seen = length - (starts[seq + 1] - last)
            # A page before the window may have been given back, and hold anything.
            own = slice(max(seen - (last - first) + 1 - (attention.window or seen), 0), seen)
            y = reference.causal_attention(q[first:last].float(), k[own], v[own], attention)
            out[first:last] = y.flatten(1)


def sample(gpu: Gpu, raw: Tensor, inputs: SamplingInputs) -> PendingSamples:
    return sample_rows(raw, inputs)
