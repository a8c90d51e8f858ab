"""Makes a tower's layers from the decoder's parts, with the few things that only towers need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise

import numpy as np
from torch import Tensor

from lockstep.kernels.interface import Norm, Rotary, Rows
from lockstep.kernels.pictures import PictureKernels
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.projections import Indices, Piece, Projection
from lockstep.workers.architectures.rope import Rope
from lockstep.workers.architectures.shares import Bounds
from lockstep.workers.architectures.towers.layout import TowerLayout
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.models.blocks.layers import Linear, Rank, SideBySide
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.blocks.packer import Packer, require

_Range = tuple[float, float]


@dataclass(frozen=True)
class _ClippedProduct:
    """A product whose inputs are clamped to one range, and each piece's outputs to its own."""

    kernels: PictureKernels
    inputs: _Range
    clamped: Tensor
    product: Linear
    outputs: Sequence[tuple[slice, _Range]]

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        self.kernels.clamp(rows, x, *self.inputs, self.clamped)
        self.product(rows, self.clamped, out)
        for columns, (low, high) in self.outputs:
            self.kernels.clamp(rows, out[:, columns], low, high, out[:, columns])


class TowerMaker(PartMaker):
    """Its matrices are never quantized at load, and take no adapters."""

    def __init__(
        self,
        model: ResolvedModel,
        layout: TowerLayout,
        checkpoint: Checkpoint,
        packer: Packer,
        rank: Rank,
        rotary: Rotary | None,
    ) -> None:
        plain = replace(model, config=replace(model.config, quantization=None, lora=None))
        blocks, parts = layout.tower.blocks, layout.heads_parts
        layers = tuple(replace(layer, heads_parts=parts) for layer in blocks.attention_layers)
        super().__init__(plain, replace(blocks, layers=layers), packer, rank)
        self.activates_apart = layout.tower.clipped
        self._layout, self._checkpoint, self._by_row = layout, checkpoint, rotary
        self._clamped: dict[int, Tensor] = {}  # a buffer for each width

    def rotary(self, rope: Rope) -> Rotary:
        assert self._by_row
        return self._by_row

    def sums_shares(self, source: Projection, inputs: Bounds) -> bool:
        """A sum can be clipped only once it is whole."""
        return not self._layout.tower.clipped and super().sums_shares(source, inputs)

    def optional_norm(self, at: str, name: str | None, width: int) -> Norm | None:
        norm, names = super().optional_norm(at, name, width), self.arch.names
        if norm and self._layout.tower.turns_by_halves and name in (names.q_norm, names.k_norm):
            norm.weight.copy_(norm.weight[self._paired(width).tolist()])
        return norm

    def product(
        self, pieces: Sequence[Piece], inputs: range | None = None, *, as_stored: bool = False
    ) -> Linear:
        pieces = [piece._replace(source=self._reordered(piece.source)) for piece in pieces]
        if not (self._layout.tower.clipped and pieces[0].source.name.endswith(".linear")):
            return super().product(pieces, inputs, as_stored=as_stored)
        runs = [list(run) for _, run in groupby(pieces, lambda p: self._range(p, "input"))]
        widths = (sum(len(piece.outputs) for piece in run) for run in runs)
        return SideBySide(tuple(map(self._clipped, runs)), (0, *accumulate(widths)))

    def _clipped(self, pieces: Sequence[Piece]) -> Linear:
        kernels = require(self.rank.kernels, PictureKernels, "a vision tower")  # type: ignore[type-abstract]
        if (width := pieces[0].source.inputs) not in self._clamped:
            self._clamped[width] = self.rank.kernels.buffer(self._layout.pass_rows, width)
        ends = pairwise(accumulate((len(piece.outputs) for piece in pieces), initial=0))
        outputs = [(slice(*e), self._range(p, "output")) for e, p in zip(ends, pieces, strict=True)]
        inputs, product = self._range(pieces[0], "input"), super().product(pieces)
        return _ClippedProduct(kernels, inputs, self._clamped[width], product, outputs)

    def _range(self, piece: Piece, side: str) -> _Range:
        name = piece.source.name.removesuffix("linear") + side
        low = self._checkpoint.bound(f"{name}_min", -np.inf)
        high = self._checkpoint.bound(f"{name}_max", np.inf)
        if not low <= high:
            raise self._checkpoint.error(f"{name}_min", f"is {low}, and its maximum {high}")
        return low, high

    def _reordered(self, source: Projection) -> Projection:
        """Q and K with their values moved alike, which leaves their products as they were."""
        if self._layout.tower.turns_by_halves and source.name.endswith(self.arch.names.qkv[:2]):
            return replace(source, output_order=self._paired(source.outputs))
        return source

    def _paired(self, width: int) -> Indices:
        """Swaps each head's middle quarters, so that a pair's values are half a head apart."""
        quarters = np.arange(width).reshape(-1, 4, self.arch.head_dim // 4)
        return quarters[:, [0, 2, 1, 3]].reshape(-1)
