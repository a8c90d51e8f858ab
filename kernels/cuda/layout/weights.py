"""Where matrices live: on the card, or up to `--cpu-offload-gb` in pinned host memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.levels import pack_levels
from lockstep.kernels.extensions import ClampedSwiglu, IntegerMatrix, MinifloatMatrix
from lockstep.kernels.interface import Activation
from lockstep.kernels.minifloats import UNIT_SCALE, codes_of

_SMALLEST_PIECE = 2**19  # values


@dataclass(frozen=True)
class Matrices:
    """Matrices of one shape, stacked by rows.

    With `scales` they hold an `IntegerMatrix`'s levels, and with `factors` too a
    `MinifloatMatrix`'s codes.
    """

    values: Tensor  # [matrices * rows, inputs], or for levels the words of `pack_levels`
    inputs: int
    bits: int = 0
    group_size: int = 0
    # [groups, matrices * rows, 2]: each group's scale and zero point, in the activations' type.
    # For FP8, f32 [groups, matrices * rows, 1], from -1 to 1. For FP4, uint8 [groups / 4, matrices
    # * rows, 4].
    scales: Tensor | None = None
    order: Tensor | None = None  # int32 [matrices, inputs]
    factors: Tensor | None = None  # f32 [matrices * rows]

    @property
    def tables(self) -> list[Tensor]:
        """All that it takes to read the `values`."""
        return [t for t in (self.scales, self.order, self.factors) if t is not None]

    @property
    def scale_words(self) -> Tensor | None:
        """`scales` with each scale and its zero point as one integer, the scale in its low half.

        Minifloats have no zero points, and their scales fill a word as they are.
        """
        if self.scales is None:
            return None
        if self.factors is not None:
            return self.scales.view(torch.int32)
        return self.scales.view(torch.int32 if self.scales.itemsize == 2 else torch.int64)


@dataclass(frozen=True)
class Groups:
    """Which rows of a product each of several matrices computes."""

    ids: Tensor  # int32 [rows, picks]: the matrix of each row of the product, or -1
    # int32 [matrices, rows]. Row `m` starts with the product's rows that have matrix `m`, in order.
    members: Tensor
    counts: Tensor  # int32 [matrices]: how many those are


@dataclass(eq=False)
class CudaWeight:
    """A matrix [rows, inputs]. A gated one has the gate's rows first, so one matmul does both."""

    shape: tuple[int, int]
    dtype: torch.dtype
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    quantized: Matrices | None = None  # It has all but the `values`, which are `matrix`.
    matrix: Tensor | None = None  # on the card, unless it is in `pieces`
    pieces: list[Tensor] = field(default_factory=list)
    is_table: bool = False
    clamp: ClampedSwiglu | None = None

    @property
    def matrix_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        rest = (self.bias, *(self.quantized.tables if self.quantized else ()))
        return self.matrix_bytes + sum(t.nbytes for t in rest if t is not None)


class WeightStore:
    """Offloads the first matrices that it is given, until `offload_bytes` are on the host."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, offload_bytes: int) -> None:
        self.offloaded_bytes = 0
        self._gpu = gpu
        self._dtype = dtype
        self._offload_bytes = offload_bytes
        self._weights: list[CudaWeight] = []

    def add(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None,
        gate: Tensor | None,
    ) -> CudaWeight:
        """Copy host tensors of any strides and type."""
        blocks = [weight] if gate is None else [gate, weight]
        return self._place(blocks, self._dtype, bias, activation, gate is not None)

    def add_integers(
        self,
        weight: IntegerMatrix,
        bias: Tensor | None,
        activation: Activation | None,
        gate: IntegerMatrix | None,
    ) -> CudaWeight:
        """Pack levels into `bits` bits each, on the card. Their scales always stay on the card."""
        device, blocks = self._gpu.device, [weight] if gate is None else [gate, weight]
        words = [pack_levels(block.levels.to(device), weight.bits) for block in blocks]
        packed = self._place(words, torch.int32, bias, activation, gate is not None)
        scales = torch.cat(
            [torch.stack([b.scales.to(device), b.zeros.to(device)], 2) for b in blocks]
        )
        packed.quantized = Matrices(
            values=torch.empty(0),
            inputs=weight.levels.shape[1],
            bits=weight.bits,
            group_size=weight.group_size,
            scales=scales.to(self._dtype).transpose(0, 1).contiguous(),
            order=None if weight.order is None else weight.order[None].to(device, copy=True),
        )
        return packed

    def add_minifloats(
        self,
        weight: MinifloatMatrix,
        bias: Tensor | None,
        activation: Activation | None,
        gate: MinifloatMatrix | None,
    ) -> CudaWeight:
        """Codes lie as integers' levels do."""
        device, blocks = self._gpu.device, [weight] if gate is None else [gate, weight]
        codes = (codes_of(replace(block, codes=block.codes.to(device))) for block in blocks)
        words = [pack_levels(own, weight.bits) for own in codes]
        packed = self._place(words, torch.int32, bias, activation, gate is not None)
        scales = torch.cat([block.scales.to(device) for block in blocks])
        factors = torch.cat([block.factors.to(device) for block in blocks])
        if weight.bits == 8:
            # Kernels round scales to 16 bits, but not factors. So a row's only scale stays exact.
            largest = scales.abs().amax(1).clamp(min=torch.finfo(torch.float32).tiny)
            scales, factors = (scales / largest.unsqueeze(1)).unsqueeze(2), factors * largest
        else:
            scales = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4), value=UNIT_SCALE)
            scales = scales.view(len(scales), scales.shape[1] // 4, 4)
        packed.quantized = Matrices(
            values=torch.empty(0),
            inputs=weight.inputs,
            bits=weight.bits,
            group_size=weight.group_size,
            scales=scales.transpose(0, 1).contiguous(),
            factors=factors,
        )
        return packed

    def join(self, weights: Sequence[CudaWeight]) -> CudaWeight:
        """Stack weights of one kind by rows, and empty them."""
        first, blocks = weights[0], [self.fetch(weight) for weight in weights]
        parts = [weight.quantized for weight in weights if weight.quantized]
        biases = [weight.bias for weight in weights if weight.bias is not None]
        for weight in weights:
            weight.bias = None
            self.offloaded_bytes -= sum(piece.nbytes for piece in weight.pieces)
            weight.matrix, weight.pieces, weight.quantized = None, [], None
        joined = self._place(blocks, first.dtype, None, first.activation, first.gated)
        joined.bias = torch.cat(biases) if biases else None
        if parts:
            order = None
            if given := [part.order for part in parts if part.order is not None]:
                plain = torch.arange(given[0].numel(), dtype=torch.int32, device=given[0].device)
                order = torch.cat([plain[None] if p.order is None else p.order for p in parts])
            factors = [part.factors for part in parts if part.factors is not None]
            joined.quantized = replace(
                parts[0],
                scales=torch.cat([part.scales for part in parts if part.scales is not None], 1),
                order=order,
                factors=torch.cat(factors) if factors else None,
            )
        return joined

    def _place(
        self,
        blocks: list[Tensor],
        dtype: torch.dtype,
        bias: Tensor | None,
        activation: Activation | None,
        gated: bool,
    ) -> CudaWeight:
        device, (rows, inputs) = self._gpu.device, blocks[0].shape
        if bias is not None:
            bias = bias.roll(rows) if gated else bias  # The gate's comes first, as its rows do.
            bias = bias.to(device, self._dtype, copy=True).contiguous()
        packed = CudaWeight((len(blocks) * rows, inputs), dtype, bias, activation, gated)
        if self._has_room_on_host():
            self._offload(packed, torch.cat(blocks))
        else:
            packed.matrix = torch.empty(packed.shape, dtype=dtype, device=device)
            for block, target in zip(blocks, packed.matrix.chunk(len(blocks)), strict=True):
                target.copy_(block)
        if self._offload_bytes:
            self._weights.append(packed)
        return packed

    def matrices(self, weight: CudaWeight) -> Matrices:
        """`fetch`, with all that it takes to read the result."""
        if weight.quantized is None:
            return Matrices(self.fetch(weight), weight.shape[1])
        return replace(weight.quantized, values=self.fetch(weight))

    def fetch(self, weight: CudaWeight) -> Tensor:
        """The matrix on the card. An offloaded one is a temporary, whose copy is only queued."""
        if weight.matrix is not None:
            return weight.matrix
        matrix = torch.empty(weight.shape, dtype=weight.dtype, device=self._gpu.device)
        targets = matrix.view(-1).split_with_sizes([len(piece) for piece in weight.pieces])
        for target, piece in zip(targets, weight.pieces, strict=True):
            target.copy_(piece, non_blocking=True)
        return matrix

    def table(self, weight: CudaWeight) -> Matrices:
        """A matrix to look rows up in. Streaming it whole for a few rows would be a waste.

        So the first call, which comes before any capture, trades its place with other matrices.
        """
        weight.is_table = True
        if weight.matrix is None:
            self.offloaded_bytes -= weight.matrix_bytes
            for other in self._weights:
                if other.matrix is not None and not other.is_table and self._has_room_on_host():
                    self._offload(other, other.matrix)
            weight.matrix, weight.pieces = self.fetch(weight), []
        return self.matrices(weight)

    def _has_room_on_host(self) -> bool:
        return self.offloaded_bytes < self._offload_bytes

    def _offload(self, weight: CudaWeight, matrix: Tensor) -> None:
        # torch rounds pinned blocks up to a power of two. Pieces of those sizes waste nothing.
        rest = matrix.reshape(-1)
        while size := len(rest):
            if size > _SMALLEST_PIECE:
                size = 1 << (size.bit_length() - 1)
            weight.pieces.append(self._gpu.pinned(size, weight.dtype).copy_(rest[:size]))
            rest = rest[size:]
        weight.matrix = None
        self.offloaded_bytes += weight.matrix_bytes
