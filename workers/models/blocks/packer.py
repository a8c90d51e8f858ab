"""Reads pieces of a checkpoint's matrices, and packs them for a back end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.extensions import (
    BLOCK_ROWS,
    BlockKernels,
    ExpertKernels,
    Experts,
    IntegerKernels,
    IntegerMatrix,
    MinifloatKernels,
    MinifloatMatrix,
)
from lockstep.kernels.integers import GROUP_SIZE, dequantize, quantize
from lockstep.kernels.interface import Activation, Kernels, Quantization, Weight
from lockstep.kernels.minifloats import some_inputs, unpacked
from lockstep.protos.errors import StartupError
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.minifloats import SMALLEST_BLOCK
from lockstep.workers.architectures.projections import Indices, Piece, Projection
from lockstep.workers.architectures.shares import Bounds
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.loading.integers import IntegerModule, stores_integers
from lockstep.workers.loading.minifloats import MinifloatModule, find_minifloats
from lockstep.workers.models.blocks.integer_shares import InputShare, share_inputs

T = TypeVar("T")
Quantized = TypeVar("Quantized", IntegerMatrix, MinifloatMatrix)

# A share of an integer matrix may take this many columns for each of its inputs. Act-order with
# groups of 128 on eight ranks takes up to 2.25.
_MOST_PADDED = 2.5

_UNDECLARED = (
    "is quantized, but config.json has no quantization_config; --quantization awq or gptq reads "
    "it from that tool's own file"
)


def require(kernels: Kernels, extension: type[T], feature: str) -> T:
    """The back end as one of `kernels.extensions`, or a refusal that names the feature."""
    if not isinstance(kernels, extension):
        raise StartupError(
            f"{feature} cannot run on this back end, {kernels.description}; "
            "--kernel-backend reference can, slowly"
        )
    return kernels


def own_rows(rows: Tensor, piece: Piece) -> Tensor:
    """The piece's outputs, given a tensor's `piece.rows`."""
    if (scattered := piece.scattered) is None:
        return rows
    return rows.index_select(0, torch.from_numpy(scattered).to(rows.device))


def _by_output(matrix: Quantized) -> dict[str, Any]:
    """The tensors that have a row for each output."""
    if isinstance(matrix, IntegerMatrix):
        return {"levels": matrix.levels, "scales": matrix.scales, "zeros": matrix.zeros}
    return {"codes": matrix.codes, "scales": matrix.scales, "factors": matrix.factors}


def _own_outputs(matrix: Quantized, piece: Piece) -> Quantized:
    own: dict[str, Any] = {key: own_rows(rows, piece) for key, rows in _by_output(matrix).items()}
    return replace(matrix, **own)


def _stacked(parts: Sequence[Quantized]) -> Quantized:
    if len(parts) == 1:
        return parts[0]
    each = [_by_output(part) for part in parts]
    joined: dict[str, Any] = {key: torch.cat([part[key] for part in each]) for key in each[0]}
    return replace(parts[0], **joined)


def _cuts_a_group(inputs: range, source: Projection) -> bool:
    """Whether quantizing these inputs alone would make other groups than the whole matrix has."""
    return any(end % GROUP_SIZE and end < source.inputs for end in (inputs.start, inputs.stop))


def _share(source: Projection, inputs: range, group_size: int, order: Indices | None) -> InputShare:
    """Inputs that are renumbered to follow the matrix's `order` are in its columns' order."""
    if order is None or source.input_order is not None:
        return share_inputs(np.arange(inputs.start, inputs.stop), group_size)
    return share_inputs(order.argsort()[inputs.start : inputs.stop], group_size)


class Packer:
    """Floats are converted to `dtype`. Matrices that are stored quantized stay so."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        architecture: Architecture,
    ) -> None:
        self.nbytes = 0
        self.resident: list[object] = []  # every weight and tensor that it has made
        self._checkpoint = checkpoint
        self._kernels = kernels
        self._dtype = dtype
        self._arch = architecture
        self._integers = architecture.integers
        # Every layer's pieces are joined here. The allocator would keep freed temporaries.
        self._joined = torch.empty(0, dtype=dtype)

    def pack(
        self,
        pieces: Sequence[Piece],
        quantization: Quantization | None,
        *,
        activation: Activation | None = None,
        gate: Piece | None = None,
        inputs: range | None = None,
    ) -> Weight:
        """The pieces one below another, or some `inputs` of one. The first share has the bias."""
        sources = [*pieces, gate] if gate else pieces
        biases = [bias for piece in sources if (bias := self._bias(piece)) is not None]
        bias = torch.cat(biases) if biases and not (inputs and inputs.start) else None
        self.check_alike([piece.source for piece in sources], "matrices that are fused")
        if self._minifloats(pieces[0].source):
            weight = self._pack_minifloats(sources, bias, activation, gate is not None, inputs)
        elif self._is_integer(pieces[0].source):
            weight = self._pack_integers(sources, bias, activation, gate is not None, inputs)
        elif quantization and inputs and _cuts_a_group(inputs, pieces[0].source):
            weight = self._quantize_then_cut(pieces[0], bias, quantization, inputs)
        else:
            weight = self._kernels.pack(
                self._join(pieces, inputs),
                bias,
                activation=activation,
                gate=self._matrix(gate) if gate else None,
                quantization=quantization,
            )
        self.nbytes += weight.nbytes
        self.resident.append(weight)
        return weight

    def storage(self, source: Projection) -> str | None:
        """How a matrix is quantized, in words. Only those that agree can be packed together."""
        if module := self._minifloats(source):
            scope = f"{module.group_size} inputs" if module.group_size < source.inputs else "row"
            return f"in FP{module.scheme.bits} with a scale for each {scope}"
        return "in integers" if self._is_integer(source) else None

    def check_alike(self, sources: Sequence[Projection], what: str) -> None:
        """Refuse matrices that differ in their `storage`."""
        names = {self.storage(source): source.name for source in reversed(sources)}
        if len(names) > 1:
            odd, usual, *_ = sorted(names, key=lambda storage: storage or "")
            fault = f"is {odd or 'not quantized'}, but {names[usual]} is {usual}"
            raise self._checkpoint.error(names[odd], f"{fault}: {what} must be alike")

    def input_order(self, source: Projection) -> Indices | None:
        """A matrix's inputs by group, if act-order has scattered its groups."""
        return self._module(source).order() if self._is_integer(source) else None

    def can_split(
        self, source: Projection, inputs: Bounds, quantization: Quantization | None
    ) -> bool:
        """Whether each rank can hold its `inputs` with little padding. All ranks answer alike."""
        if module := self._minifloats(source):
            by_row = module.scheme.bits == 8 and module.group_size >= source.inputs
            return by_row or not any(cut % SMALLEST_BLOCK for cut in inputs[:-1])
        if self._is_integer(source):
            group_size, order = self._module(source).group_size, self.input_order(source)
        elif quantization:
            group_size, order = GROUP_SIZE, None
        else:
            return True
        return len(inputs) == 2 or all(
            len(_share(source, range(start, stop), group_size, order).columns)
            <= _MOST_PADDED * (stop - start)
            for start, stop in pairwise(inputs)
        )

    def pack_table(self, piece: Piece, quantization: Quantization | None) -> Weight:
        """An embedding or a head, whose floats can outweigh all of a small packed model."""
        source, kernels = piece.source, self._kernels
        is_plain = self._bias(piece) is None and not self.storage(source)
        if not (is_plain and isinstance(kernels, BlockKernels)):
            return self.pack([piece], quantization)
        shape = len(piece.outputs), source.inputs
        weight = kernels.pack_blocks(self._blocks(piece), shape, self._dtype, quantization)
        self.nbytes += weight.nbytes
        self.resident.append(weight)
        return weight

    def pack_unrounded(self, source: Projection) -> Weight:
        """All of a small matrix. Floats that are not stored in `dtype` are packed as f32."""
        name, piece = f"{source.name}.weight", Piece(source, range(source.outputs))
        is_plain = self._checkpoint.stores(name) and not self.storage(source)
        if not is_plain or self._checkpoint.dtype_of(name) == self._dtype:
            return self.pack([piece], None)
        matrix = self.tensor(name, source.outputs, source.inputs)
        return self.pack_made(matrix, self._bias(piece))

    def pack_made(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        """A matrix that the caller has read or worked out, in the type that it has."""
        weight = self._kernels.pack(matrix, bias)
        self.nbytes += weight.nbytes
        self.resident.append(weight)
        return weight

    def pack_heads(self, kernels: ExpertKernels, matrices: Tensor) -> Experts:
        """Floats [heads, outputs, inputs], for `linear_by_head`."""
        weights = [self._kernels.pack(matrix) for matrix in matrices]
        self.nbytes += sum(weight.nbytes for weight in weights)
        heads = kernels.join_experts(weights)
        self.resident += [*weights, heads]
        return heads

    def are_equal(self, first: Piece, second: Piece) -> bool:
        """Whether two matrices of floats, of one shape, hold the same values."""
        return all(map(torch.equal, self._blocks(first), self._blocks(second)))

    def matrix(self, piece: Piece) -> Tensor:
        """Floats on the host, as [outputs, inputs], however they are stored. It may map a file."""
        self._bias(piece)  # This checks the bias of zeros that GPTQ may have stored.
        if module := self._minifloats(piece.source):
            return unpacked(_own_outputs(module.read(piece.rows), piece)).to(self._dtype)
        if self._is_integer(piece.source):
            return dequantize(*self._read_alike([piece])).to("cpu", self._dtype)
        return self._matrix(piece)

    def _blocks(self, piece: Piece) -> Iterator[Tensor]:
        for first in range(0, len(piece.outputs), BLOCK_ROWS):
            yield self._matrix(Piece(piece.source, piece.outputs[first : first + BLOCK_ROWS]))

    def _matrix(self, piece: Piece, inputs: range | None = None) -> Tensor:
        """Floats, as [outputs, inputs]."""
        source, read = piece.source, self._checkpoint.read
        part = (piece.rows, slice(inputs.start, inputs.stop) if inputs else slice(None))
        shape = (source.outputs, source.inputs)
        if source.transposed:
            shape, part = shape[::-1], part[::-1]
        if source.stacked:
            index, count = source.stacked
            own = slice(index, index + 1)
            rows = read(source.name, (count, *shape), (own, *part), self._dtype)[0]
        else:
            rows = read(f"{source.name}.weight", shape, part, self._dtype)
        rows = rows.T if source.transposed else rows
        return own_rows(rows, piece)

    def vector(self, name: str, width: int) -> Tensor:
        """In f32, on the device."""
        return self.keep(self.tensor(name, width))

    def tensor(self, name: str, *shape: int) -> Tensor:
        """All of a small tensor, in f32 on the host. It may map a file: `keep` what is needed."""
        return self._checkpoint.read(name, shape, (slice(None),) * len(shape), torch.float32)

    def keep(self, tensor: Tensor) -> Tensor:
        """A contiguous copy on the device, which counts among the weights."""
        self.nbytes += tensor.nbytes
        tensor = tensor.contiguous().to(self._kernels.device, copy=True)
        self.resident.append(tensor)
        return tensor

    def _join(self, pieces: Sequence[Piece], inputs: range | None) -> Tensor:
        if len(pieces) == 1:
            return self._matrix(pieces[0], inputs)
        heights = [len(piece.outputs) for piece in pieces]
        width = len(inputs) if inputs else pieces[0].source.inputs
        size = sum(heights) * width
        if size > len(self._joined):
            self._joined = self._joined.new_empty(size)
        joined = self._joined[:size].view(-1, width)
        for piece, rows in zip(pieces, torch.split(joined, heights), strict=True):
            rows.copy_(self._matrix(piece, inputs))
        return joined

    def _bias(self, piece: Piece) -> Tensor | None:
        source, name = piece.source, f"{piece.source.name}.bias"
        if source.stacked and source.has_bias:
            index, count = source.stacked
            shape, part = (count, source.outputs), (slice(index, index + 1), slice(None))
            biases = self._checkpoint.read(f"{source.name}_bias", shape, part, self._dtype)
            return own_rows(biases[0, piece.rows], piece)
        # AutoGPTQ gives every module a bias, of zeros where the model has none.
        if not (source.has_bias or (self._integers and self._checkpoint.stores(name))):
            return None
        bias = self._checkpoint.read(name, (source.outputs,), (piece.rows,), self._dtype)
        if not source.has_bias and bias.any():
            raise self._checkpoint.error(name, "is not zero, yet config.json implies no bias")
        return own_rows(bias, piece) if source.has_bias else None

    def _is_integer(self, source: Projection) -> bool:
        quantized = stores_integers(self._checkpoint, source.name) and not self._minifloats(source)
        if quantized and self._arch.minifloats and not self._integers:
            fault = "has scales, but no weight in FP8 or FP4 as its quantization_config says"
            raise self._checkpoint.error(source.name, fault)
        if quantized and not self._integers:
            raise self._checkpoint.error(source.name, _UNDECLARED)
        return quantized

    def _minifloats(self, source: Projection) -> MinifloatModule | None:
        return find_minifloats(self._checkpoint, self._arch, source)

    def _module(self, source: Projection) -> IntegerModule:
        assert self._integers
        device = None if self._kernels.device.type == "cpu" else self._kernels.device
        return IntegerModule(
            self._checkpoint, self._integers, source.name, source.outputs, source.inputs, device
        )

    @contextmanager
    def _unpacking(self, source: Projection) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"{self._kernels.device} has no room to unpack {source.name}. "
                "Raise --tensor-parallel-size or --cpu-offload-gb."
            ) from error

    def _quantize_then_cut(
        self, piece: Piece, bias: Tensor | None, quantization: Quantization, inputs: range
    ) -> Weight:
        """A group that two ranks divide gets the levels that it has on a lone rank."""
        kernels = require(self._kernels, IntegerKernels, "--quantization")  # type: ignore[type-abstract]
        with self._unpacking(piece.source):
            whole = quantize(self._matrix(piece), quantization, self._kernels.device)
            matrix = _share(piece.source, inputs, whole.group_size, None).of(whole)
        return kernels.pack_integers(matrix, bias)

    def _pack_integers(
        self,
        pieces: Sequence[Piece],
        bias: Tensor | None,
        activation: Activation | None,
        gated: bool,
        inputs: range | None,
    ) -> Weight:
        """Any gate is the last of the pieces."""
        assert self._integers
        feature = f"a checkpoint quantized with {self._integers.method}"
        kernels = require(self._kernels, IntegerKernels, feature)  # type: ignore[type-abstract]
        source = pieces[0].source
        with self._unpacking(source):
            parts = self._read_alike(pieces)
            gating = parts.pop() if gated else None
            matrix = _stacked(parts)
            if inputs and len(inputs) < source.inputs:
                order = self.input_order(source)
                matrix = _share(source, inputs, matrix.group_size, order).of(matrix)
            elif source.input_order is not None:
                matrix = replace(matrix, order=None)
        return kernels.pack_integers(matrix, bias, activation=activation, gate=gating)

    def _pack_minifloats(
        self,
        pieces: Sequence[Piece],
        bias: Tensor | None,
        activation: Activation | None,
        gated: bool,
        inputs: range | None,
    ) -> Weight:
        """Any gate is the last of the pieces. Every output brings its own scales."""
        kernels = require(self._kernels, MinifloatKernels, "a checkpoint in FP8 or FP4")  # type: ignore[type-abstract]
        parts = []
        for piece in pieces:
            module = self._minifloats(piece.source)
            assert module
            parts.append(_own_outputs(module.read(piece.rows), piece))
        gating = parts.pop() if gated else None
        matrix = _stacked(parts)
        if inputs and len(inputs) < matrix.inputs:
            matrix = some_inputs(matrix, inputs)
        return kernels.pack_minifloats(matrix, bias, activation=activation, gate=gating)

    def _read_alike(self, pieces: Sequence[Piece]) -> list[IntegerMatrix]:
        """Matrices that read one input. Act-order follows that input, so it is the same in all."""
        parts: list[IntegerMatrix] = []
        for piece in pieces:
            source = piece.source
            parts.append(_own_outputs(self._module(source).read(piece.rows), piece))
            own, first = parts[-1].order, parts[0].order
            if own is not first and (own is None or first is None or not own.equal(first)):
                fault = (
                    f"has a g_idx unlike that of {pieces[0].source.name}, which is not supported"
                )
                raise self._checkpoint.error(source.name, fault)
        return parts
