"""The back end's matmuls: dense and integer weights, experts, and LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.products import Matmul
from lockstep.kernels.cuda.layout.step import Batch, CudaStep, row_count
from lockstep.kernels.cuda.layout.weights import CudaWeight, Groups, Matrices, WeightStore
from lockstep.kernels.cuda.operations import Operations
from lockstep.kernels.cuda.tuning.choice import TileChooser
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
from lockstep.kernels.integers import quantize
from lockstep.kernels.interface import Activation, Quantization, Rows, Weight

SMALLER_WEIGHTS = "Raise --tensor-parallel-size or --cpu-offload-gb."


@dataclass
class CudaRoutes:
    """The latest routing."""

    ids: Tensor  # int32 [capacity, picks]
    shares: Tensor  # f32, likewise
    groups: Groups | None = None


@dataclass(frozen=True, eq=False)
class CudaAdapters:
    """Every slot's two matrices, padded with zeros to one rank. An empty slot is all zeros."""

    down: Tensor  # [slots, rank, inputs]
    up: Tensor  # [slots, outputs, rank]

    def load(self, slot: int, update: tuple[Tensor, Tensor] | None) -> None:
        self.down[slot].zero_()
        self.up[slot].zero_()
        if update is not None:
            down, up = update
            self.down[slot, : len(down)].copy_(down)
            self.up[slot, :, : len(down)].copy_(up)


@dataclass(frozen=True)
class _SortedRows:
    """One forward pass's rows, grouped by their LoRA slots."""

    batch: Batch
    groups: Groups
    readers: set[CudaAdapters] = field(default_factory=set)


class LinearKernels:
    """The part of `CudaKernels` that holds and applies matrices."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, ops: Operations, offload_bytes: int) -> None:
        self.gpu = gpu
        self.device = gpu.device
        self.dtype = dtype
        self._ops = ops
        self._weights = WeightStore(gpu, dtype, offload_bytes)
        self.fixed_order = ops.fixed_order
        self._tiles = TileChooser(gpu, self.fixed_order)
        self._sorted: dict[tuple[str, int], _SortedRows] = {}

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: Tensor | None = None,
        quantization: Quantization | None = None,
    ) -> CudaWeight:
        with self.gpu.allocating("the model's weights", SMALLER_WEIGHTS):
            if quantization is None:
                return self._weights.add(weight, bias, activation, gate)
            levels = quantize(weight, quantization, self.device)
            gating = None if gate is None else quantize(gate, quantization, self.device)
            return self._weights.add_integers(levels, bias, activation, gating)

    def pack_integers(
        self,
        weight: IntegerMatrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: IntegerMatrix | None = None,
    ) -> CudaWeight:
        with self.gpu.allocating("the model's weights", SMALLER_WEIGHTS):
            return self._weights.add_integers(weight, bias, activation, gate)

    def pack_minifloats(
        self,
        weight: MinifloatMatrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: MinifloatMatrix | None = None,
    ) -> CudaWeight:
        with self.gpu.allocating("the model's weights", SMALLER_WEIGHTS):
            return self._weights.add_minifloats(weight, bias, activation, gate)

    def memory_of(self, packed: object) -> list[Tensor]:
        assert isinstance(packed, CudaWeight)
        tables = packed.quantized.tables if packed.quantized else []
        return [t for t in (packed.matrix, *packed.pieces, packed.bias, *tables) if t is not None]

    def linear(self, rows: Rows, x: Tensor, weight: Weight, out: Tensor) -> None:
        assert isinstance(weight, CudaWeight)
        if n := row_count(rows):
            self._apply(x[:n], weight, None, out[:n])

    def activate(
        self, rows: Rows, x: Tensor, activation: Activation, out: Tensor, gate: Tensor | None = None
    ) -> None:
        if n := row_count(rows):
            source, factor = (x[:n], None) if gate is None else (gate[:n], x[:n])
            self._activate(source, factor, out[:n], activation)

    def new_routes(self, capacity: int, experts: int, picks: int) -> CudaRoutes:
        ids = torch.zeros(capacity, picks, dtype=torch.int32, device=self.device)
        return CudaRoutes(ids, torch.zeros_like(ids, dtype=torch.float32))

    def join_experts(
        self, weights: Sequence[Weight], clamp: ClampedSwiglu | None = None
    ) -> CudaWeight:
        own = [weight for weight in weights if isinstance(weight, CudaWeight)]
        with self.gpu.allocating("the model's weights", SMALLER_WEIGHTS):
            joined = self._weights.join(own)
        joined.clamp = clamp
        return joined

    def route(self, rows: Rows, scores: Tensor, routes: Routes, routing: Routing) -> None:
        assert isinstance(routes, CudaRoutes)
        if n := row_count(rows):
            ids, experts = routes.ids[:n], scores.shape[1]
            shape, groups = (experts, ids.shape[1]), (routing.groups, routing.kept_groups)
            kind = (routing.renormalize, routing.bias is None, routing.scales is None, groups)
            self._ops.route((shape, kind), scores[:n], ids, routes.shares[:n], routing)
            routes.groups = self._ops.sort(shape, ids, experts)

    def expand(self, rows: Rows, x: Tensor, routes: Routes, experts: Experts, out: Tensor) -> None:
        assert isinstance(routes, CudaRoutes) and isinstance(experts, CudaWeight)
        if n := row_count(rows):
            self._apply(x[:n], experts, routes.groups, out[: n * routes.ids.shape[1]])

    def combine(
        self,
        rows: Rows,
        x: Tensor,
        routes: Routes,
        experts: Experts,
        out: Tensor,
        shared: SharedOutput | None = None,
    ) -> None:
        assert isinstance(routes, CudaRoutes) and isinstance(experts, CudaWeight)
        picks, width = routes.ids.shape[1], out.shape[1]
        if (n := row_count(rows)) and width:
            each = x.new_empty(n * picks, width)
            self._apply(x[: n * picks], experts, routes.groups, each)
            shape = (picks, width, shared and (shared.gate is None,))
            self._ops.mix(shape, each, routes.shares[:n], out[:n], shared)

    def linear_by_head(
        self, rows: Rows, x: Tensor, heads: Experts, out: Tensor, kept: int = 0
    ) -> None:
        assert isinstance(heads, CudaWeight) and not heads.quantized and heads.bias is None
        if n := row_count(rows):
            inputs = heads.shape[1]
            matrices = self._weights.fetch(heads).view(x.shape[1] // (inputs + kept), -1, inputs)
            places = [(t.stride(0) % 16, t.storage_offset() % 16) for t in (x, out)]
            self._ops.by_head((matrices.shape, kept, *places), x[:n], matrices, out[:n], kept)

    def new_adapters(self, slots: int, max_rank: int, outputs: int, inputs: int) -> CudaAdapters:
        rank = -(-max_rank // 16) * 16  # so that loads are whole vectors
        with self.gpu.allocating("the LoRA slots", "Lower --max-loras or --max-lora-rank."):
            down = torch.zeros(slots, rank, inputs, dtype=self.dtype, device=self.device)
            return CudaAdapters(down, down.new_zeros(slots, outputs, rank))

    def adapt(self, rows: Rows, x: Tensor, adapters: Adapters, out: Tensor) -> None:
        assert isinstance(adapters, CudaAdapters) and isinstance(rows.step, CudaStep)
        rows.step.has_adapters = True
        if rows.step.batch.adapted and (n := row_count(rows)) and out.shape[1]:
            _, rank, inputs = adapters.down.shape
            groups = self._rows_by_slot(rows.step, rows.kind, n, adapters)
            down, up = adapters.down.flatten(0, 1), adapters.up.flatten(0, 1)
            narrow = x.new_empty(n, rank)
            self._multiply(Matmul(x[:n], Matrices(down, inputs), narrow, groups=groups))
            self._multiply(Matmul(narrow, Matrices(up, rank), out[:n], groups=groups, add=True))

    def _rows_by_slot(self, step: CudaStep, kind: str, n: int, adapters: CudaAdapters) -> Groups:
        """Sort once in each forward pass. A matrix that asks a second time has begun another.

        The batch alone would not tell: it is run and then captured, and the graph needs the sort.
        """
        slots = len(adapters.down)
        known = self._sorted.get((kind, slots))
        if known is None or known.batch is not step.batch or adapters in known.readers:
            groups = self._ops.sort(slots, step.adapters[kind][:n].view(n, 1), slots)
            known = self._sorted[kind, slots] = _SortedRows(step.batch, groups)
        known.readers.add(adapters)
        return known.groups

    def _apply(self, x: Tensor, weight: CudaWeight, groups: Groups | None, out: Tensor) -> None:
        rows, width = out.shape
        if not width:
            return
        w = self._weights.matrices(weight)
        if groups or w.bits or self.fixed_order:
            ending = (weight.activation, weight.gated)
            self._multiply(Matmul(x, w, out, weight.bias, groups, *ending, clamp=weight.clamp))
            return
        y = x.new_empty(rows, 2 * width) if weight.gated else out
        p = Matmul(x, w, y, weight.bias)
        self._ops.matmul(p.variant, p, self._tiles.tiling(p))
        if weight.gated:
            self._activate(y[:, :width], y[:, width:], out, weight.activation)
        elif weight.activation:
            self._activate(out, None, out, weight.activation)

    def _multiply(self, p: Matmul) -> None:
        self._ops.multiply(p.variant, p, self._tiles.tiling(p))

    def _activate(
        self, x: Tensor, factor: Tensor | None, out: Tensor, activation: Activation | None
    ) -> None:
        shape = (out.shape[1], out.dtype, factor is None, activation)
        self._ops.activate(shape, x, factor, out, activation, 0.0)
