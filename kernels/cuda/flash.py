"""FlashAttention over our pages, from an installed vLLM or the `vllm_flash_attn` package."""

import inspect
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.interface import Attention

# vLLM's own requirements conflict with ours, and its FlashAttention needs none of them but torch.
INSTALL = "pip install 'lockstep-llm[flash]' && pip install --no-deps vllm==0.35.0"
_VLLMS_COPY = "_lockstep_vllm_flash_attn"
# Version 3 copies a page that holds whole blocks of keys without clearing its unwritten slots, in
# which another request may have left NaN. Its smallest block has this many keys.
_VERSION_3_BLOCK = 64


class FlashAttention:
    """An adapter for either package's `flash_attn_varlen_func`, which it calls by keyword only."""

    def __init__(self, interface: ModuleType) -> None:
        self._varlen = interface.flash_attn_varlen_func
        parameters = inspect.signature(self._varlen).parameters
        # vLLM's copy takes each paged context's length. The package takes their running sum.
        self._takes_lengths = "seqused_k" in parameters
        self._has_version_3 = "fa_version" in parameters and interface.FA3_AVAILABLE

    def __call__(
        self, step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor
    ) -> None:
        batch, inputs = step.batch, step.batch.inputs
        assert inputs is not None
        if batch.longest_query == 1 and not (batch.shape and batch.shape.prompts):
            # It then wants a sequence for every row, so padding rows are empty sequences. This
            # call may be in a graph, so the longest context is the longest that there can be.
            seqs = tokens = batch.tokens
            longest = step.limits.max_pages_per_seq * step.limits.page_size
        else:
            seqs, tokens = len(inputs.seq_lens), len(inputs.token_ids)
            longest = int(inputs.seq_lens.max())
        options: dict[str, object] = (
            {"seqused_k": step.seq_lens[:seqs]}
            if self._takes_lengths
            else {"cu_seqlens_k": step.key_starts[: seqs + 1]}
        )
        on_hopper = step.gpu.capability[0] == 9
        if self._has_version_3 and on_hopper and step.limits.page_size < _VERSION_3_BLOCK:
            options["fa_version"] = 3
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
            **options,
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
    if attention.latent:
        return "it has no latent attention"
    if attention.sinks is not None:
        return "it has no attention sinks"
    if attention.sees_ahead:
        return "it cannot see both ways within a picture; --language-model-only does without that"
    if q.dtype not in (torch.float16, torch.bfloat16):
        return "it needs --dtype float16 or bfloat16"
    if cache.keys.dtype != q.dtype:
        return "it needs --kv-cache-dtype to equal --dtype"
    if step.limits.page_size % 16:
        return f"it needs a --block-size that 16 divides, not {step.limits.page_size}"
    if attention.head_dim % 8 or attention.head_dim > 256:
        return f"it needs a head size of at most 256 that 8 divides, not {attention.head_dim}"
    return None


def is_excused(
    step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor
) -> bool:
    """A tower is loaded unasked, so it must not stop a command that would serve text without it."""
    return attention.sees_ahead


def _import_vllms_copy() -> ModuleType:
    """Import that one folder under a name of ours, so that none of vLLM's other code runs."""
    spec = find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError("it is not installed")
    package = sys.modules[_VLLMS_COPY] = ModuleType(_VLLMS_COPY)
    package.__path__ = [f"{root}/vllm_flash_attn" for root in spec.submodule_search_locations]
    interface = import_module(f"{_VLLMS_COPY}.flash_attn_interface")
    if reason := getattr(interface, "FA2_UNAVAILABLE_REASON", None):
        raise ImportError(reason)
    return interface


def load_flash_attention() -> FlashAttention:
    """The first package that imports. If none does, the `ImportError` says why for each."""
    reasons = []
    for name in ("vllm", "vllm_flash_attn"):
        try:
            return FlashAttention(_import_vllms_copy() if name == "vllm" else import_module(name))
        except Exception as error:  # a build for another torch fails in many ways
            reasons.append(f"{name}: {error}")
    raise ImportError("; ".join(reasons))
