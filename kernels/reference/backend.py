"""Every kernel in a few lines of PyTorch, on any device: the measure of the tuned back ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.cache_views import views_by_head, views_by_position
from lockstep.kernels.extensions import (
    Adapters,
    ClampedSwiglu,
    Experts,
    IntegerMatrix,
    MinifloatMatrix,
    Routes,
    Routing,
    SharedOutput,
)
from lockstep.kernels.inputs import (
    PictureField,
    Samples,
    SamplingInputs,
    StepInputs,
    StepLimits,
)
from lockstep.kernels.integers import dequantize, quantize
from lockstep.kernels.interface import (
    Activation,
    Attention,
    Exchange,
    KVCache,
    Norm,
    Quantization,
    Rows,
    Step,
    Weight,
)
from lockstep.kernels.logit_gather import gather_logits
from lockstep.kernels.minifloats import unpacked
from lockstep.kernels.recurrence import Recurrence, States, StateShape
from lockstep.kernels.reference.formulas import (
    ACTIVATIONS,
    causal_attention,
    gated,
    linear_by_head,
    mix,
    narrow_heads,
    normalize,
    place_pictures,
    prepare_heads,
    rounded_for_pages,
    route,
)
from lockstep.kernels.reference.recurrence import TensorStates, recur
from lockstep.kernels.reference.sampling import sample_rows
from lockstep.kernels.reference.spans import attend_spans, pool_rows
from lockstep.kernels.spans import PoolMode, RowReader, SpanAttention


class ReferenceStep:
    """A step descriptor that keeps its inputs as they came."""

    inputs: StepInputs
    positions: list[int]

    def __init__(self, limits: StepLimits) -> None:
        self.limits = limits

    def load(self, inputs: StepInputs) -> None:
        self.inputs = inputs
        counts = (inputs.seq_starts[1:] - inputs.seq_starts[:-1]).tolist()
        ends = inputs.seq_lens.tolist()
        self.positions = [
            p for count, end in zip(counts, ends, strict=True) for p in range(end - count, end)
        ]


@dataclass(frozen=True)
class ReferenceWeight:
    """A matrix as it came."""

    matrix: Tensor  # [outputs, inputs]
    bias: Tensor | None
    gate: Tensor | None
    activation: Activation | None
    clamp: ClampedSwiglu | None = None

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.matrix, self.bias, self.gate) if t is not None)

    def __call__(self, x: Tensor) -> Tensor:
        matrices = [self.matrix] if self.gate is None else [self.matrix, self.gate]
        sums = [x @ matrix.float().T for matrix in matrices]
        if self.bias is not None:
            biases = self.bias.float().view(len(sums), len(self.matrix))
            sums = [y + bias for y, bias in zip(sums, biases, strict=True)]
        if self.gate is None:
            return ACTIVATIONS[self.activation](sums[0])
        return gated(sums[1], sums[0], self.activation, self.clamp)


@dataclass(frozen=True)
class ReferenceCache:
    """Pages laid end to end."""

    keys: Tensor  # [pages * page_size, kv_heads, head_dim]
    values: Tensor


@dataclass
class ReferenceRoutes:
    """The latest routing."""

    ids: Tensor  # [rows, picks], rising along a row
    shares: Tensor


@dataclass(frozen=True)
class ReferenceAdapters:
    """Updates as they came."""

    device: torch.device
    updates: dict[int, tuple[Tensor, Tensor]]

    def load(self, slot: int, update: tuple[Tensor, Tensor] | None) -> None:
        self.updates.pop(slot, None)
        if update is not None:
            down, up = (t.to(self.device, copy=True) for t in update)
            self.updates[slot] = (down, up)


def _apply_experts(x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
    """Each row through the expert that it names."""
    assert isinstance(experts, list)
    out = x.new_empty(len(x), len(experts[0].matrix))
    for expert in set(ids.tolist()):
        out[ids == expert] = experts[expert](x[ids == expert])
    return out


def _own(step: Step) -> ReferenceStep:
    assert isinstance(step, ReferenceStep)
    return step


def _count(rows: Rows) -> int:
    inputs = _own(rows.step).inputs
    return rows.repeat * len(inputs.token_ids if rows.kind == "tokens" else inputs.logit_rows)


class ReferenceKernels:
    """`Kernels` in f32 PyTorch. Its sums follow torch's order, which changes with the batch."""

    description = "PyTorch reference"

    def __init__(self, device: torch.device | str = "cpu", *, fixed_order: bool = True) -> None:
        self.device = torch.device(device)
        self.fixed_order = fixed_order

    def new_step(self, limits: StepLimits) -> ReferenceStep:
        return ReferenceStep(limits)

    def buffer(self, capacity: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(capacity, width, dtype=dtype or torch.float32, device=self.device)

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: Tensor | None = None,
        quantization: Quantization | None = None,
    ) -> ReferenceWeight:
        if quantization is not None:
            weight = dequantize(quantize(weight, quantization, self.device))
            gate = None if gate is None else dequantize(quantize(gate, quantization, self.device))
        bias, gate = (None if t is None else t.to(self.device, copy=True) for t in (bias, gate))
        return ReferenceWeight(weight.to(self.device, copy=True), bias, gate, activation)

    def memory_of(self, packed: object) -> list[Tensor]:
        if isinstance(packed, list):  # of experts
            return []
        assert isinstance(packed, ReferenceWeight)
        return [t for t in (packed.matrix, packed.bias, packed.gate) if t is not None]

    def new_kv_cache(
        self,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        latent: int = 0,
    ) -> ReferenceCache:
        shape = (num_pages * page_size, kv_heads, head_dim)
        keys = torch.empty(shape, dtype=dtype, device=self.device)
        return ReferenceCache(keys, keys[..., -latent:] if latent else torch.empty_like(keys))

    def narrow_kv_cache(self, cache: KVCache, kv_heads: int, head_dim: int) -> ReferenceCache:
        assert isinstance(cache, ReferenceCache)
        pools = (cache.keys, cache.values)
        return ReferenceCache(*(narrow_heads(pool, kv_heads, head_dim) for pool in pools))

    def page_views(self, cache: KVCache, page_size: int, dtype: torch.dtype) -> list[Tensor]:
        assert isinstance(cache, ReferenceCache)
        return views_by_position(cache.keys, cache.values, page_size)

    def state_views(self, states: States, shape: StateShape) -> list[Tensor]:
        assert isinstance(states, TensorStates)
        return views_by_head(states.tails, states.matrices, shape)

    def embed_tokens(
        self, step: Step, table: Weight, out: Tensor, first_id: int = 0, scale: float = 1.0
    ) -> None:
        assert isinstance(table, ReferenceWeight)
        ids = torch.tensor(_own(step).inputs.token_ids, device=self.device) - first_id
        inside = ids.clamp(0, len(table.matrix) - 1)
        rows = scale * table.matrix[inside].float()
        out[: len(ids)] = torch.where((ids == inside)[:, None], rows, 0.0)

    def add_positions(self, step: Step, table: Weight, out: Tensor) -> None:
        assert isinstance(table, ReferenceWeight)
        positions = _own(step).positions
        out[: len(positions)] += table.matrix[positions].float()

    def norm(
        self, rows: Rows, x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None = None
    ) -> None:
        n = _count(rows)
        total = x[:n] if residual is None else residual[:n].add_(x[:n])
        out[:n] = normalize(total, norm)

    def linear(self, rows: Rows, x: Tensor, weight: Weight, out: Tensor) -> None:
        assert isinstance(weight, ReferenceWeight)
        n = _count(rows)
        out[:n] = weight(x[:n])

    def attend(
        self, step: Step, qkv: Tensor, attention: Attention, cache: KVCache, out: Tensor
    ) -> None:
        assert isinstance(cache, ReferenceCache)
        inputs, positions, size = _own(step).inputs, _own(step).positions, step.limits.page_size
        pictures = self._pictures(step)
        q, k, v = prepare_heads(qkv[: len(positions)], attention, positions, pictures)
        sequences, table = [], inputs.table(attention.table)
        for s, length in enumerate(inputs.seq_lens.tolist()):
            new = slice(int(inputs.seq_starts[s]), int(inputs.seq_starts[s + 1]))
            # Positions before the window may be given back. They are masked, so any will stand in.
            first = max(0, length - (new.stop - new.start) + 1 - (attention.window or length))
            read = (max(p, min(first, length - 1)) for p in range(length))
            slots = [int(table[s, p // size]) * size + p % size for p in read]
            if not attention.queries_only:
                for pages, heads in ((cache.keys, k), (cache.values, v)):
                    pages[slots[new.start - new.stop :]] = rounded_for_pages(
                        heads[new], pages.dtype
                    )
            sequences.append((new, slots))
        for new, slots in sequences:
            ahead = None
            if attention.sees_ahead and pictures is not None:
                ahead = pictures[new, PictureField.HORIZON] - pictures.new_tensor(positions[new])
            keys, values = cache.keys[slots], cache.values[slots]
            out[new] = causal_attention(q[new], keys, values, attention, ahead).flatten(1)

    def _pictures(self, step: Step) -> Tensor | None:
        rows = _own(step).inputs.pictures
        return None if rows is None else torch.tensor(rows, device=self.device)

    def place_pictures(self, step: Step, encoded: Tensor, out: Tensor, add: bool = False) -> None:
        if (pictures := self._pictures(step)) is not None:
            place_pictures(encoded, pictures, out[: len(pictures)], add)

    def clamp(self, rows: Rows, x: Tensor, low: float, high: float, out: Tensor) -> None:
        n = _count(rows)
        out[:n] = x[:n].clamp(low, high)

    def attend_spans(self, step: Step, qkv: Tensor, spans: SpanAttention, out: Tensor) -> None:
        attend_spans(_own(step).inputs, qkv, spans, out, _own(step).positions)

    def add_token_types(self, step: Step, table: Weight, out: Tensor) -> None:
        assert isinstance(table, ReferenceWeight)
        inputs = _own(step).inputs
        types = [0] if inputs.token_types is None else inputs.token_types.tolist()
        out[: len(inputs.token_ids)] += table.matrix[types].float()

    def pool_rows(self, step: Step, x: Tensor, mode: PoolMode, out: Tensor) -> None:
        pool_rows(_own(step).inputs, x, mode, out)

    def row_reader(self, x: Tensor) -> RowReader:
        return lambda rows: x[:rows].cpu().numpy().copy().view

    def new_states(self, slots: int, shape: StateShape) -> TensorStates:
        return TensorStates.empty(slots, shape, self.device)

    def recur(
        self, step: Step, x: Tensor, recurrence: Recurrence, states: States, out: Tensor
    ) -> None:
        assert isinstance(states, TensorStates)
        recur(_own(step).inputs, x, recurrence, states, out)

    def select_logit_rows(self, step: Step, x: Tensor, out: Tensor) -> None:
        rows = _own(step).inputs.logit_rows.tolist()
        out[: len(rows)] = x[rows]

    def softcap(self, rows: Rows, x: Tensor, cap: float) -> None:
        n = _count(rows)
        x[:n] = cap * torch.tanh(x[:n] / cap)

    def scale(self, rows: Rows, x: Tensor, factor: float) -> None:
        x[: _count(rows)] *= factor

    def all_gather(
        self, rows: Rows, exchange: Exchange, buffer: Tensor, bounds: Sequence[int]
    ) -> None:
        exchange.all_gather(buffer[: _count(rows)], bounds)

    def all_reduce(self, rows: Rows, exchange: Exchange, buffer: Tensor) -> None:
        exchange.all_reduce(buffer[: _count(rows)])

    def gather_logits(
        self, rows: Rows, exchange: Exchange, logits: Tensor, bounds: Sequence[int]
    ) -> None:
        gather_logits(exchange, logits[: _count(rows)], bounds)

    def record(self, step: Step, forward: Callable[[], None]) -> Callable[[], None]:
        return forward

    def sample(self, logits: Tensor, inputs: SamplingInputs) -> Samples:
        return sample_rows(logits, inputs)

    def pack_integers(
        self,
        weight: IntegerMatrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: IntegerMatrix | None = None,
    ) -> ReferenceWeight:
        gating = None if gate is None else dequantize(gate)
        return self.pack(dequantize(weight), bias, activation=activation, gate=gating)

    def pack_minifloats(
        self,
        weight: MinifloatMatrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: MinifloatMatrix | None = None,
    ) -> ReferenceWeight:
        gating = None if gate is None else unpacked(gate)
        return self.pack(unpacked(weight), bias, activation=activation, gate=gating)

    def new_routes(self, capacity: int, experts: int, picks: int) -> ReferenceRoutes:
        return ReferenceRoutes(torch.empty(0, picks), torch.empty(0, picks))

    def join_experts(
        self, weights: Sequence[Weight], clamp: ClampedSwiglu | None = None
    ) -> list[ReferenceWeight]:
        return [replace(w, clamp=clamp) for w in weights if isinstance(w, ReferenceWeight)]

    def route(self, rows: Rows, scores: Tensor, routes: Routes, routing: Routing) -> None:
        assert isinstance(routes, ReferenceRoutes)
        routes.ids, routes.shares = route(scores[: _count(rows)], routes.ids.shape[1], routing)

    def expand(self, rows: Rows, x: Tensor, routes: Routes, experts: Experts, out: Tensor) -> None:
        assert isinstance(routes, ReferenceRoutes)
        copies = x[: _count(rows)].repeat_interleave(routes.ids.shape[1], 0)
        out[: len(copies)] = _apply_experts(copies, routes.ids.flatten(), experts)

    def combine(
        self,
        rows: Rows,
        x: Tensor,
        routes: Routes,
        experts: Experts,
        out: Tensor,
        shared: SharedOutput | None = None,
    ) -> None:
        assert isinstance(routes, ReferenceRoutes)
        each = _apply_experts(x[: routes.ids.numel()], routes.ids.flatten(), experts)
        out[: _count(rows)] = mix(each, routes.shares, shared)

    def linear_by_head(
        self, rows: Rows, x: Tensor, heads: Experts, out: Tensor, kept: int = 0
    ) -> None:
        assert isinstance(heads, list)
        n = _count(rows)
        out[:n] = linear_by_head(x[:n], torch.stack([head.matrix for head in heads]), kept)

    def new_adapters(
        self, slots: int, max_rank: int, outputs: int, inputs: int
    ) -> ReferenceAdapters:
        return ReferenceAdapters(self.device, {})

    def adapt(self, rows: Rows, x: Tensor, adapters: Adapters, out: Tensor) -> None:
        assert isinstance(adapters, ReferenceAdapters)
        inputs = _own(rows.step).inputs
        if inputs.adapter_slots is None:
            return
        slots = inputs.adapter_slots.repeat(np.diff(inputs.seq_starts))
        slots = slots if rows.kind == "tokens" else slots[inputs.logit_rows]
        for slot, (down, up) in adapters.updates.items():
            own = np.flatnonzero(slots == slot).tolist()
            out[own] += x[own] @ down.T @ up.T

    def activate(
        self, rows: Rows, x: Tensor, activation: Activation, out: Tensor, gate: Tensor | None = None
    ) -> None:
        n, activate = _count(rows), ACTIVATIONS[activation]
        out[:n] = activate(x[:n]) if gate is None else activate(gate[:n]) * x[:n]
