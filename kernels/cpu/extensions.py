"""Ready-made quantized weights, tables in blocks, experts and adapters on the CPU."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.cpu import _native
from lockstep.kernels.cpu.arguments import (
    aligned_array,
    native_activation,
    native_bias,
    native_format,
    native_quantization,
    native_rows,
    own,
    raw_array,
)
from lockstep.kernels.cpu.recorder import Recorder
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
from lockstep.kernels.interface import Activation, Quantization, Rows, Weight


class CpuAdapters:
    """Slots for low-rank updates of one matrix."""

    def __init__(self, native: _native.Adapters) -> None:
        self.native = native

    def load(self, slot: int, update: tuple[Tensor, Tensor] | None) -> None:
        if update is None:
            self.native.clear(slot)
        else:
            self.native.load(slot, update[0].numpy(), update[1].numpy())


def _arrays(matrix: IntegerMatrix) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    return matrix.levels.numpy(), aligned_array(matrix.scales), aligned_array(matrix.zeros)


def _codes(matrix: MinifloatMatrix) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    return matrix.codes.numpy(), aligned_array(matrix.scales), aligned_array(matrix.factors)


def _same_scheme(a: IntegerMatrix, b: IntegerMatrix) -> bool:
    if (a.bits, a.group_size) != (b.bits, b.group_size):
        return False
    if a.order is None or b.order is None:
        return a.order is b.order
    return torch.equal(a.order, b.order)


class CpuExtensions:
    """The part of `CpuKernels` that implements kernels/extensions.py."""

    def __init__(self, device: _native.Device) -> None:
        self._device = device
        self._recorder = Recorder(device)

    def pack_integers(
        self,
        weight: IntegerMatrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: IntegerMatrix | None = None,
    ) -> _native.Weight:
        if gate is not None and not _same_scheme(weight, gate):
            raise ValueError("a gate must have the bits, group_size and order of its weight")
        return _native.pack_integers(
            self._device,
            _arrays(weight),
            None if gate is None else _arrays(gate),
            native_bias(bias),
            native_activation(activation),
            weight.bits,
            weight.group_size,
            None if weight.order is None else aligned_array(weight.order),
        )

    def pack_minifloats(
        self,
        weight: MinifloatMatrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: MinifloatMatrix | None = None,
    ) -> _native.Weight:
        if gate is not None and (gate.bits, gate.group_size) != (weight.bits, weight.group_size):
            raise ValueError("a gate must have the bits and group_size of its weight")
        return _native.pack_minifloats(
            self._device,
            _codes(weight),
            None if gate is None else _codes(gate),
            native_bias(bias),
            native_activation(activation),
            weight.bits,
            weight.group_size,
        )

    def pack_blocks(
        self,
        blocks: Iterable[Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
        quantization: Quantization | None,
    ) -> _native.Weight:
        def checked(block: Tensor) -> NDArray[Any]:
            if block.dtype != dtype:
                raise ValueError(f"a block must be {dtype}, not {block.dtype}")
            return raw_array(block)

        formats = native_format(dtype, "a weight"), native_quantization(quantization)
        return _native.pack_blocks(self._device, map(checked, blocks), *shape, *formats)

    def new_routes(self, capacity: int, experts: int, picks: int) -> _native.Routes:
        return _native.Routes(self._device, capacity, experts, picks)

    def join_experts(
        self, weights: Sequence[Weight], clamp: ClampedSwiglu | None = None
    ) -> _native.Experts:
        return _native.Experts([own(w, _native.Weight) for w in weights], *(clamp or (0.0, 0.0)))

    def route(self, rows: Rows, scores: Tensor, routes: Routes, routing: Routing) -> None:
        with self._recorder.program() as program:
            program.route(
                *native_rows(rows),
                scores.numpy(),
                own(routes, _native.Routes),
                routing.renormalize,
                native_bias(routing.bias),
                routing.groups,
                routing.kept_groups,
                native_bias(routing.scales),
            )

    def expand(self, rows: Rows, x: Tensor, routes: Routes, experts: Experts, out: Tensor) -> None:
        with self._recorder.program() as program:
            through = own(routes, _native.Routes), own(experts, _native.Experts)
            program.expand(*native_rows(rows), x.numpy(), *through, out.numpy())

    def combine(
        self,
        rows: Rows,
        x: Tensor,
        routes: Routes,
        experts: Experts,
        out: Tensor,
        shared: SharedOutput | None = None,
    ) -> None:
        values, gate = (None if t is None else t.numpy() for t in shared or (None, None))
        with self._recorder.program() as program:
            through = own(routes, _native.Routes), own(experts, _native.Experts)
            program.combine(*native_rows(rows), x.numpy(), *through, out.numpy(), values, gate)

    def linear_by_head(
        self, rows: Rows, x: Tensor, heads: Experts, out: Tensor, kept: int = 0
    ) -> None:
        with self._recorder.program() as program:
            matrices = own(heads, _native.Experts)
            program.linear_by_head(*native_rows(rows), x.numpy(), matrices, out.numpy(), kept)

    def new_adapters(self, slots: int, max_rank: int, outputs: int, inputs: int) -> CpuAdapters:
        return CpuAdapters(_native.Adapters(self._device, slots, max_rank, outputs, inputs))

    def adapt(self, rows: Rows, x: Tensor, adapters: Adapters, out: Tensor) -> None:
        with self._recorder.program() as program:
            slots = own(adapters, CpuAdapters).native
            program.adapt(*native_rows(rows), x.numpy(), slots, out.numpy())

    def activate(
        self, rows: Rows, x: Tensor, activation: Activation, out: Tensor, gate: Tensor | None = None
    ) -> None:
        with self._recorder.program() as program:
            kind, gating = native_activation(activation), None if gate is None else gate.numpy()
            program.activate(*native_rows(rows), x.numpy(), kind, out.numpy(), gating)
