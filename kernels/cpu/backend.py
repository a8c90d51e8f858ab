"""`Kernels` on the CPU: a thin layer that turns tensors into arrays for the native module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep.kernels.cpu import _native
from lockstep.kernels.cpu.arguments import (
    FP8_FORMATS,
    NO_COLUMNS,
    CpuStep,
    native_activation,
    native_bias,
    native_format,
    native_norm,
    native_quantization,
    native_rows,
    native_step,
    one_row,
    own,
    raw_array,
)
from lockstep.kernels.cpu.cache_views import native_page_views, native_state_views
from lockstep.kernels.cpu.exchange import SharedMemoryExchange
from lockstep.kernels.cpu.extensions import CpuExtensions
from lockstep.kernels.cpu.isa import choose_isa
from lockstep.kernels.inputs import Samples, SamplingInputs, StepLimits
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
from lockstep.kernels.recurrence import Recurrence, States, StateShape
from lockstep.kernels.spans import PoolMode, RowReader, SpanAttention

NO_WINDOW = 2**31 - 1


def _head_options(attention: Attention) -> dict[str, Any]:
    """The arguments that attention takes with pages and without."""
    rotary = attention.rotary
    return {
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "window": NO_WINDOW if attention.window is None else min(attention.window, NO_WINDOW),
        "scale": attention.scale,
        "softcap": attention.softcap or 0.0,
        "cos": NO_COLUMNS if rotary is None else rotary.cos.contiguous().numpy(),
        "sin": NO_COLUMNS if rotary is None else rotary.sin.contiguous().numpy(),
        "interleaved": rotary is not None and rotary.interleaved,
        "q_norm": native_norm(attention.q_norm),
        "k_norm": native_norm(attention.k_norm),
        "v_norm": native_norm(attention.v_norm),
        "rotary_gap": rotary.gap if rotary else 0,
        "clip": attention.clip or 0.0,
    }


class CpuKernels(CpuExtensions):
    """The native back end. Its results depend on neither the batch nor its two options."""

    device = torch.device("cpu")
    fixed_order = True

    def __init__(self, num_threads: int, pack_weights: bool = True) -> None:
        isa = choose_isa()
        self.description = f"CPU ({isa}, {num_threads} thread{'s' if num_threads != 1 else ''})"
        super().__init__(_native.Device(num_threads, isa, pack_weights))

    def new_step(self, limits: StepLimits) -> CpuStep:
        return CpuStep(self._device, limits)

    def buffer(self, capacity: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        if dtype not in (None, torch.float32):
            raise ValueError(f"buffers on the CPU are float32, not {dtype}")
        return torch.empty(capacity, width, dtype=torch.float32)

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: Tensor | None = None,
        quantization: Quantization | None = None,
    ) -> _native.Weight:
        if gate is not None and gate.dtype != weight.dtype:
            weight, gate = weight.float(), gate.float()
        weight_format = native_format(weight.dtype, "a weight")
        return _native.Weight(
            self._device,
            raw_array(weight),
            None if gate is None else raw_array(gate),
            native_bias(bias),
            weight_format,
            native_activation(activation),
            native_quantization(quantization),
        )

    def memory_of(self, packed: object) -> list[Tensor]:
        if isinstance(packed, _native.Experts):
            return []
        return [torch.from_numpy(region) for region in own(packed, _native.Weight).regions()]

    def new_kv_cache(
        self,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        latent: int = 0,
    ) -> _native.KVCache:
        kv_format = FP8_FORMATS.get(dtype) or native_format(dtype, "a KV cache that is not FP8")
        sizes = (num_pages, page_size, kv_heads, head_dim)
        return _native.KVCache(self._device, *sizes, kv_format, latent)

    def narrow_kv_cache(self, cache: KVCache, kv_heads: int, head_dim: int) -> _native.KVCache:
        return _native.narrow_cache(own(cache, _native.KVCache), kv_heads, head_dim)

    def page_views(self, cache: KVCache, page_size: int, dtype: torch.dtype) -> list[Tensor]:
        return native_page_views(own(cache, _native.KVCache), page_size, dtype)

    def state_views(self, states: States, shape: StateShape) -> list[Tensor]:
        return native_state_views(own(states, _native.States), shape)

    def embed_tokens(
        self, step: Step, table: Weight, out: Tensor, first_id: int = 0, scale: float = 1.0
    ) -> None:
        with self._recorder.program() as program:
            packed = own(table, _native.Weight)
            program.embed_tokens(native_step(step), packed, out.numpy(), first_id, scale)

    def add_positions(self, step: Step, table: Weight, out: Tensor) -> None:
        with self._recorder.program() as program:
            program.add_positions(native_step(step), own(table, _native.Weight), out.numpy())

    def norm(
        self, rows: Rows, x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None = None
    ) -> None:
        with self._recorder.program() as program:
            total = None if residual is None else residual.numpy()
            program.norm(*native_rows(rows), x.numpy(), native_norm(norm), out.numpy(), total)

    def linear(self, rows: Rows, x: Tensor, weight: Weight, out: Tensor) -> None:
        with self._recorder.program() as program:
            program.linear(*native_rows(rows), x.numpy(), own(weight, _native.Weight), out.numpy())

    def attend(
        self, step: Step, qkv: Tensor, attention: Attention, cache: KVCache, out: Tensor
    ) -> None:
        split, axes = attention.split, attention.rotary.axes if attention.rotary else None
        with self._recorder.program() as program:
            program.attend(
                native_step(step),
                qkv.numpy(),
                own(cache, _native.KVCache),
                out.numpy(),
                **_head_options(attention),
                table=attention.table,
                query_scales=one_row(attention.query_scales),
                sinks=one_row(attention.sinks),
                queries_only=attention.queries_only,
                exchange=own(split.exchange, SharedMemoryExchange).native if split else None,
                all_kv_heads=split.kv_heads if split else 0,
                sees_ahead=attention.sees_ahead,
                axes=[] if axes is None else axes.tolist(),
            )

    def attend_spans(self, step: Step, qkv: Tensor, spans: SpanAttention, out: Tensor) -> None:
        bias = NO_COLUMNS if spans.distance_bias is None else spans.distance_bias.numpy()
        arrays, options = (qkv.numpy(), out.numpy(), bias), _head_options(spans.attention)
        with self._recorder.program() as program:
            program.attend_spans(native_step(step), *arrays, spans.rotates_by_row, **options)

    def add_token_types(self, step: Step, table: Weight, out: Tensor) -> None:
        with self._recorder.program() as program:
            program.add_token_types(native_step(step), own(table, _native.Weight), out.numpy())

    def pool_rows(self, step: Step, x: Tensor, mode: PoolMode, out: Tensor) -> None:
        with self._recorder.program() as program:
            program.pool_rows(native_step(step), x.numpy(), _native.PoolMode[mode], out.numpy())

    def row_reader(self, x: Tensor) -> RowReader:
        values = x.numpy()
        return lambda rows: values[:rows].copy().view

    def place_pictures(self, step: Step, encoded: Tensor, out: Tensor, add: bool = False) -> None:
        with self._recorder.program() as program:
            program.place_pictures(native_step(step), encoded.numpy(), out.numpy(), add)

    def clamp(self, rows: Rows, x: Tensor, low: float, high: float, out: Tensor) -> None:
        with self._recorder.program() as program:
            program.clamp(*native_rows(rows), x.numpy(), low, high, out.numpy())

    def can_split_attention(self, exchange: Exchange) -> bool:
        return isinstance(exchange, SharedMemoryExchange)

    def new_states(self, slots: int, shape: StateShape) -> _native.States:
        return _native.States(self._device, slots, *shape)

    def recur(
        self, step: Step, x: Tensor, recurrence: Recurrence, states: States, out: Tensor
    ) -> None:
        norm = native_norm(recurrence.norm)
        assert norm
        with self._recorder.program() as program:
            program.recur(
                native_step(step),
                x.numpy(),
                recurrence.rule == "delta",
                recurrence.filters.numpy(),
                one_row(recurrence.filter_bias),
                one_row(recurrence.log_rate),
                one_row(recurrence.step_bias),
                one_row(recurrence.skip),
                *recurrence.step_limits,
                norm,
                own(states, _native.States),
                out.numpy(),
            )

    def select_logit_rows(self, step: Step, x: Tensor, out: Tensor) -> None:
        with self._recorder.program() as program:
            program.select_logit_rows(native_step(step), x.numpy(), out.numpy())

    def softcap(self, rows: Rows, x: Tensor, cap: float) -> None:
        with self._recorder.program() as program:
            program.softcap(*native_rows(rows), x.numpy(), cap)

    def scale(self, rows: Rows, x: Tensor, factor: float) -> None:
        with self._recorder.program() as program:
            program.scale(*native_rows(rows), x.numpy(), factor)

    def all_gather(
        self, rows: Rows, exchange: Exchange, buffer: Tensor, bounds: Sequence[int]
    ) -> None:
        step = own(rows.step, CpuStep)
        if isinstance(exchange, SharedMemoryExchange):
            with self._recorder.program() as program:
                counted = (step.native, rows.kind == "logits", rows.repeat)
                program.all_gather(*counted, exchange.native, buffer.numpy(), bounds)
        else:
            self._recorder.call_python(
                lambda: exchange.all_gather(buffer[: step.count(rows)], bounds)
            )

    def all_reduce(self, rows: Rows, exchange: Exchange, buffer: Tensor) -> None:
        if isinstance(exchange, SharedMemoryExchange):
            with self._recorder.program() as program:
                program.all_reduce(*native_rows(rows), exchange.native, buffer.numpy())
        else:
            step = own(rows.step, CpuStep)
            self._recorder.call_python(lambda: exchange.all_reduce(buffer[: step.count(rows)]))

    def record(self, step: Step, forward: Callable[[], None]) -> Callable[[], None]:
        return self._recorder.record(forward)

    def sample(self, logits: Tensor, inputs: SamplingInputs) -> Samples:
        e, masks = inputs.edits, inputs.masks
        arrays = self._device.sample(
            logits.numpy(),
            inputs.temperature,
            inputs.top_k,
            inputs.top_p,
            inputs.min_p,
            inputs.uniform,
            inputs.forced_ids,
            inputs.num_logprobs,
            None if e is None else (e.starts, e.token_ids, e.bias, e.repetition, e.penalty),
            None if masks is None else (masks.index, masks.bits),
            inputs.modes,
        )
        return Samples(*arrays)
