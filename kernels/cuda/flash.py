"""FlashAttention 2 over our pages, from the `vllm_flash_attn` package or an installed vLLM."""

import inspect
from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.interface import Attention

MODULES = ("vllm.vllm_flash_attn", "vllm_flash_attn")


class FlashAttention:
    """An adapter for either package's `flash_attn_varlen_func`, which it calls by keyword only."""

    def __init__(self, varlen: Callable[..., object]) -> None:
        self._varlen = varlen
        # vLLM's copy takes each paged context's length. The package takes their running sum.
        self._takes_lengths = "seqused_k" in inspect.signature(varlen).parameters

    def __call__(
        self, step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor
    ) -> None:
        batch, inputs = step.batch, step.batch.inputs
        assert inputs is not None
        if batch.longest_query == 1:
            # It then wants a sequence for every row, so padding rows are empty sequences. This
            # call may be in a graph, so the longest context is the longest that there can be.
            seqs = tokens = batch.tokens
            longest = step.limits.max_pages_per_seq * step.limits.page_size
        else:
            seqs, tokens = len(inputs.seq_lens), len(inputs.token_ids)
            longest = int(inputs.seq_lens.max())
        contexts = (
            {"seqused_k": step.seq_lens[:seqs]}
            if self._takes_lengths
            else {"cu_seqlens_k": step.key_starts[: seqs + 1]}
        )
        self._varlen(
            q=q[:tokens],
            k=cache.keys,
            v=cache.values,
            out=out[:tokens].view(tokens, attention.heads, attention.head_dim),
            cu_seqlens_q=step.seq_starts[: seqs + 1],
            max_seqlen_q=batch.longest_query,
            max_seqlen_k=longest,
            block_table=_readable_pages(step, attention, seqs, longest),
            softmax_scale=attention.scale,
            causal=True,
            # Its window counts the keys before the query's own.
            window_size=(-1, -1) if attention.window is None else (attention.window - 1, 0),
            softcap=attention.softcap or 0.0,
            **contexts,
        )


def _readable_pages(step: CudaStep, attention: Attention, seqs: int, longest: int) -> Tensor:
    """The layer's table, with each page that was given back replaced by the first that was kept.

    FlashAttention reads whole blocks of keys, and gives those before the window a weight of zero,
    which would not hide another request's NaN.
    """
    table, size = step.page_tables[attention.table, :seqs], step.limits.page_size
    if attention.window is None or attention.window >= longest:
        return table
    first_rows = step.seq_lens[:seqs] - (step.seq_starts[1 : seqs + 1] - step.seq_starts[:seqs])
    first_kept = (first_rows - (attention.window - 1)) // size
    columns = torch.arange(-(-longest // size), device=table.device)
    return table.gather(1, torch.maximum(columns, first_kept[:, None]))


def why_unfit(
    step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor
) -> str | None:
    """The limit of FlashAttention that this layer passes, if any."""
    if q.dtype not in (torch.float16, torch.bfloat16):
        return "it needs --dtype float16 or bfloat16"
    if cache.keys.dtype != q.dtype:
        return "it needs --kv-cache-dtype to equal --dtype"
    if step.limits.page_size % 16:
        return f"it needs a --block-size that 16 divides, not {step.limits.page_size}"
    if attention.head_dim % 8 or attention.head_dim > 256:
        return f"it needs a head size of at most 256 that 8 divides, not {attention.head_dim}"
    return None


def load_flash_attention() -> FlashAttention:
    """The first package that imports. If none does, the `ImportError` says why for each."""
    reasons = []
    for module in MODULES:
        try:
            return FlashAttention(import_module(module).flash_attn_varlen_func)
        except Exception as error:  # a build for another torch fails in many ways
            reasons.append(f"{module}: {error}")
    raise ImportError("; ".join(reasons))
