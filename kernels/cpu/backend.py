"""`Kernels` on the CPU: a thin layer that turns tensors into arrays for the native module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.cpu import _native
from lockstep.kernels.cpu.exchange import SharedMemoryExchange
from lockstep.kernels.cpu.isa import choose_isa
from lockstep.kernels.inputs import Samples, SamplingInputs, StepInputs, StepLimits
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

T = TypeVar("T")

FORMATS = {
    torch.float32: _native.Format.float32,
    torch.bfloat16: _native.Format.bfloat16,
    torch.float16: _native.Format.float16,
}
QUANTIZATIONS = {None: None, "int8": _native.Format.int8, "int4": _native.Format.int4}
NO_WINDOW = 2**31 - 1
NO_ROTATION = np.empty((1, 0), np.float32)


class CpuStep:
    """A step descriptor. `load` copies its inputs."""

    def __init__(self, device: _native.Device, limits: StepLimits) -> None:
        self.limits = limits
        self.native = _native.Step(
            device, limits.max_tokens, limits.max_seqs, limits.max_logit_rows, limits.page_size
        )
        self.row_counts = {"tokens": 0, "logits": 0}

    def load(self, inputs: StepInputs) -> None:
        self.native.load(
            inputs.token_ids,
            inputs.seq_starts,
            inputs.seq_lens,
            inputs.page_table,
            inputs.logit_rows,
        )
        self.row_counts = {"tokens": len(inputs.token_ids), "logits": len(inputs.logit_rows)}


def _own(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"the CPU kernels need a {kind.__name__} of their own, not {type(value)}")
    return value


def _step(step: Step) -> _native.Step:
    return _own(step, CpuStep).native


def _rows(rows: Rows) -> tuple[_native.Step, bool]:
    return _step(rows.step), rows.kind == "logits"


def _format(dtype: torch.dtype, what: str) -> _native.Format:
    if dtype not in FORMATS:
        raise ValueError(f"{what} on the CPU must be float32, bfloat16 or float16, not {dtype}")
    return FORMATS[dtype]


def _raw(matrix: Tensor) -> NDArray[Any]:
    """The same memory as an array. NumPy has no bf16."""
    matrix = matrix.detach()
    return (matrix.view(torch.int16) if matrix.itemsize == 2 else matrix).numpy()


def _norm(norm: Norm | None) -> _native.Norm | None:
    if norm is None:
        return None
    bias = None if norm.bias is None else norm.bias.numpy()
    return _native.Norm(norm.weight.numpy(), bias, norm.eps, norm.kind == "layer")


class CpuKernels:
    """The native back end. Its results do not depend on the batch or on `num_threads`."""

    device = torch.device("cpu")
    fixed_order = True

    def __init__(self, num_threads: int) -> None:
        isa = choose_isa()
        self.description = f"CPU ({isa}, {num_threads} thread{'s' if num_threads != 1 else ''})"
        self._device = _native.Device(num_threads, isa)
        # While recording: the finished segments, and the program that takes the next call.
        self._segments: list[Callable[[], None]] = []
        self._recording: _native.Program | None = None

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
        if quantization not in QUANTIZATIONS:
            raise ValueError(f"quantization must be 'int8' or 'int4', not {quantization!r}")
        if gate is not None and gate.dtype != weight.dtype:
            weight, gate = weight.float(), gate.float()
        weight_format = _format(weight.dtype, "a weight")
        return _native.Weight(
            self._device,
            _raw(weight),
            None if gate is None else _raw(gate),
            None if bias is None else _raw(bias.float()),
            weight_format,
            _native.Activation[activation or "none"],
            QUANTIZATIONS[quantization],
        )

    def new_kv_cache(
        self, num_pages: int, page_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> _native.KVCache:
        kv_format = _format(dtype, "a KV cache")
        return _native.KVCache(self._device, num_pages, page_size, kv_heads, head_dim, kv_format)

    @contextmanager
    def _program(self) -> Iterator[_native.Program]:
        """The recording, or else a program of one call that runs at once."""
        program = self._recording or _native.Program(self._device)
        yield program
        if program is not self._recording:
            program.run()

    def _call_python(self, call: Callable[[], None]) -> None:
        """Run it now, or else between two native segments of each replay."""
        if self._recording is None:
            call()
        else:
            self._segments += [self._recording.run, call]
            self._recording = _native.Program(self._device)

    def embed_tokens(
        self, step: Step, table: Weight, out: Tensor, first_id: int = 0, scale: float = 1.0
    ) -> None:
        with self._program() as program:
            packed = _own(table, _native.Weight)
            program.embed_tokens(_step(step), packed, out.numpy(), first_id, scale)

    def add_positions(self, step: Step, table: Weight, out: Tensor, offset: int = 0) -> None:
        with self._program() as program:
            program.add_positions(_step(step), _own(table, _native.Weight), out.numpy(), offset)

    def norm(
        self, rows: Rows, x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None = None
    ) -> None:
        with self._program() as program:
            total = None if residual is None else residual.numpy()
            program.norm(*_rows(rows), x.numpy(), _norm(norm), out.numpy(), total)

    def linear(self, rows: Rows, x: Tensor, weight: Weight, out: Tensor) -> None:
        with self._program() as program:
            program.linear(*_rows(rows), x.numpy(), _own(weight, _native.Weight), out.numpy())

    def attend(
        self, step: Step, qkv: Tensor, attention: Attention, cache: KVCache, out: Tensor
    ) -> None:
        rotary = attention.rotary
        with self._program() as program:
            program.attend(
                _step(step),
                qkv.numpy(),
                _own(cache, _native.KVCache),
                out.numpy(),
                heads=attention.heads,
                kv_heads=attention.kv_heads,
                head_dim=attention.head_dim,
                window=NO_WINDOW if attention.window is None else min(attention.window, NO_WINDOW),
                scale=attention.scale,
                softcap=attention.softcap or 0.0,
                cos=NO_ROTATION if rotary is None else rotary.cos.contiguous().numpy(),
                sin=NO_ROTATION if rotary is None else rotary.sin.contiguous().numpy(),
                interleaved=rotary is not None and rotary.interleaved,
                q_norm=_norm(attention.q_norm),
                k_norm=_norm(attention.k_norm),
            )

    def select_logit_rows(self, step: Step, x: Tensor, out: Tensor) -> None:
        with self._program() as program:
            program.select_logit_rows(_step(step), x.numpy(), out.numpy())

    def softcap(self, rows: Rows, x: Tensor, cap: float) -> None:
        with self._program() as program:
            program.softcap(*_rows(rows), x.numpy(), cap)

    def all_gather(
        self, rows: Rows, exchange: Exchange, buffer: Tensor, bounds: Sequence[int]
    ) -> None:
        if isinstance(exchange, SharedMemoryExchange):
            with self._program() as program:
                program.all_gather(*_rows(rows), exchange.native, buffer.numpy(), bounds)
        else:
            step = _own(rows.step, CpuStep)
            self._call_python(
                lambda: exchange.all_gather(buffer[: step.row_counts[rows.kind]], bounds)
            )

    def all_reduce(self, rows: Rows, exchange: Exchange, buffer: Tensor) -> None:
        if isinstance(exchange, SharedMemoryExchange):
            with self._program() as program:
                program.all_reduce(*_rows(rows), exchange.native, buffer.numpy())
        else:
            step = _own(rows.step, CpuStep)
            self._call_python(lambda: exchange.all_reduce(buffer[: step.row_counts[rows.kind]]))

    def record(self, step: Step, forward: Callable[[], None]) -> Callable[[], None]:
        if self._recording is not None:
            raise RuntimeError("these kernels are already recording")
        self._recording = _native.Program(self._device)
        try:
            forward()
            segments = [*self._segments, self._recording.run]
        finally:
            self._segments, self._recording = [], None

        def replay() -> None:
            for segment in segments:
                segment()

        return replay

    def sample(self, logits: Tensor, inputs: SamplingInputs) -> Samples:
        edits, masks = inputs.edits, inputs.masks
        arrays = self._device.sample(
            logits.numpy(),
            inputs.temperature,
            inputs.top_k,
            inputs.top_p,
            inputs.min_p,
            inputs.uniform,
            inputs.forced_ids,
            inputs.num_logprobs,
            edits and (edits.starts, edits.token_ids, edits.bias, edits.repetition, edits.penalty),
            masks and (masks.index, masks.bits),
        )
        return Samples(*arrays)
