"""Reads some outputs of a matrix in FP8 or FP4, in any stored layout, as a `MinifloatMatrix`.

The codes pass through as they are stored. Only their scales are rewritten.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.arithmetic import power
from lockstep.kernels.extensions import MinifloatMatrix
from lockstep.kernels.minifloats import GREATEST_SCALE, LEAST_SCALE, UNIT_SCALE
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.minifloats import BLOCK_FP8, FP8, MinifloatFormat, Scheme
from lockstep.workers.architectures.projections import Projection
from lockstep.workers.loading.checkpoint import Checkpoint, DummyCheckpoint

Array = NDArray[Any]

_E4M3 = torch.float8_e4m3fn
# Each tool leaves these as floats, whether or not its config lists them.
_NEVER_DUMMY = re.compile(r"\D*|.*\.(gate|router|router\.proj|shared_expert_gate)")
# By an E4M3 byte, the E5M3 byte of 128 times its value. That takes 448 to the top of the range.
_RAISED_E4M3 = np.array([0, 104, 112, 116, 120, 122, 124, 126, *range(128, 247)], np.uint8)


def find_minifloats(
    checkpoint: Checkpoint, architecture: Architecture, source: Projection
) -> "MinifloatModule | None":
    """The reader of a module, if it is in FP8 or FP4."""
    form = architecture.minifloats
    if isinstance(checkpoint, DummyCheckpoint):
        if form is None or _NEVER_DUMMY.fullmatch(source.name):
            return None
        spellings = [source.name]  # A config names its modules with any of their prefixes.
        for prefix in reversed(architecture.names.prefixes):
            spellings += [prefix + name for name in spellings]
        scheme = form.scheme_for(spellings)
        return DummyMinifloats(checkpoint, source, scheme) if scheme else None
    weight = source.name if source.stacked else f"{source.name}.weight"
    for codes in (f"{weight}_packed", f"{weight}_blocks", weight):
        if checkpoint.stores(codes) and checkpoint.dtype_of(codes) in (_E4M3, torch.uint8):
            if form is None:
                fault = "is in FP8 or FP4, but config.json has no quantization_config for that"
                raise checkpoint.error(codes, fault)
            return StoredMinifloats(checkpoint, form, source, weight, codes)
    return None


def _group_size(scheme: Scheme, inputs: int) -> int:
    size = scheme.block[1] if scheme.block else inputs
    return min(size, inputs) if scheme.bits == 8 else size


def _long_sides(shape: Sequence[int]) -> list[int]:
    """Tools differ in the sides of length 1 that they give to scales."""
    return [side for side in shape if side != 1]


class StoredMinifloats:
    """A linear module, or one expert of a tensor that stacks them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        form: MinifloatFormat,
        source: Projection,
        weight: str,
        codes: str,
    ) -> None:
        self._checkpoint, self._source = checkpoint, source
        self._weight, self._codes = weight, codes
        self._experts = source.stacked[1:] if source.stacked else ()
        self._expert = (slice(source.stacked[0], source.stacked[0] + 1),) if source.stacked else ()
        # DeepSeek's `_scale_inv` is the inverse of what it quantized by, so it multiplies too.
        endings = ["_scales"] if codes.endswith("_blocks") else ["_scale", "_scale_inv"]
        names = [weight + ending for ending in endings]
        self._scales = next(filter(checkpoint.stores, names), "")
        if not self._scales:
            raise checkpoint.error(" or ".join(names), "is missing")
        if source.transposed and not codes.endswith("_blocks"):
            raise checkpoint.error(codes, "is quantized and transposed, which is not supported")
        self.scheme, self._block_rows = self._fitting(form)
        self.group_size = _group_size(self.scheme, source.inputs)

    def _fitting(self, form: MinifloatFormat) -> tuple[Scheme, int]:
        """The scheme that gives the scales their shape, and the outputs that share a scale."""
        checkpoint, outputs, inputs = self._checkpoint, self._source.outputs, self._source.inputs
        bits = 8 if checkpoint.dtype_of(self._codes) == _E4M3 else 4
        schemes = list(dict.fromkeys(s for s, _ in form.schemes if s.bits == bits))
        if not schemes:
            fault = f"is in FP{bits}, which the quantization_config does not mention"
            raise checkpoint.error(self._codes, fault)
        if schemes == [FP8] and form.method == "fp8":
            schemes.append(BLOCK_FP8)  # This is the default of `transformers`.
        shape = checkpoint.shape_of(self._scales)
        # This comes first, since a flat matrix may have as many blocks as it has outputs.
        if bits == 8 and shape in ((*self._experts, outputs), (*self._experts, outputs, 1)):
            return FP8, 1

        def fits(rows: int, columns: int) -> bool:
            grid = (*self._experts, -(-outputs // rows), -(-inputs // columns))
            is_stacked = shape[: len(self._experts)] == self._experts
            return is_stacked and _long_sides(shape) == _long_sides(grid)

        found = [(s, s.block[0]) for s in schemes if s.block and fits(*s.block)]
        if len(found) > 1:
            raise checkpoint.error(self._scales, "fits two of the quantization_config's blocks")
        found += [(FP8, rows) for rows in (1, outputs) if bits == 8 and fits(rows, inputs)]
        if not found:
            fault = (
                f"has shape {list(shape)}, which no scheme of the quantization_config gives to a "
                f"matrix of {outputs} by {inputs}"
            )
            raise checkpoint.error(self._scales, fault)
        return found[0]

    def read(self, spans: Sequence[slice]) -> list[MinifloatMatrix]:
        """A matrix for each span of outputs. Their codes may map a file."""
        codes = [self._read_codes(rows) for rows in spans]
        grid, factor = self._read_grid(), self._factor()
        zeros = f"{self._weight}_zero_point"
        if self._checkpoint.stores(zeros) and self._whole(zeros).any():
            raise self._checkpoint.error(zeros, "is not zero, which is not supported for floats")
        # Each output gets its own row of scales, so that a share may begin anywhere in a block.
        blocks = np.arange(self._source.outputs) // self._block_rows
        pairs = zip(codes, spans, strict=True)
        return [self._matrix(own, grid[blocks[rows]], factor) for own, rows in pairs]

    def _matrix(self, codes: Array, scales: Array, factor: np.float32) -> MinifloatMatrix:
        factors = np.full(len(codes), factor, np.float32)
        if self.scheme.bits == 4:
            codes, scales, factors = self._in_e5m3(codes, scales, factors)
        elif self._checkpoint.dtype_of(self._scales) == _E4M3:
            raise self._checkpoint.error(self._scales, f"has the unsupported type {_E4M3}")
        elif scales.dtype == np.uint8:
            scales = np.ldexp(np.float32(1), scales.astype(np.int32) - 127)
        return MinifloatMatrix(
            codes=torch.from_numpy(np.ascontiguousarray(codes)),
            scales=torch.from_numpy(scales),
            factors=torch.from_numpy(factors),
            bits=self.scheme.bits,
            group_size=self.group_size,
        )

    def _array(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Array:
        """Bytes as they are, and any wider floats in f32."""
        dtype = self._checkpoint.dtype_of(name)
        if dtype in (_E4M3, torch.uint8):
            return self._checkpoint.read(name, shape, part, dtype).view(torch.uint8).numpy()
        return self._checkpoint.read(name, shape, part, torch.float32).numpy()

    def _whole(self, name: str) -> Array:
        """All that a tensor holds of this matrix, whatever its shape."""
        shape = self._checkpoint.shape_of(name)
        is_stacked = shape[: len(self._experts)] == self._experts
        return self._array(name, shape, self._expert if is_stacked else ())

    def _read_codes(self, rows: slice) -> Array:
        source = self._source
        if source.inputs * self.scheme.bits % 8:
            raise self._checkpoint.error(self._codes, "has an odd number of inputs")
        row: tuple[int, ...] = (source.inputs * self.scheme.bits // 8,)
        if self._codes.endswith("_blocks"):
            row = (-(-source.inputs // self.group_size), self.group_size // 2)
        shape = (*self._experts, source.outputs, *row)
        codes = self._array(self._codes, shape, (*self._expert, rows))
        return codes.reshape(-1, math.prod(row))[:, : source.inputs * self.scheme.bits // 8]

    def _read_grid(self) -> Array:
        """The scales, as [blocks of outputs, groups of inputs]."""
        grid = self._whole(self._scales).reshape(-1, -(-self._source.inputs // self.group_size))
        is_e8m0 = self._checkpoint.dtype_of(self._scales) == torch.uint8
        if is_e8m0 and grid.max() == 255:
            raise self._checkpoint.error(self._scales, "holds NaN or infinity")
        if not (is_e8m0 or grid.any()):
            raise self._checkpoint.error(self._scales, "is all zero")
        return grid

    def _factor(self) -> np.float32:
        """The scale of the whole tensor. ModelOpt's multiplies, and compressed-tensors' divides."""
        divides = self._codes.endswith("_packed")
        name = self._weight + ("_global_scale" if divides else "_scale_2")
        if not self._checkpoint.stores(name):
            if self.scheme.bits == 4 and self._checkpoint.dtype_of(self._scales) == _E4M3:
                raise self._checkpoint.error(name, "is missing")
            return np.float32(1)
        values = self._whole(name)
        if values.size != 1 or values.dtype != np.float32 or not values.item() > 2.0**-100:
            raise self._checkpoint.error(name, "must hold one positive number")
        value = np.float32(values.item())
        return np.float32(1) / value if divides else value

    def _in_e5m3(self, codes: Array, scales: Array, factors: Array) -> tuple[Array, Array, Array]:
        """E4M3 and E8M0 scales become one kind, so that FP4 needs one kernel."""
        dtype = self._checkpoint.dtype_of(self._scales)
        if dtype == _E4M3:
            if scales.max() > 127:
                raise self._checkpoint.error(self._scales, "holds a negative scale")
            scales, factors = _RAISED_E4M3[scales], factors / np.float32(128)
        elif dtype == torch.uint8:
            # A row's greatest scale becomes 2^15, unless that would make its factor subnormal.
            lift = np.minimum(GREATEST_SCALE // 8 - scales.max(1).astype(np.int16), 14)
            factors = np.ldexp(factors, (15 - 127 - lift).astype(np.int32))
            scales = (np.maximum(scales + lift[:, None], 0) << 3).astype(np.uint8)
        else:
            raise self._checkpoint.error(self._scales, f"has the unsupported type {dtype}")
        if scales.min() < LEAST_SCALE:
            # No scale is 0, so such a group's codes say that instead.
            kept = (scales >= LEAST_SCALE).repeat(self.group_size // 2, axis=1)
            codes, scales = codes * kept[:, : codes.shape[1]], np.maximum(scales, LEAST_SCALE)
        return codes, scales, factors


@dataclass(frozen=True)
class DummyMinifloats:
    """Random codes, under scales that give them about the size of other dummy weights."""

    checkpoint: Checkpoint
    source: Projection
    scheme: Scheme

    @property
    def group_size(self) -> int:
        return _group_size(self.scheme, self.source.inputs)

    def read(self, spans: Sequence[slice]) -> list[MinifloatMatrix]:
        return [self._matrix(rows) for rows in spans]

    def _matrix(self, rows: slice) -> MinifloatMatrix:
        source, bits = self.source, self.scheme.bits
        if source.inputs * bits % 8:
            raise self.checkpoint.error(source.name, "has an odd number of inputs")

        def draw(kind: str, width: int) -> Tensor:
            name, shape = f"{source.name}.{kind} {source.stacked}", (source.outputs, width)
            return self.checkpoint.read(name, shape, (rows, slice(None)), torch.uint8)

        codes = draw("codes", source.inputs * bits // 8)
        steps = draw("scales", -(-source.inputs // self.group_size)) & 7
        size = power(source.inputs, -0.5) / (16 if bits == 4 else 4)
        factors = torch.full((len(codes),), size, dtype=torch.float32)
        if bits == 4:
            return MinifloatMatrix(codes, steps + UNIT_SCALE, factors, 4, self.group_size)
        # Without the top bit of its exponent a code is below 2, and never NaN.
        scales = 1 + steps.float() / 8
        return MinifloatMatrix(codes & 0xBF, scales, factors, 8, self.group_size)


MinifloatModule = StoredMinifloats | DummyMinifloats
