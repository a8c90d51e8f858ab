"""From pixels to the tower's stream. Only the matrix is a kernel: the rest arranges its input.

That rest is copies, and products and sums of single values, which round alike on every device.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.interface import Rotary, Rows
from lockstep.workers.architectures.projections import Indices
from lockstep.workers.architectures.towers.layout import TowerLayout
from lockstep.workers.architectures.towers.tower import Tower
from lockstep.workers.models.blocks.layers import Rank
from lockstep.workers.models.blocks.packer import Packer
from lockstep.workers.models.blocks.rope_tables import rope_tables

# Rows of a table, and the weight of each if it is not 1.
_Tap = tuple[Indices, NDArray[np.float32] | None]


@dataclass(frozen=True)
class PatchGrid:
    """The order of a picture's patches in the tower: by window, then by token, then by row."""

    tower: Tower
    rows: int  # of tokens
    columns: int

    @property
    def patches(self) -> int:
        return self.rows * self.columns * self.tower.token_patches

    @cached_property
    def tokens(self) -> Indices:
        """Each token's number in the prompt, where they go row by row."""
        return np.argsort(self._windows, kind="stable")

    @cached_property
    def window_starts(self) -> Indices:
        """The first patch of each window, and then the end."""
        counts = np.array([0, *np.bincount(self._windows) * self.tower.token_patches])
        return counts.cumsum(dtype=np.int32)

    @cached_property
    def places(self) -> tuple[Indices, Indices]:
        """Each patch's y and x."""
        merge = self.tower.merge
        down, across = np.divmod(np.arange(merge * merge), merge)
        y, x = np.divmod(self.tokens[:, None], self.columns)
        return (y * merge + down).reshape(-1), (x * merge + across).reshape(-1)

    @cached_property
    def _windows(self) -> Indices:
        side = self.tower.window or max(self.rows, self.columns)
        y, x = np.divmod(np.arange(self.rows * self.columns), self.columns)
        windows: Indices = y // side * -(-self.columns // side) + x // side
        return windows


class PatchEmbedding:
    """Every rank holds all of it."""

    def __init__(
        self, layout: TowerLayout, packer: Packer, rank: Rank, scaling: list[tuple[float, float]]
    ) -> None:
        self._tower = tower = layout.tower
        self._kernels, patches, hidden = rank.kernels, tower.patches, tower.blocks.hidden_size
        size, name = patches.size, f"{patches.name}.weight"
        if patches.filter_shape:
            filters = packer.tensor(name, hidden, *patches.filter_shape, size, size)
            # A picture is every frame of a video, so the frames' filters add up.
            frames = filters.reshape(hidden, 3, -1, size * size).unbind(2)
            matrix = reduce(torch.add, frames).transpose(1, 2).reshape(hidden, -1)
        else:
            matrix = packer.tensor(name, hidden, 3 * size * size)
        bias = packer.tensor(f"{patches.name}.bias", hidden) if patches.has_bias else None
        self._weight = packer.pack_made(matrix, bias)
        by_value = torch.tensor(scaling, dtype=torch.float32).repeat(size * size, 1)
        self._gain, self._offset = (packer.keep(column) for column in by_value.unbind(1))
        self._pixels = rank.kernels.buffer(layout.pass_rows, 3 * size * size)
        self._table = None
        if (positions := tower.positions) and positions.kind == "by_axis":
            table = packer.tensor(positions.tensor, 2, positions.side, hidden)
            self._table = packer.keep(table[:, : layout.max_tokens * tower.merge].flatten(0, 1))
        elif positions:
            places = positions.side * positions.side
            self._table = packer.keep(packer.tensor(positions.tensor, places, hidden))

    def __call__(
        self, rows: Rows, pixels: NDArray[np.uint8], grid: PatchGrid, own: range, out: Tensor
    ) -> None:
        """Embed the `own` patches of a picture [height, width, 3], without their positions."""
        size, (y, x) = self._tower.patches.size, (p[own.start : own.stop] for p in grid.places)
        squares = np.lib.stride_tricks.sliding_window_view(pixels, (size, size, 3))
        cut = torch.from_numpy(squares[y * size, x * size, 0].reshape(len(own), -1))
        values = cut.to(self._kernels.device).float().mul_(self._gain).add_(self._offset)
        self._pixels[: len(own)].copy_(values)
        self._kernels.linear(rows, self._pixels, self._weight, out)

    def fill_positions(self, grid: PatchGrid, own: range, out: Tensor) -> None:
        """Write the learned positions of the `own` patches, or zeros."""
        total = torch.zeros(len(own), out.shape[1], dtype=torch.float32, device=out.device)
        for indices, weights in self._taps(grid, *(p[own.start : own.stop] for p in grid.places)):
            assert self._table is not None
            found = self._table.index_select(0, torch.from_numpy(indices).to(out.device))
            if weights is not None:
                found.mul_(torch.from_numpy(weights[:, None]).to(out.device))
            total.add_(found)
        out[: len(own)].copy_(total)

    def _taps(self, grid: PatchGrid, y: Indices, x: Indices) -> list[_Tap]:
        if (positions := self._tower.positions) is None or self._table is None:
            return []
        if positions.kind == "by_axis":
            return [(x, None), (len(self._table) // 2 + y, None)]
        side, merge = positions.side, self._tower.merge
        if positions.kind == "grid":
            return [(y * side + x, None)]
        return [
            (row * side + column, row_weight * column_weight)
            for row, row_weight in _neighbours(y, grid.rows * merge, side)
            for column, column_weight in _neighbours(x, grid.columns * merge, side)
        ]


def _neighbours(
    places: Indices, count: int, side: int
) -> list[tuple[Indices, NDArray[np.float32]]]:
    """Linear interpolation of `side` entries to `count` places, with the two ends aligned."""
    below, rest = np.divmod(places * (side - 1), max(count - 1, 1))
    share = (rest / max(count - 1, 1)).astype(np.float32)
    return [(below, 1 - share), (np.minimum(below + 1, side - 1), share)]


class PatchRotation:
    """Rotary tables with a row for each patch of one picture, made from those of one axis."""

    def __init__(self, layout: TowerLayout, packer: Packer, device: torch.device) -> None:
        self._tower = tower = layout.tower
        rope = tower.blocks.attention_layers[0].rope
        assert rope
        axis = rope_tables(rope, layout.max_tokens * tower.merge, device)
        self._tables = (axis.cos, axis.sin)
        packer.resident += self._tables
        shape = (layout.max_tokens * tower.token_patches, rope.dim)
        self.rotary = Rotary(axis.cos.new_empty(shape), axis.cos.new_empty(shape))
        self._grid: PatchGrid | None = None

    def turn_to(self, grid: PatchGrid) -> None:
        if grid is self._grid:
            return
        self._grid, places = grid, np.stack(grid.places, 1)
        if self._tower.turns_by_halves:
            places = places[:, ::-1]
        indices = torch.from_numpy(places.flatten()).to(self.rotary.cos.device)
        for table, rows in zip(self._tables, (self.rotary.cos, self.rotary.sin), strict=True):
            rows[: grid.patches].copy_(table.index_select(0, indices).view(grid.patches, -1))
