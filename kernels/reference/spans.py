"""The formulas of `SpanKernels` in plain PyTorch, for the reference and CUDA's fall-backs."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.inputs import StepInputs
from lockstep.kernels.reference.formulas import prepare_heads
from lockstep.kernels.spans import PoolMode, SpanAttention

_QUERIES = 256  # So many are scored at a time, since a long span's scores would fill the memory.


def attend_spans(
    inputs: StepInputs, qkv: Tensor, spans: SpanAttention, out: Tensor, positions: list[int]
) -> None:
    attention = spans.attention
    for first, end in pairwise(inputs.seq_starts.tolist()):
        turned = list(range(first, end)) if spans.rotates_by_row else positions[first:end]
        q, k, v = prepare_heads(qkv[first:end].float(), attention, turned)
        k, v = (t.repeat_interleave(attention.heads // attention.kv_heads, 1) for t in (k, v))
        for start in range(0, len(q), _QUERIES):
            own = slice(start, start + _QUERIES)
            out[first:end][own] = _attend(q[own], start, k, v, spans).flatten(1)


def _attend(q: Tensor, start: int, k: Tensor, v: Tensor, spans: SpanAttention) -> Tensor:
    """Attend a span's queries from `start` on. Each tensor is [rows, heads, dim]."""
    attention = spans.attention
    scores = torch.einsum("qhd,khd->hqk", q, k) * attention.scale
    if attention.softcap is not None:
        scores = attention.softcap * torch.tanh(scores / attention.softcap)
    rows = torch.arange(len(k), device=q.device)
    ahead = rows - rows[start : start + len(q), None]
    if spans.distance_bias is not None:
        far = spans.distance_bias.shape[1] // 2
        scores = scores + spans.distance_bias[:, ahead.clamp(-far, far) + far]
    if attention.window is not None:
        scores = scores.masked_fill(ahead.abs() >= attention.window, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def pool_rows(inputs: StepInputs, x: Tensor, mode: PoolMode, out: Tensor) -> None:
    for i, first in enumerate(inputs.logit_rows.tolist()):
        seq = int(np.searchsorted(inputs.seq_starts, first, "right")) - 1
        rows, length = x[first : inputs.seq_starts[seq + 1]].float(), int(inputs.seq_lens[seq])
        if mode == "first" or mode == "last":
            out[i] = rows[0 if mode == "first" else -1]
        elif mode == "max":
            out[i] = rows.amax(0)
        elif mode == "weighted_mean":
            weights = torch.arange(length - len(rows), length, device=x.device)[:, None] + 1
            out[i] = (rows * weights).sum(0) / weights.sum()
        else:
            out[i] = rows.sum(0) / (len(rows) if mode == "mean" else len(rows) ** 0.5)
