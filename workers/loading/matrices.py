"""Reads pieces of a checkpoint's matrices, whether they are stored as floats or quantized."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor

from lockstep.kernels.extensions import BLOCK_ROWS, IntegerMatrix, MinifloatMatrix
from lockstep.kernels.integers import dequantize
from lockstep.kernels.minifloats import unpacked
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.projections import Indices, Piece, Projection
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.loading.integers import IntegerModule, stores_integers
from lockstep.workers.loading.minifloats import MinifloatModule, find_minifloats

Quantized = TypeVar("Quantized", IntegerMatrix, MinifloatMatrix)

_UNDECLARED = (
    "is quantized, but config.json has no quantization_config; --quantization awq or gptq reads "
    "it from that tool's own file"
)


def own_rows(rows: Tensor, piece: Piece) -> Tensor:
    """The piece's outputs, given a tensor's `piece.rows`."""
    if (scattered := piece.scattered) is None:
        return rows
    return rows.index_select(0, torch.from_numpy(scattered).to(rows.device))


def stacked(parts: Sequence[Quantized]) -> Quantized:
    """Matrices of one format, one below another."""
    if len(parts) == 1:
        return parts[0]
    each = [_by_output(part) for part in parts]
    joined: dict[str, Any] = {key: torch.cat([part[key] for part in each]) for key in each[0]}
    return replace(parts[0], **joined)


def _by_output(matrix: Quantized) -> dict[str, Any]:
    """The tensors that have a row for each output."""
    if isinstance(matrix, IntegerMatrix):
        return {"levels": matrix.levels, "scales": matrix.scales, "zeros": matrix.zeros}
    return {"codes": matrix.codes, "scales": matrix.scales, "factors": matrix.factors}


def _own_outputs(matrix: Quantized, piece: Piece) -> Quantized:
    own: dict[str, Any] = {key: own_rows(rows, piece) for key, rows in _by_output(matrix).items()}
    return replace(matrix, **own)


class MatrixReader:
    """Floats are converted to `dtype`, and integers are unpacked on `device`.

    What it gives on the host may map a file, so the caller copies it and lets it go.
    """

    def __init__(
        self, checkpoint: Checkpoint, arch: Architecture, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._checkpoint = checkpoint
        self._arch = arch
        self._dtype = dtype
        self._device = None if device.type == "cpu" else device
        # A module holds names and sizes alone, so keeping it keeps no file mapped.
        self._modules: dict[Projection, IntegerModule | MinifloatModule | None] = {}

    def module(self, source: Projection) -> IntegerModule | MinifloatModule | None:
        """The reader of a quantized matrix, or None for one of plain floats."""
        if source not in self._modules:
            found = find_minifloats(self._checkpoint, self._arch, source)
            self._modules[source] = found or self._find_integers(source)
        return self._modules[source]

    def storage(self, source: Projection) -> str | None:
        """How a matrix is quantized, in words. Only those that agree can be packed together."""
        if (module := self.module(source)) is None:
            return None
        if isinstance(module, IntegerModule):
            return "in integers"
        scope = f"{module.group_size} inputs" if module.group_size < source.inputs else "row"
        return f"in FP{module.scheme.bits} with a scale for each {scope}"

    def check_alike(self, sources: Sequence[Projection], what: str) -> None:
        """Refuse matrices that differ in their `storage`."""
        names = {self.storage(source): source.name for source in reversed(sources)}
        if len(names) > 1:
            odd, usual, *_ = sorted(names, key=lambda storage: storage or "")
            fault = f"is {odd or 'not quantized'}, but {names[usual]} is {usual}"
            raise self._checkpoint.error(names[odd], f"{fault}: {what} must be alike")

    def input_order(self, source: Projection) -> Indices | None:
        """A matrix's inputs by group, if act-order has scattered its groups."""
        module = self.module(source)
        return module.order() if isinstance(module, IntegerModule) else None

    def are_equal(self, first: Piece, second: Piece) -> bool:
        """Whether two matrices of floats, of one shape, hold the same values."""
        return all(map(torch.equal, self.float_blocks(first), self.float_blocks(second)))

    def as_floats(self, piece: Piece) -> Tensor:
        """On the host, as [outputs, inputs], however it is stored."""
        self.bias(piece)  # This checks the bias of zeros that GPTQ may have stored.
        if (module := self.module(piece.source)) is None:
            return self.floats(piece)
        if isinstance(module, IntegerModule):
            return dequantize(*self.integers([piece])).to("cpu", self._dtype)
        return unpacked(*self.minifloats([piece])).to(self._dtype)

    def floats(self, piece: Piece, inputs: range | None = None) -> Tensor:
        """A piece that is stored as floats, as [outputs, inputs]."""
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

    def float_blocks(self, piece: Piece) -> Iterator[Tensor]:
        """The same, `BLOCK_ROWS` outputs at a time."""
        for first in range(0, len(piece.outputs), BLOCK_ROWS):
            yield self.floats(Piece(piece.source, piece.outputs[first : first + BLOCK_ROWS]))

    def integers(self, pieces: Sequence[Piece]) -> list[IntegerMatrix]:
        """Pieces that read one input. Act-order follows that input, so it is the same in all."""
        parts: list[IntegerMatrix] = []
        for piece in pieces:
            module = self.module(piece.source)
            assert isinstance(module, IntegerModule)
            parts.append(_own_outputs(module.read(piece.rows), piece))
            own, first = parts[-1].order, parts[0].order
            if own is not first and (own is None or first is None or not own.equal(first)):
                fault = f"has a g_idx unlike that of {pieces[0].source.name}"
                raise self._checkpoint.error(module.name, f"{fault}, which is not supported")
        return parts

    def minifloats(self, pieces: Sequence[Piece]) -> list[MinifloatMatrix]:
        """Gated attention has a piece for each head, so a module's neighbours are read as one."""
        parts: list[MinifloatMatrix] = []
        for source, neighbours in groupby(pieces, lambda piece: piece.source):
            module, run = self.module(source), list(neighbours)
            assert isinstance(module, MinifloatModule)
            matrices = module.read([piece.rows for piece in run])
            parts += [_own_outputs(x, piece) for x, piece in zip(matrices, run, strict=True)]
        return parts

    def bias(self, piece: Piece) -> Tensor | None:
        source, name = piece.source, f"{piece.source.name}.bias"
        if source.stacked and source.has_bias:
            index, count = source.stacked
            shape, part = (count, source.outputs), (slice(index, index + 1), slice(None))
            biases = self._checkpoint.read(f"{source.name}_bias", shape, part, self._dtype)
            return own_rows(biases[0, piece.rows], piece)
        # AutoGPTQ gives every module a bias, of zeros where the model has none.
        if not (source.has_bias or (self._arch.integers and self._checkpoint.stores(name))):
            return None
        bias = self._checkpoint.read(name, (source.outputs,), (piece.rows,), self._dtype)
        if not source.has_bias and bias.any():
            raise self._checkpoint.error(name, "is not zero, yet config.json implies no bias")
        return own_rows(bias, piece) if source.has_bias else None

    def _find_integers(self, source: Projection) -> IntegerModule | None:
        checkpoint, name = self._checkpoint, source.name
        if not stores_integers(checkpoint, name):
            return None
        if form := self._arch.integers:
            shape = source.outputs, source.inputs
            return IntegerModule(checkpoint, form, name, *shape, self._device)
        misfit = "has scales, but no weight in FP8 or FP4 as its quantization_config says"
        raise checkpoint.error(name, misfit if self._arch.minifloats else _UNDECLARED)
