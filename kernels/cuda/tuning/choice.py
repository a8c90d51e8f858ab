"""Choose the tiles of each matmul on one card."""

from collections.abc import Hashable

import torch
import triton

from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.products import (
    BANDS,
    DEQUANTIZE,
    MAX_SPLIT_TILES,
    Matmul,
    Tile,
    Tiling,
    plain_tile,
)
from lockstep.kernels.cuda.tuning.stored import load_tiles
from lockstep.kernels.cuda.tuning.table import Kind, Ladder, Use, untuned


class TileChooser:
    """Gives each matmul the card's tuned tiles, or else its architecture's."""

    def __init__(self, gpu: Gpu, fixed_order: bool) -> None:
        self._gpu = gpu
        self._fixed_order = fixed_order
        self._tuned = load_tiles(gpu)
        self._arrivals = torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=gpu.device)
        self._chosen: dict[Hashable, Tiling] = {}

    def tiling(self, p: Matmul) -> Tiling:
        """The tiles for any number of rows. Every matmul of one variant has the same."""
        if (tiling := self._chosen.get(p.variant)) is None:
            use: Use = "grouped" if p.groups else "fixed" if self._fixed_order else "single"
            kind = Kind(p.w.bits, use)
            ladder = self._tuned.get(kind) or untuned(self._gpu.capability, kind)
            tiling = self._chosen[p.variant] = self.fitted(p, ladder)
        return tiling

    def fitted(self, p: Matmul, ladder: Ladder) -> Tiling:
        """A ladder, with each tile cut down to the matrix."""
        if p.x.dtype == torch.float32:  # The matrix instructions would round it.
            ladder = (plain_tile(p),) * len(BANDS)
        tiles = tuple(tile if tile == DEQUANTIZE else self._fit(p, tile) for tile in ladder)
        return Tiling(tiles, self._fixed_order, self._gpu.processors, self._arrivals)

    def _fit(self, p: Matmul, tile: Tile) -> Tile:
        columns = min(tile.columns, max(triton.next_power_of_2(p.height), 64))
        return tile._replace(
            columns=columns,
            depth=min(tile.depth, max(triton.next_power_of_2(p.w.inputs), 64)),
            warps=min(tile.warps, columns // 16),
            fill=0 if self._fixed_order or p.w.inputs < 4 * tile.depth else tile.fill,
        )
