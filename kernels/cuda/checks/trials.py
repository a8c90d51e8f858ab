"""Small seeded problems for the self-check.

A trial takes a candidate and the arguments of a real call. It runs the candidate on random data of
the same widths and types, which compiles the same kernel, and returns what there is to compare.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.cuda.checks.draws import draw
from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.inputs import LogitEdits, SamplingInputs, StepInputs, StepLimits, TokenMasks
from lockstep.kernels.interface import Attention, Norm

Run = Callable[..., Any]

_ROWS = 3
_CONTEXTS = (540, 70, 3)  # the first is split, even in fixed order


def _rows(seed: int, like: Tensor) -> Tensor:
    return draw(seed, like, _ROWS, like.shape[1])


def norm(
    run: Run, x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None
) -> list[Tensor]:
    out, residual = _rows(0, out), None if residual is None else _rows(1, residual)
    run(_rows(2, x), _random_norm(3, norm), out, residual)
    return [out] if residual is None else [out, residual]


def _random_norm(seed: int, norm: Norm | None) -> Norm | None:
    if norm is None:
        return None
    weight, bias = draw(seed, norm.weight, 2, len(norm.weight))
    return replace(norm, weight=weight.clone(), bias=None if norm.bias is None else bias.clone())


def activate(
    run: Run, x: Tensor, factor: Tensor | None, out: Tensor, kind: str | None, cap: float
) -> list[Tensor]:
    out = _rows(0, out)
    run(_rows(1, x), None if factor is None else _rows(2, factor), out, kind, 0.5)
    return [out]


def _paged(like: CudaStep, cache: CudaCache, new: list[int]) -> tuple[CudaStep, CudaCache]:
    """A step whose sequences have `new` tokens each, over shuffled pages of random values."""
    size, seqs = like.limits.page_size, len(new)
    pages = [-(-length // size) for length in _CONTEXTS]
    table, ids = (
        np.zeros((seqs, pages[0]), np.int32),
        np.random.default_rng(0).permutation(sum(pages)),
    )
    for seq, own in enumerate(np.split(ids, np.cumsum(pages)[:-1])):
        table[seq, : len(own)] = own
    limits = StepLimits(32, seqs + 1, 1, pages[0], size)
    step = CudaStep(like.gpu, limits, like.planner.fixed_order)
    fields: tuple[Any, ...] = ([0] * sum(new), np.cumsum([0, *new]), _CONTEXTS, table, [])
    step.load(StepInputs(*(np.array(field, np.int32) for field in fields)))
    shape = (sum(pages), *cache.keys.shape[1:])
    return step, CudaCache(draw(1, cache.keys, *shape), draw(2, cache.values, *shape))


def write_kv(
    run: Run, step: CudaStep, qkv: Tensor, attention: Attention, cache: CudaCache
) -> list[Tensor]:
    step, cache = _paged(step, cache, [1, 2, 1])
    if rotary := attention.rotary:
        angles = draw(3, rotary.cos, max(_CONTEXTS), rotary.cos.shape[1])
        rotary = replace(rotary, cos=angles.cos(), sin=angles.sin())
    q_norm, k_norm = _random_norm(4, attention.q_norm), _random_norm(5, attention.k_norm)
    attention = replace(attention, rotary=rotary, q_norm=q_norm, k_norm=k_norm, table=0)
    q = run(step, draw(6, qkv, step.batch.tokens, qkv.shape[1]), attention, cache)
    return [q, cache.keys, cache.values]


def attend(
    run: Run, step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor
) -> list[Tensor]:
    # Scores sharp enough that a wrong key shows, and a window and a cap small enough to act.
    attention = replace(
        attention,
        scale=2.0 * attention.head_dim**-0.5,
        window=attention.window and 60,
        softcap=attention.softcap and 4.0,
        table=0,
    )
    results = []
    for new in ([1, 10, 1], [1, 1, 1]):
        own_step, own_cache = _paged(step, cache, new)
        results.append(draw(3, out, sum(new), out.shape[1]))
        run(own_step, draw(4, q, sum(new), *q.shape[1:]), attention, own_cache, results[-1])
    return results


def busy_sampling(rows: int, vocab: int) -> SamplingInputs:
    """Settings that take every path of the sampler."""

    def cycle(dtype: type, *values: float) -> Any:
        return np.resize(np.array(values, dtype), rows)

    odd_tokens = np.full((1, -(-vocab // 32)), ~0x55555555, np.int32)
    return SamplingInputs(
        temperature=cycle(np.float32, 0, 1, 2, 1),
        top_k=cycle(np.int32, 0, 5, 0, 0),
        top_p=cycle(np.float32, 1, 1, 0.8, 1),
        min_p=cycle(np.float32, 0, 0, 0.01, 0),
        uniform=cycle(np.float64, 0, 0.9, 0.7, 0),
        forced_ids=cycle(np.int32, -1, -1, -1, 0),
        num_logprobs=cycle(np.int32, 2, -1, 0, 1),
        edits=LogitEdits(
            starts=np.arange(rows + 1, dtype=np.int32),
            token_ids=cycle(np.int32, vocab - 1),
            bias=cycle(np.float32, 200, -np.inf, 0, 0),
            repetition=cycle(np.float32, 1.25),
            penalty=cycle(np.float32, 0.5),
        ),
        masks=TokenMasks(cycle(np.int32, -1, 0, -1, -1), odd_tokens),
    )


def sample(run: Run, gpu: Gpu, raw: Tensor, inputs: SamplingInputs) -> list[Tensor]:
    # Steep logits leave few likely tokens, so that rounding cannot move a pick.
    vocab = raw.shape[1]
    s = run(gpu, draw(0, raw, 4, vocab, scale=10.0), busy_sampling(4, vocab)).result()
    arrays = (s.token_ids, s.status, s.logprobs, s.ranks, s.top_ids, s.top_logprobs)
    return [torch.tensor(array) for array in arrays]
