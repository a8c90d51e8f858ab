"""Packs pieces of a checkpoint's matrices for a back end, and counts what it has made."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.extensions import (
    BlockKernels,
    ExpertKernels,
    Experts,
    IntegerKernels,
    MinifloatKernels,
)
from lockstep.kernels.integers import GROUP_SIZE, quantize
from lockstep.kernels.interface import Activation, Kernels, Quantization, Weight
from lockstep.kernels.minifloats import some_inputs
from lockstep.protos.errors import StartupError
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.minifloats import SMALLEST_BLOCK
from lockstep.workers.architectures.projections import Indices, Piece, Projection
from lockstep.workers.architectures.shares import Bounds
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.loading.integers import IntegerModule
from lockstep.workers.loading.matrices import MatrixReader, stacked
from lockstep.workers.models.blocks.integer_shares import InputShare, share_inputs

T = TypeVar("T")

# A share of an integer matrix may take this many columns for each of its inputs. Act-order with
# groups of 128 on eight ranks takes up to 2.25.
_MOST_PADDED = 2.5


def require(kernels: Kernels, extension: type[T], feature: str) -> T:
    """The back end as one of `kernels.extensions`, or a refusal that names the feature."""
    if not isinstance(kernels, extension):
        raise StartupError(
            f"{feature} cannot run on this back end, {kernels.description}; "
            "--kernel-backend reference can, slowly"
        )
    return kernels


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
        self.matrices = MatrixReader(checkpoint, architecture, dtype, kernels.device)
        self._checkpoint = checkpoint
        self._kernels = kernels
        self._dtype = dtype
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
        matrices, sources = self.matrices, [*pieces, gate] if gate else pieces
        biases = [bias for piece in sources if (bias := matrices.bias(piece)) is not None]
        bias = torch.cat(biases) if biases and not (inputs and inputs.start) else None
        matrices.check_alike([piece.source for piece in sources], "matrices that are fused")
        if isinstance(module := matrices.module(pieces[0].source), IntegerModule):
            weight = self._pack_integers(sources, bias, activation, gate is not None, inputs)
        elif module:
            weight = self._pack_minifloats(sources, bias, activation, gate is not None, inputs)
        elif quantization and inputs and _cuts_a_group(inputs, pieces[0].source):
            weight = self._quantize_then_cut(pieces[0], bias, quantization, inputs)
        else:
            weight = self._kernels.pack(
                self._join(pieces, inputs),
                bias,
                activation=activation,
                gate=matrices.floats(gate) if gate else None,
                quantization=quantization,
            )
        return self._counted(weight)

    def can_split(
        self, source: Projection, inputs: Bounds, quantization: Quantization | None
    ) -> bool:
        """Whether each rank can hold its `inputs` with little padding. All ranks answer alike."""
        if isinstance(module := self.matrices.module(source), IntegerModule):
            group_size, order = module.group_size, module.order()
        elif module:
            by_row = module.scheme.bits == 8 and module.group_size >= source.inputs
            return by_row or not any(cut % SMALLEST_BLOCK for cut in inputs[:-1])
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
        matrices, kernels = self.matrices, self._kernels
        is_plain = matrices.bias(piece) is None and not matrices.storage(piece.source)
        if not (is_plain and isinstance(kernels, BlockKernels)):
            return self.pack([piece], quantization)
        blocks, shape = matrices.float_blocks(piece), (len(piece.outputs), piece.source.inputs)
        return self._counted(kernels.pack_blocks(blocks, shape, self._dtype, quantization))

    def pack_unrounded(self, source: Projection) -> Weight:
        """All of a small matrix. Floats that are not stored in `dtype` are packed as f32."""
        name, piece = f"{source.name}.weight", Piece(source, range(source.outputs))
        is_plain = self._checkpoint.stores(name) and not self.matrices.storage(source)
        if not is_plain or self._checkpoint.dtype_of(name) == self._dtype:
            return self.pack([piece], None)
        matrix = self.tensor(name, source.outputs, source.inputs)
        return self.pack_made(matrix, self.matrices.bias(piece))

    def pack_made(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        """A matrix that the caller has read or worked out, in the type that it has."""
        return self._counted(self._kernels.pack(matrix, bias))

    def pack_heads(self, kernels: ExpertKernels, matrices: Tensor) -> Experts:
        """Floats [heads, outputs, inputs], for `linear_by_head`."""
        heads = kernels.join_experts([self.pack_made(matrix, None) for matrix in matrices])
        self.resident.append(heads)
        return heads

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

    def _counted(self, weight: Weight) -> Weight:
        self.nbytes += weight.nbytes
        self.resident.append(weight)
        return weight

    def _join(self, pieces: Sequence[Piece], inputs: range | None) -> Tensor:
        if len(pieces) == 1:
            return self.matrices.floats(pieces[0], inputs)
        heights = [len(piece.outputs) for piece in pieces]
        width = len(inputs) if inputs else pieces[0].source.inputs
        size = sum(heights) * width
        if size > len(self._joined):
            self._joined = self._joined.new_empty(size)
        joined = self._joined[:size].view(-1, width)
        for piece, rows in zip(pieces, torch.split(joined, heights), strict=True):
            rows.copy_(self.matrices.floats(piece, inputs))
        return joined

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
            whole = quantize(self.matrices.floats(piece), quantization, self._kernels.device)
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
            parts = self.matrices.integers(pieces)
            gating = parts.pop() if gated else None
            matrix = stacked(parts)
            if inputs and len(inputs) < source.inputs:
                order = self.matrices.input_order(source)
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
        parts = self.matrices.minifloats(pieces)
        gating = parts.pop() if gated else None
        matrix = stacked(parts)
        if inputs and len(inputs) < matrix.inputs:
            matrix = some_inputs(matrix, inputs)
        return kernels.pack_minifloats(matrix, bias, activation=activation, gate=gating)
