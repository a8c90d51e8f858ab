"""Size a GPU's KV pages and state slots from a measurement of the largest step."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from lockstep.kernels.cuda.backend import SMALLER_STEP, CudaKernels
from lockstep.kernels.cuda.checks.trials import busy_sampling
from lockstep.kernels.cuda.device.gpu import GIB, Memory
from lockstep.kernels.cuda.layout.padding import StepShape
from lockstep.kernels.cuda.layout.step import CudaStep
from lockstep.kernels.cuda.linear import SMALLER_WEIGHTS
from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.interface import KVCache, Step
from lockstep.protos.config import CacheConfig
from lockstep.protos.errors import StartupError
from lockstep.workers.models.decoder import Decoder
from lockstep.workers.rank.memory.slots import SlotDemand

logger = logging.getLogger(__name__)

# Allowances for what cannot be measured before the pool exists.
_GRAPH_BYTES = 8 * 2**20  # the driver's own copy of one graph
_MARGIN_BYTES = 256 * 2**20  # rounding of the pool's blocks, and sampling edits of long contexts


@dataclass(frozen=True)
class Footprint:
    """What a rank needs besides its pages and its state slots."""

    memory: Memory  # with the weights and buffers in place
    step_bytes: int  # temporaries of the largest step and its sampling
    graph_bytes: int

    def left_bytes(self, share: float) -> tuple[int, int]:
        """What is left on the card, and what is left of this share of it."""
        memory, working = self.memory, self.step_bytes + self.graph_bytes + _MARGIN_BYTES
        in_share = int(memory.total_bytes * share) - memory.own_bytes
        return memory.free_bytes - working, in_share - working


def measure_footprint(
    kernels: CudaKernels, models: Sequence[tuple[Decoder, Step]], kv_dtype: torch.dtype
) -> Footprint:
    """What this rank needs for all `models`. It runs them, so every rank calls it."""
    with kernels.gpu.allocating("the largest step", f"{SMALLER_STEP} {SMALLER_WEIGHTS}"):
        return _measure(kernels, models, kv_dtype)


def fit_slots(footprint: Footprint, demand: SlotDemand, cache: CacheConfig) -> int:
    """The count of state slots, or a refusal that gives the numbers and the flags to change."""
    left = min(footprint.left_bytes(cache.gpu_memory_utilization))
    advice = "Any of these makes room: Raise --gpu-memory-utilization."
    return demand.fit(left, left, f"{advice} {SMALLER_WEIGHTS} {SMALLER_STEP}")


def fit_pages(
    footprint: Footprint,
    page_bytes: int,
    cache: CacheConfig,
    max_model_len: int,
    state_bytes: int = 0,
    pages_for: Callable[[int], int] = lambda count: count,
) -> int:
    """The page count, or a refusal that gives the numbers and the flag to change.

    A sequence of `count` pages needs the memory of `pages_for(count)`, which windows make less.
    """
    memory, share = footprint.memory, cache.gpu_memory_utilization
    on_card, in_share = (left - state_bytes for left in footprint.left_bytes(share))
    states = f"recurrent state {_gib(state_bytes)}, " if state_bytes else ""
    others = memory.total_bytes - memory.free_bytes - memory.own_bytes
    account = (
        f"Of the GPU's {_gib(memory.total_bytes)}, weights and buffers take "
        f"{_gib(memory.own_bytes)}, the largest step {_gib(footprint.step_bytes)}, CUDA graphs "
        f"{_gib(footprint.graph_bytes)}, {states}a margin {_gib(_MARGIN_BYTES)}, and the driver "
        f"and other processes {_gib(others)}"
    )
    if (pages := cache.num_gpu_blocks_override) is not None:
        if pages * page_bytes > on_card:
            raise StartupError(
                f"--num-gpu-blocks-override {pages} needs {_gib(pages * page_bytes)}, but at most "
                f"{max(on_card, 0) // page_bytes} pages fit. {account}."
            )
    else:
        pages = max(min(in_share, on_card), 0) // page_bytes
        more = "Free the GPU of other processes."
        if in_share < on_card:
            more = f"Raise --gpu-memory-utilization from {share}."
        if pages == 0:
            raise StartupError(
                f"No memory is left for KV pages. {account}. Any of these makes room: {more} "
                f"{SMALLER_WEIGHTS} {SMALLER_STEP}"
            )
        count = -(-max_model_len // cache.block_size)
        if (needed := pages_for(count)) > pages:
            longest = bisect_right(range(1, count), pages, key=pages_for)
            raise StartupError(
                f"A context of {max_model_len} tokens needs {_gib(needed * page_bytes)} of KV "
                f"pages, but {_gib(pages * page_bytes)} is left. {account}. Any of these makes "
                f"room: Lower --max-model-len to {longest * cache.block_size}. {more} "
                f"{SMALLER_WEIGHTS}"
            )
    logger.info("%s. KV pages take %s.", account, _gib(pages * page_bytes))
    return pages


def _gib(size_bytes: int) -> str:
    return f"{max(size_bytes, 0) / GIB:.2f} GiB"


def _measure(
    kernels: CudaKernels, models: Sequence[tuple[Decoder, Step]], kv_dtype: torch.dtype
) -> Footprint:
    gpu, step_bytes, graph_bytes = kernels.gpu, 0, 0
    for decoder, step in models:
        run = partial(_run, decoder, step, decoder.new_caches(1, kv_dtype))
        largest = partial(run, _largest_step(step.limits), kernels)
        # The first passes also run the self-check and place offloaded weights, so are not measured.
        run([1])
        largest()
        # The models take turns, and so reuse each other's temporaries. Their graphs do not.
        step_bytes = max(step_bytes, gpu.peak_bytes(largest))
        if decoder.tower:
            decoder.tower.rehearse()
            step_bytes = max(step_bytes, gpu.peak_bytes(partial(decoder.tower.rehearse, True)))
        assert isinstance(step, CudaStep)
        shapes = kernels.graph_shapes(step)
        graph_bytes += len(shapes) * _GRAPH_BYTES
        # Graphs share their temporaries, but those of prompts may not suit those of decodes.
        for shape in {shape.prompts: shape for shape in shapes}.values():
            padded = partial(run, [1], shape=shape)
            padded()
            graph_bytes += gpu.peak_bytes(padded)
    return Footprint(gpu.memory(), step_bytes, graph_bytes)


def _largest_step(limits: StepLimits) -> list[int]:
    """The lengths of as few prompts as hold every token that a step may have."""
    context = limits.max_pages_per_seq * limits.page_size
    whole, rest = divmod(limits.max_tokens, context)
    return ([context] * whole + [rest] * (rest > 0))[: limits.max_seqs]


def _run(
    decoder: Decoder,
    step: Step,
    caches: Sequence[KVCache],
    counts: Sequence[int],
    sampler: CudaKernels | None = None,
    shape: StepShape | None = None,
) -> None:
    assert isinstance(step, CudaStep)
    step.rehearse(counts, shape, long_prompts=sampler is not None)
    decoder.forward(caches)
    if sampler is not None and not decoder.pools:
        # Prompt logprobs come in slices of at most this many rows, so they are counted too.
        rows, vocab = step.limits.max_logit_rows, decoder.logits.shape[1]
        sampler.sample(decoder.logits, busy_sampling(rows, vocab)).result()
