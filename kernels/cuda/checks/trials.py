"""Small seeded problems for the self-check.

A trial takes a candidate and the arguments of a real call. It runs the candidate on random data of
the same widths and types, which compiles the same kernel, and returns what there is to compare.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.cuda.checks.draws import draw, draw_rows
from lockstep.kernels.cuda.checks.selfcheck import Run
from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.step import CudaCache, CudaStep
from lockstep.kernels.cuda.layout.tiles import SPAN, WIDE_TILE_TOKENS
from lockstep.kernels.inputs import (
    Int32s,
    LogitEdits,
    PictureField,
    SamplingInputs,
    ScoreMode,
    StepInputs,
    StepLimits,
    TokenMasks,
    text_rows,
)
from lockstep.kernels.interface import Attention, Norm
from lockstep.kernels.recurrence import Recurrence
from lockstep.kernels.reference.formulas import narrow_heads
from lockstep.kernels.reference.recurrence import TensorStates
from lockstep.kernels.spans import PoolMode, SpanAttention

_WINDOW = 300
# Batches of (new tokens, length, whether it starts with the shared prefix of `SPAN` tokens).
_Sequences = tuple[tuple[int, int, bool], ...]
_DECODES: _Sequences = ((1, 540, False), (1, 70, False), (1, 3, False))  # the first is split
# A prompt that fills one tile and starts another, and rows that each have their own window on the
# prefix, two of them a token and its draft.
_MIXED: _Sequences = (
    (1, 700, True),
    (WIDE_TILE_TOKENS + 10, 450, False),
    (2, 530, True),
    (1, 600, True),
)


def norm(
    run: Run, x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None
) -> list[Tensor]:
    out, residual = draw_rows(0, out), None if residual is None else draw_rows(1, residual)
    run(draw_rows(2, x), _random_norm(3, norm), out, residual)
    return [out] if residual is None else [out, residual]


def _random_norm(seed: int, norm: Norm | None) -> Norm | None:
    if norm is None:
        return None
    weight, bias = draw(seed, norm.weight, 2, len(norm.weight))
    return replace(norm, weight=weight.clone(), bias=None if norm.bias is None else bias.clone())


def activate(
    run: Run, x: Tensor, factor: Tensor | None, out: Tensor, kind: str | None, cap: float
) -> list[Tensor]:
    out = draw_rows(0, out)
    run(draw_rows(1, x), None if factor is None else draw_rows(2, factor), out, kind, 0.5)
    return [out]


def clamp(run: Run, x: Tensor, low: float, high: float, out: Tensor) -> list[Tensor]:
    out = draw_rows(0, out)
    run(draw_rows(1, x), -0.5, 0.25, out)
    return [out]


def place(run: Run, encoded: Tensor, pictures: Tensor, out: Tensor, add: bool) -> list[Tensor]:
    out, encoded = draw_rows(0, out), draw_rows(1, encoded)
    fields = text_rows(np.arange(len(out)))
    fields[1:, PictureField.SLOT] = np.arange(len(out) - 1)[::-1]
    run(encoded, torch.from_numpy(fields).to(pictures.device), out, add)
    return [out]


def _as_pictures(sequences: _Sequences) -> Int32s:
    """`StepInputs.pictures`, with pictures of up to 100 tokens in those that share no prefix."""
    parts = []
    for new, length, shares in sequences:
        rows = text_rows(positions := np.arange(length - new, length))
        if not shares:
            rows[:, PictureField.HORIZON] = np.minimum(positions // 100 * 100 + 99, length - 1)
        rows[:, PictureField.TIME :] //= np.array([2, 3, 5], np.int32)
        parts.append(rows)
    return np.concatenate(parts)


def _paged(
    like: CudaStep, cache: CudaCache, attention: Attention, sequences: _Sequences
) -> tuple[CudaStep, CudaCache]:
    """A step over shuffled pages of random values. Those behind the window were given back."""
    size = like.limits.page_size
    new, lengths, _ = np.array(sequences).T
    width, shared = -(-lengths.max() // size), -(-SPAN // size)
    table = np.zeros((len(sequences), width), np.int32)
    free = iter(1 + np.random.default_rng(0).permutation(table.size + shared))
    prefix = [next(free) for _ in range(shared)]
    for row, (_, length, shares) in zip(table, sequences, strict=True):
        for column in range(-(-length // size)):
            row[column] = prefix[column] if shares and column < shared else next(free)
    # The other tables, of which there is always one, name other pages and give none back.
    count = 1 + table.size + shared
    tables = np.stack([count - table] * max(like.limits.page_tables, 2))
    first_kept = (lengths - new + 1 - (attention.window or lengths)) // size
    tables[attention.table] = np.where(np.arange(width) >= first_kept[:, None], table, 0)
    limits = StepLimits(int(new.sum()), len(new), 1, int(width), size, len(tables))
    limits = replace(limits, pictures=like.limits.pictures)
    step = CudaStep(like.gpu, limits, like.planner.fixed_order)
    # On so small a card, programs take several tiles each, as they do in a large step.
    step.planner.processors = min(step.planner.processors, 3)
    fields: tuple[Any, ...] = ([0] * new.sum(), np.cumsum([0, *new]), lengths, tables[0], [])
    inputs = StepInputs(*(np.array(field, np.int32) for field in fields))
    pictures = _as_pictures(sequences) if limits.pictures else None
    step.load(replace(inputs, more_tables=tables[1:], pictures=pictures))
    pools = (draw(seed, cache.keys, count, size, 1, cache.slot_width) for seed in (1, 2))
    keys, values = (narrow_heads(pool, *cache.keys.shape[2:]) for pool in pools)
    return step, CudaCache(keys, keys[..., -attention.latent :] if attention.latent else values)


def write_kv(
    run: Run, step: CudaStep, qkv: Tensor, attention: Attention, cache: CudaCache
) -> list[Tensor]:
    step, cache = _paged(step, cache, attention, ((1, 70, False), (2, 33, False), (1, 1, False)))
    q = run(
        step, draw(6, qkv, step.batch.tokens, qkv.shape[1]), _random_heads(attention, 70), cache
    )
    return [q, cache.keys, cache.values]


def _random_heads(attention: Attention, positions: int) -> Attention:
    """The same kinds of norm, rotation and scale, with random values."""
    if rotary := attention.rotary:
        angles = draw(3, rotary.cos, positions, rotary.cos.shape[1])
        rotary = replace(rotary, cos=angles.cos(), sin=angles.sin())
    q_norm, k_norm = _random_norm(4, attention.q_norm), _random_norm(5, attention.k_norm)
    scales = attention.query_scales
    return replace(
        attention,
        rotary=rotary,
        q_norm=q_norm,
        k_norm=k_norm,
        v_norm=_random_norm(7, attention.v_norm),
        clip=attention.clip and 0.5,
        query_scales=None if scales is None else draw(8, scales, 1, positions)[0],
    )


def attend(
    run: Run, step: CudaStep, q: Tensor, attention: Attention, cache: CudaCache, out: Tensor
) -> list[Tensor]:
    # Scores sharp enough that a wrong key shows, and a window, a cap and sinks that all act.
    sinks = attention.sinks
    attention = replace(
        attention,
        scale=2.0 * attention.head_dim**-0.5,
        window=attention.window and _WINDOW,
        softcap=attention.softcap and 4.0,
        sinks=None if sinks is None else draw(5, sinks, 1, len(sinks))[0] + 6.0,
    )
    results = []
    for sequences in (_MIXED, _DECODES):
        own_step, own_cache = _paged(step, cache, attention, sequences)
        if attention.window:
            own_cache.keys[:1].fill_(torch.nan)
            own_cache.values[:1].fill_(torch.nan)
        rows = own_step.batch.tokens
        results.append(draw(3, out, rows, out.shape[1]))
        run(own_step, draw(4, q, rows, *q.shape[1:]), attention, own_cache, results[-1])
    return results


def _whole(like: CudaStep) -> CudaStep:
    """A step of whole sequences. One spans several blocks, and others share a block."""
    counts = [3, 150, 1, 20]
    rows, starts = sum(counts), np.cumsum([0, *counts])
    limits = StepLimits(rows, len(counts), len(counts), 1, max(counts))
    step = CudaStep(like.gpu, limits, like.planner.fixed_order)
    fields: tuple[Any, ...] = ([0] * rows, starts, counts, [[0]] * len(counts), [0, 5, 153, 173])
    step.load(StepInputs(*(np.array(field, np.int32) for field in fields)))
    return step


def _strided(seed: int, like: Tensor, rows: int) -> Tensor:
    """Random rows with the real call's stride, on which Triton specialises."""
    return draw(seed, like, rows, max(like.stride(0), like.shape[1]))[:, : like.shape[1]]


def attend_spans(
    run: Run, step: CudaStep, qkv: Tensor, spans: SpanAttention, out: Tensor
) -> list[Tensor]:
    step, attention, bias = _whole(step), spans.attention, spans.distance_bias
    rows = step.batch.tokens
    attention = replace(
        _random_heads(attention, rows),
        scale=attention.head_dim**-0.5,
        window=attention.window and 40,
        softcap=attention.softcap and 4.0,
    )
    bias = None if bias is None else draw(9, bias, attention.heads, 21)
    out = _strided(0, out, rows)
    run(step, _strided(1, qkv, rows), replace(spans, attention=attention, distance_bias=bias), out)
    return [out]


def pool_rows(run: Run, step: CudaStep, x: Tensor, mode: PoolMode, out: Tensor) -> list[Tensor]:
    step = _whole(step)
    out = _strided(0, out, step.batch.logit_rows)
    run(step, _strided(1, x, step.batch.tokens), mode, out)
    return [out]


def recur(
    run: Run, step: CudaStep, x: Tensor, layer: Recurrence, states: TensorStates, out: Tensor
) -> list[Tensor]:
    # A new prompt, a token and its draft that overwrite their source first, and a fork.
    counts, sources, targets = [5, 2, 1], [-1, 1, 3], [-1, -1, -1, -1, 0, 1, 2, 4]
    rows, starts = len(targets), np.cumsum([0, *counts])
    step = CudaStep(step.gpu, StepLimits(rows, len(counts), 1, 1, 16), step.planner.fixed_order)
    fields: tuple[Any, ...] = ([0] * rows, starts, counts, [[0]] * len(counts), [])
    inputs = StepInputs(*(np.array(field, np.int32) for field in fields))
    slots = [np.array(given, np.int32) for given in (sources, targets)]
    step.load(replace(inputs, state_sources=slots[0], state_targets=slots[1]))

    def like(seed: int, tensor: Tensor, scale: float = 1.0) -> Tensor:
        return draw(seed, tensor, *tensor.shape, scale=scale)

    layer = replace(
        layer,
        filters=like(0, layer.filters, 0.5),
        filter_bias=None if layer.filter_bias is None else like(1, layer.filter_bias),
        log_rate=like(2, layer.log_rate) - 1,
        step_bias=like(3, layer.step_bias),
        step_limits=(0.1, 2.0),
        skip=None if layer.skip is None else like(4, layer.skip),
        norm=replace(layer.norm, weight=like(5, layer.norm.weight)),
    )
    states = TensorStates(*(draw(6, t, 5, *t.shape[1:]) for t in (states.tails, states.matrices)))
    # The real calls' strides, on which Triton specialises.
    x, out = (draw(7, t, rows, t.stride(0))[:, : t.shape[1]] for t in (x, out))
    run(step, x, layer, states, out)
    return [out, states.tails, states.matrices]


def busy_sampling(rows: int, vocab: int) -> SamplingInputs:
    """Settings that take every path of the sampler."""

    def cycle(dtype: type, *values: float) -> Any:
        return np.resize(np.array(values, dtype), rows)

    odd_tokens = np.full((1, -(-vocab // 32)), ~0x55555555, np.int32)
    # The fifth row weighs half of the tokens alike, so its cut-off takes several passes and decides
    # the pick. It draws the middle of a token's share, where rounding cannot move the pick.
    half = max(vocab // 2, 1)
    return SamplingInputs(
        temperature=cycle(np.float32, 0, 1, 2, 1, 1e30, 8, 1),
        top_k=cycle(np.int32, 0, 5, 0, 0, half, 20, 0),
        top_p=cycle(np.float32, 1, 1, 0.8, 1, 1, 0.5, 1),
        min_p=cycle(np.float32, 0, 0, 0.01, 0, 0, 0, 0),
        uniform=cycle(np.float64, 0, 0.9, 0.7, 0, (half // 4 + 0.5) / half, 0.6, 0.3),
        forced_ids=cycle(np.int32, -1, -1, -1, 0, -1, -1, -1),
        num_logprobs=cycle(np.int32, 2, -1, 0, 1, -1, -1, 0),
        edits=LogitEdits(
            starts=np.arange(rows + 1, dtype=np.int32),
            token_ids=cycle(np.int32, vocab - 1),
            bias=cycle(np.float32, 200, -np.inf, 0, 0, 0, 0, 0),
            repetition=cycle(np.float32, 1.25),
            penalty=cycle(np.float32, 0.5),
        ),
        masks=TokenMasks(cycle(np.int32, -1, 0, -1, -1, -1, -1, -1), odd_tokens),
        modes=cycle(
            np.int32, ScoreMode.PROCESSED, 0, ScoreMode.PROCESSED, ScoreMode.LOGITS, 0, 0, 0
        ),
    )


def sample(run: Run, gpu: Gpu, raw: Tensor, inputs: SamplingInputs) -> list[Tensor]:
    # Steep logits leave few likely tokens, so that rounding cannot move a pick.
    logits = draw(0, raw, 7, raw.shape[1], scale=10.0)
    logits[-1:, -1:].fill_(torch.nan)
    s = run(gpu, logits, busy_sampling(*logits.shape)).result()
    arrays = (s.token_ids, s.status, s.logprobs, s.ranks, s.top_ids, s.top_logprobs)
    return [torch.tensor(array) for array in arrays]
