"""Where matrices live: on the card, or up to `--cpu-offload-gb` in pinned host memory."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.kernels.cuda.gpu import Gpu
from lockstep.kernels.interface import Activation

_SMALLEST_PIECE = 2**19  # values


@dataclass(eq=False)
class CudaWeight:
    """A matrix [rows, inputs]. A gated one has the gate's rows first, so one matmul does both."""

    shape: tuple[int, int]
    dtype: torch.dtype
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    matrix: Tensor | None = None  # on the card, unless it is in `pieces`
    pieces: list[Tensor] = field(default_factory=list)
    is_table: bool = False

    @property
    def matrix_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.matrix_bytes + (0 if self.bias is None else self.bias.nbytes)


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
        device, blocks = self._gpu.device, [weight] if gate is None else [gate, weight]
        rows, inputs = weight.shape
        if bias is not None:
            bias = bias.to(device, self._dtype, copy=True).contiguous()
        shape = (len(blocks) * rows, inputs)
        packed = CudaWeight(shape, self._dtype, bias, activation, gate is not None)
        if self._has_room_on_host():
            self._offload(packed, torch.cat(blocks))
        else:
            packed.matrix = torch.empty(shape, dtype=self._dtype, device=device)
            for block, target in zip(blocks, packed.matrix.chunk(len(blocks)), strict=True):
                target.copy_(block)
        if self._offload_bytes:
            self._weights.append(packed)
        return packed

    def fetch(self, weight: CudaWeight) -> Tensor:
        """The matrix on the card. An offloaded one is a temporary, whose copy is only queued."""
        if weight.matrix is not None:
            return weight.matrix
        matrix = torch.empty(weight.shape, dtype=self._dtype, device=self._gpu.device)
        targets = matrix.view(-1).split_with_sizes([len(piece) for piece in weight.pieces])
        for target, piece in zip(targets, weight.pieces, strict=True):
            target.copy_(piece, non_blocking=True)
        return matrix

    def table(self, weight: CudaWeight) -> Tensor:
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
        return weight.matrix

    def _has_room_on_host(self) -> bool:
        return self.offloaded_bytes < self._offload_bytes

    def _offload(self, weight: CudaWeight, matrix: Tensor) -> None:
        # torch rounds pinned blocks up to a power of two. Pieces of those sizes waste nothing.
        rest = matrix.reshape(-1)
        while size := len(rest):
            if size > _SMALLEST_PIECE:
                size = 1 << (size.bit_length() - 1)
            weight.pieces.append(self._gpu.pinned(size, self._dtype).copy_(rest[:size]))
            rest = rest[size:]
        weight.matrix = None
        self.offloaded_bytes += weight.matrix_bytes
