"""`Kernels` on an NVIDIA GPU. Every call queues work and returns; only reading samples waits."""

import math
from collections.abc import Callable, Hashable, Sequence
from weakref import WeakSet, ref

import torch
from torch import Tensor

from lockstep.kernels.cache_views import views_by_head, views_by_position
from lockstep.kernels.cuda.checks.replays import ReplayCheck
from lockstep.kernels.cuda.checks.selfcheck import TOLERANCE
from lockstep.kernels.cuda.device.errors import UnsupportedOnCudaError
from lockstep.kernels.cuda.device.gpu import GIB, Gpu
from lockstep.kernels.cuda.graphs import Recording
from lockstep.kernels.cuda.layout.padding import StepShape, step_shapes
from lockstep.kernels.cuda.layout.step import Batch, CudaCache, CudaStep, row_count
from lockstep.kernels.cuda.layout.tiles import MAX_DECODE_TOKENS
from lockstep.kernels.cuda.layout.weights import CudaWeight, Matrices
from lockstep.kernels.cuda.linear import SMALLER_WEIGHTS, LinearKernels
from lockstep.kernels.cuda.operations import Operations
from lockstep.kernels.inputs import PendingSamples, SamplingInputs, StepLimits
from lockstep.kernels.interface import (
    Attention,
    Exchange,
    KVCache,
    Norm,
    Rows,
    Step,
    Weight,
)
from lockstep.kernels.logit_gather import gather_logits
from lockstep.kernels.recurrence import Recurrence, States, StateShape
from lockstep.kernels.reference.formulas import narrow_heads
from lockstep.kernels.reference.recurrence import TensorStates
from lockstep.kernels.reference.sampling import sample_rows
from lockstep.kernels.spans import PoolMode, RowReader, SpanAttention

SMALLER_STEP = "Lower --max-num-batched-tokens or --max-num-seqs."


def _own(step: Step) -> CudaStep:
    assert isinstance(step, CudaStep)
    return step


def _norm_shape(norm: Norm | None) -> tuple[str, bool] | None:
    return None if norm is None else (norm.kind, norm.bias is None)


def _preparation(attention: Attention) -> Hashable:
    """What tells apart the kernels that norm and rotate a layer's heads."""
    rotary = attention.rotary
    norms = tuple(map(_norm_shape, (attention.q_norm, attention.k_norm, attention.v_norm)))
    if not {*norms} <= {None, ("rms", True)}:
        raise UnsupportedOnCudaError("a norm of each head must be an RMS norm with no bias")
    turns = rotary and (rotary.cos.shape[1], rotary.interleaved, rotary.gap, rotary.axes is None)
    others = (attention.clip is None, attention.query_scales is None, attention.queries_only)
    return norms, turns, others


def _alive(tensors: Sequence[ref[Tensor]]) -> list[Tensor]:
    return [tensor for weak in tensors if (tensor := weak()) is not None]


class CudaKernels(LinearKernels):
    """The back end for one card. Weights and activations are kept in `dtype`."""

    def __init__(
        self,
        device: torch.device | str | Gpu,
        dtype: torch.dtype,
        *,
        attention_backend: str | None = None,
        deterministic: bool = False,
        enforce_eager: bool = False,
        cpu_offload_gb: float = 0.0,
    ) -> None:
        if not 0 <= cpu_offload_gb < math.inf:
            raise UnsupportedOnCudaError(f"--cpu-offload-gb must be 0 or more: {cpu_offload_gb}")
        # NVIDIA's containers turn on TF32, whose error in the self-check's reference fails kernels.
        torch.set_float32_matmul_precision("highest")
        ops = Operations(dtype, attention_backend, deterministic)
        gpu = device if isinstance(device, Gpu) else Gpu(torch.device(device))
        super().__init__(gpu, dtype, ops, int(cpu_offload_gb * GIB))
        self._enforce_eager = enforce_eager
        self._recordings: WeakSet[Recording] = WeakSet()
        # A forward pass leaves all its results in these, so that is where its graphs are checked.
        self._buffers: list[ref[Tensor]] = []
        self._pools: list[ref[Tensor]] = []

    @property
    def description(self) -> str:
        captured = not self._recordings or any(r.graphs for r in self._recordings)
        graphs = captured and not self._enforce_eager and self._ops.graph_tokens > 0
        parts = [self._ops.describe(), "CUDA graphs" if graphs else "no CUDA graphs"]
        if self.fixed_order:
            parts.append("deterministic")
        if offloaded := self._weights.offloaded_bytes:
            parts.append(f"{offloaded / GIB:.2f} GiB of weights on the host")
        return f"CUDA on {self.gpu.name}: {', '.join(parts)}"

    def graph_shapes(self, step: CudaStep) -> list[StepShape]:
        """The shapes that `record` captures, for a step whose model has run once."""
        if self._enforce_eager:
            return []
        prompts = self._ops.graphs_prompts
        return step_shapes(step.limits, prompts=prompts, adapters=step.has_adapters)

    def close(self) -> None:
        """Drop the graphs. NCCL cannot shut down while one still holds its collectives."""
        for recording in self._recordings:
            recording.graphs.clear()

    def new_step(self, limits: StepLimits) -> CudaStep:
        return CudaStep(self.gpu, limits, self.fixed_order)

    def buffer(self, capacity: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        remedy = f"{SMALLER_STEP} {SMALLER_WEIGHTS}"
        with self.gpu.allocating(f"a buffer of {capacity} by {width} values", remedy):
            buffer = torch.empty(capacity, width, dtype=dtype or self.dtype, device=self.device)
        self._buffers.append(ref(buffer))
        return buffer

    def new_kv_cache(
        self,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        latent: int = 0,
    ) -> CudaCache:
        remedy = "Lower --gpu-memory-utilization or --num-gpu-blocks-override."
        with self.gpu.allocating(f"{num_pages} KV pages", remedy):
            shape = (num_pages, page_size, kv_heads, head_dim)
            keys = torch.zeros(shape, dtype=dtype, device=self.device)
            values = keys[:, :, :, -latent:] if latent else torch.zeros_like(keys)
        self._pools += map(ref, [keys] if latent else [keys, values])
        return CudaCache(keys, values)

    def narrow_kv_cache(self, cache: KVCache, kv_heads: int, head_dim: int) -> CudaCache:
        assert isinstance(cache, CudaCache)
        return CudaCache(*(narrow_heads(x, kv_heads, head_dim) for x in (cache.keys, cache.values)))

    def page_views(self, cache: KVCache, page_size: int, dtype: torch.dtype) -> list[Tensor]:
        assert isinstance(cache, CudaCache)
        return views_by_position(cache.keys, cache.values, page_size)

    def state_views(self, states: States, shape: StateShape) -> list[Tensor]:
        assert isinstance(states, TensorStates)
        return views_by_head(states.tails, states.matrices, shape)

    def embed_tokens(
        self, step: Step, table: Weight, out: Tensor, first_id: int = 0, scale: float = 1.0
    ) -> None:
        assert isinstance(table, CudaWeight)
        out = out[: _own(step).batch.tokens]
        self._lookup(self._weights.table(table), _own(step).token_ids, out, -first_id, scale)

    def add_positions(self, step: Step, table: Weight, out: Tensor) -> None:
        assert isinstance(table, CudaWeight)
        out = out[: _own(step).batch.tokens]
        self._lookup(self._weights.table(table), _own(step).positions, out, add=True)

    def select_logit_rows(self, step: Step, x: Tensor, out: Tensor) -> None:
        out = out[: _own(step).batch.logit_rows]
        self._lookup(Matrices(x, x.shape[1]), _own(step).logit_rows, out)

    def _lookup(
        self,
        table: Matrices,
        ids: Tensor,
        out: Tensor,
        shift: int = 0,
        scale: float = 1.0,
        add: bool = False,
    ) -> None:
        if out.numel():
            shape = (out.shape[1], table.bits, table.group_size, add)
            self._ops.lookup(shape, table, ids, out, shift, scale, add)

    def norm(
        self, rows: Rows, x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None = None
    ) -> None:
        if n := row_count(rows):
            shape = (x.shape[1], _norm_shape(norm), residual is None)
            self._ops.norm(shape, x[:n], norm, out[:n], None if residual is None else residual[:n])

    def softcap(self, rows: Rows, x: Tensor, cap: float) -> None:
        if n := row_count(rows):
            self._ops.activate((x.shape[1], x.dtype), x[:n], None, x[:n], "softcap", cap)

    def scale(self, rows: Rows, x: Tensor, factor: float) -> None:
        if n := row_count(rows):
            self._ops.activate((x.shape[1], x.dtype, "scale"), x[:n], None, x[:n], "scale", factor)

    def attend(
        self, step: Step, qkv: Tensor, attention: Attention, cache: KVCache, out: Tensor
    ) -> None:
        assert isinstance(cache, CudaCache)
        batch = _own(step).batch
        if not (n := batch.tokens):
            return
        layout = (cache.keys.shape[1:], cache.slot_width, cache.keys.dtype, attention.latent)
        heads = (attention.heads, *layout)
        q = self._ops.write_kv((heads, _preparation(attention)), step, qkv[:n], attention, cache)
        run = self._ops.prefill if batch.long_prompts else self._ops.attend
        shape = (
            heads,
            attention.window is None,
            attention.softcap is None,
            attention.sinks is None,
            attention.sees_ahead,
        )
        run(shape, step, q, attention, cache, out[:n])

    def attend_spans(self, step: Step, qkv: Tensor, spans: SpanAttention, out: Tensor) -> None:
        if n := _own(step).batch.tokens:
            attention = spans.attention
            heads = (attention.heads, attention.kv_heads, attention.head_dim)
            absent = (x is None for x in (attention.window, attention.softcap, spans.distance_bias))
            shape = (heads, _preparation(attention), *absent)
            self._ops.attend_spans(shape, step, qkv[:n], spans, out[:n])

    def add_token_types(self, step: Step, table: Weight, out: Tensor) -> None:
        assert isinstance(table, CudaWeight)
        out = out[: _own(step).batch.tokens]
        self._lookup(self._weights.table(table), _own(step).token_types, out, add=True)

    def pool_rows(self, step: Step, x: Tensor, mode: PoolMode, out: Tensor) -> None:
        if n := _own(step).batch.logit_rows:
            self._ops.pool_rows((x.shape[1], mode, out.dtype), step, x, mode, out[:n])

    def row_reader(self, x: Tensor) -> RowReader:
        return lambda rows: self.gpu.download(x[:rows])

    def place_pictures(self, step: Step, encoded: Tensor, out: Tensor, add: bool = False) -> None:
        if (n := _own(step).batch.tokens) and (pictures := _own(step).pictures) is not None:
            self._ops.place((out.shape[1], add), encoded, pictures, out[:n], add)

    def clamp(self, rows: Rows, x: Tensor, low: float, high: float, out: Tensor) -> None:
        if n := row_count(rows):
            self._ops.clamp(x.shape[1], x[:n], low, high, out[:n])

    def new_states(self, slots: int, shape: StateShape) -> TensorStates:
        remedy = "Lower --gpu-memory-utilization or --max-num-seqs."
        with self.gpu.allocating(f"{slots} slots of recurrent state", remedy):
            states = TensorStates.empty(slots, shape, self.device)
        if slots:
            self._pools += map(ref, (states.tails, states.matrices))
        return states

    def recur(
        self, step: Step, x: Tensor, recurrence: Recurrence, states: States, out: Tensor
    ) -> None:
        assert isinstance(states, TensorStates)
        _own(step).has_state_slots = len(states.matrices) > 0
        if n := _own(step).batch.tokens:
            shape = (recurrence.rule, recurrence.shape, recurrence.filter_bias is None)
            self._ops.recur(shape, step, x[:n], recurrence, states, out[:n])

    def all_gather(
        self, rows: Rows, exchange: Exchange, buffer: Tensor, bounds: Sequence[int]
    ) -> None:
        _own(rows.step).exchange = exchange
        if n := row_count(rows):
            exchange.all_gather(buffer[:n], bounds)

    def all_reduce(self, rows: Rows, exchange: Exchange, buffer: Tensor) -> None:
        _own(rows.step).exchange = exchange
        if n := row_count(rows):
            exchange.all_reduce(buffer[:n])

    def gather_logits(
        self, rows: Rows, exchange: Exchange, logits: Tensor, bounds: Sequence[int]
    ) -> None:
        if n := row_count(rows):
            gather_logits(exchange, logits[:n], bounds)

    def record(self, step: Step, forward: Callable[[], None]) -> Recording:
        """Warm up, capture and check `forward`, changing no page. Every rank calls it.

        State slot 0 must hold nothing yet.
        """
        step, limits = _own(step), step.limits
        recording = Recording(step, forward, self._ops)
        remedy = "Lower --gpu-memory-utilization or --max-num-seqs, or pass --enforce-eager."
        with self.gpu.allocating("the warm-up steps", remedy):
            # Check and compile the kernels of each kind of step now, so that no request waits.
            context = limits.max_pages_per_seq * limits.page_size
            prompt = min(MAX_DECODE_TOKENS + 1, limits.max_tokens, context)
            for count, long_prompts in ((prompt, True), (1, False)):
                step.rehearse([count], long_prompts=long_prompts)
                forward()
            if shapes := self.graph_shapes(step):
                watched = (_alive(self._buffers), _alive(self._pools))
                recording.capture(shapes, ReplayCheck(step, *watched, TOLERANCE[self.dtype]))
        step.batch = Batch()
        self._recordings.add(recording)
        return recording

    def sample(self, logits: Tensor, inputs: SamplingInputs) -> PendingSamples:
        if not (rows := len(inputs.temperature)):
            return sample_rows(torch.empty(0, 0), inputs)
        pending: PendingSamples = self._ops.sample(logits.shape[1], self.gpu, logits[:rows], inputs)
        return pending
