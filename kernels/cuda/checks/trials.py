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

from lockstep.kernels.cuda.checks import fallbacks
from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.cuda.layout.weights import Groups, Matrices
from lockstep.kernels.inputs import LogitEdits, SamplingInputs, StepInputs, StepLimits, TokenMasks
from lockstep.kernels.interface import Attention, Norm

Run = Callable[..., Any]

_ROWS = 3
_CONTEXTS = (540, 70, 3)  # the first is split, even in fixed order


def _random(seed: int, like: Tensor, *shape: int, scale: float = 1.0) -> Tensor:
    values = scale * np.random.default_rng(seed).standard_normal(shape, np.float32)
    return torch.from_numpy(values).to(like.device, like.dtype)


def _rows(seed: int, like: Tensor) -> Tensor:
    return _random(seed, like, _ROWS, like.shape[1])


def lookup(run: Run, table: Matrices, ids: Tensor, out: Tensor, *settings: Any) -> list[Tensor]:
    out = _rows(0, out)
    if table.scales is None:
        table = replace(table, values=_rows(1, table.values))
    else:
        scales = _rows(1, table.scales) / 2 ** (table.bits - 2)
        table = replace(table, values=table.values[:_ROWS], scales=scales)
    run(table, ids.new_tensor([3, 9, 1]), out, -1, 1.5, settings[-1])
    return [out]


def norm(
    run: Run, x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None
) -> list[Tensor]:
    out, residual = _rows(0, out), None if residual is None else _rows(1, residual)
    run(_rows(2, x), _random_norm(3, norm), out, residual)
    return [out] if residual is None else [out, residual]


def _random_norm(seed: int, norm: Norm | None) -> Norm | None:
    if norm is None:
        return None
    weight, bias = _random(seed, norm.weight, 2, len(norm.weight))
    return replace(norm, weight=weight.clone(), bias=None if norm.bias is None else bias.clone())


def matmul(run: Run, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> list[Tensor]:
    columns, depth = 80 + len(weight) % 16, x.shape[1]
    out, weight = _random(0, out, _ROWS, columns), _random(1, x, columns, depth, scale=depth**-0.5)
    run(_rows(2, x), weight, None if bias is None else _random(3, bias, columns), out)
    return [out]


def activate(
    run: Run, x: Tensor, factor: Tensor | None, out: Tensor, kind: str | None, cap: float
) -> list[Tensor]:
    out = _rows(0, out)
    run(_rows(1, x), None if factor is None else _rows(2, factor), out, kind, 0.5)
    return [out]


def route(run: Run, scores: Tensor, ids: Tensor, shares: Tensor, renormalize: bool) -> list[Tensor]:
    ids, shares = (t.new_zeros(_ROWS, t.shape[1]) for t in (ids, shares))
    run(_rows(0, scores), ids, shares, renormalize)
    return [ids, shares]


def _random_ids(like: Tensor, groups: int, picks: int) -> Tensor:
    rng = np.random.default_rng(0)
    return like.new_tensor([rng.permutation(groups)[:picks].tolist() for _ in range(_ROWS)])


def sort(run: Run, ids: Tensor, groups: int) -> list[Tensor]:
    result = run(_random_ids(ids, groups, ids.shape[1]), groups)
    used = torch.arange(_ROWS, device=ids.device) < result.counts[:, None]
    return [result.counts, result.members * used]


def multiply(
    run: Run,
    x: Tensor,
    w: Matrices,
    bias: Tensor | None,
    groups: Groups | None,
    out: Tensor,
    add: bool,
) -> list[Tensor]:
    # A few rows of each real matrix, with values or scales drawn so that the products are near 1.
    count, repeat = len(w.values) // out.shape[1], len(out) // len(x)
    columns = min(out.shape[1], 80 + out.shape[1] % 16)

    def leading(t: Tensor | None) -> Any:
        return t if t is None else t.view(count, -1, t.shape[1])[:, :columns].flatten(0, 1).clone()

    w = replace(w, values=leading(w.values), scales=leading(w.scales), zeros=leading(w.zeros))
    spread = x.shape[1] ** -0.5
    if w.scales is None:
        w = replace(w, values=_random(0, w.values, *w.values.shape, scale=spread))
    else:
        w = replace(
            w, scales=_random(0, w.scales, *w.scales.shape, scale=spread / 2 ** (w.bits - 2))
        )
    groups = groups and fallbacks.sort(_random_ids(groups.counts, count, repeat), count)
    out = _random(1, out, _ROWS * repeat, columns)
    run(_rows(2, x), w, None if bias is None else _random(3, bias, columns), groups, out, add)
    return [out]


def mix(run: Run, x: Tensor, shares: Tensor, out: Tensor) -> list[Tensor]:
    out = _rows(0, out)
    run(_random(1, x, _ROWS * shares.shape[1], x.shape[1]), _rows(2, shares), out)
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
    return step, CudaCache(_random(1, cache.keys, *shape), _random(2, cache.values, *shape))


def write_kv(
    run: Run, step: CudaStep, qkv: Tensor, attention: Attention, cache: CudaCache
) -> list[Tensor]:
    step, cache = _paged(step, cache, [1, 2, 1])
    if rotary := attention.rotary:
        angles = _random(3, rotary.cos, max(_CONTEXTS), rotary.cos.shape[1])
        rotary = replace(rotary, cos=angles.cos(), sin=angles.sin())
    q_norm, k_norm = _random_norm(4, attention.q_norm), _random_norm(5, attention.k_norm)
    attention = replace(attention, rotary=rotary, q_norm=q_norm, k_norm=k_norm)
    q = run(step, _random(6, qkv, step.batch.tokens, qkv.shape[1]), attention, cache)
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
    )
    results = []
    for new in ([1, 10, 1], [1, 1, 1]):
        own_step, own_cache = _paged(step, cache, new)
        results.append(_random(3, out, sum(new), out.shape[1]))
        run(own_step, _random(4, q, sum(new), *q.shape[1:]), attention, own_cache, results[-1])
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
    s = run(gpu, _random(0, raw, 4, vocab, scale=10.0), busy_sampling(4, vocab)).result()
    arrays = (s.token_ids, s.status, s.logprobs, s.ranks, s.top_ids, s.top_logprobs)
    return [torch.tensor(array) for array in arrays]
