"""What a matmul is asked to compute, and how its work is cut into blocks."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from lockstep.kernels.cuda.layout.weights import Groups, Matrices
from lockstep.kernels.extensions import ClampedSwiglu
from lockstep.kernels.interface import Activation

# The most rows of one matrix in each band. A band has a tile of its own.
BANDS = (16, 32, 64, 512, 2**31)
MAX_SPLITS = 8
MAX_SPLIT_TILES = 2048  # More tiles than this fill any card without a split.


class Tile(NamedTuple):
    """A block's share of a matmul."""

    rows: int  # of the input
    columns: int  # of the product, a gate's included
    depth: int  # inputs in one turn of the loop
    warps: int
    stages: int  # turns whose loads are under way at once
    # The inputs are split among blocks until each processor has this many. 0: they never are.
    fill: int = 0


# In a tile's place: integer weights are written out as floats, and cuBLAS multiplies them.
DEQUANTIZE = Tile(0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Matmul:
    """`out = activation(x @ w.T + bias)`. With groups, each row of `out` has its group's matrix."""

    x: Tensor  # [rows, inputs], or with groups a row for every few rows of `out`
    w: Matrices
    out: Tensor
    bias: Tensor | None = None  # a value for each row of `w`
    groups: Groups | None = None
    activation: Activation | None = None
    gated: bool = False  # Each matrix is a gate above a weight: `activation(gate) * weight`.
    add: bool = False  # The result is added to `out`.
    clamp: ClampedSwiglu | None = None  # Gated groups may have this in the activation's place.

    @property
    def height(self) -> int:
        """The rows of one matrix."""
        return self.out.shape[1] * (2 if self.gated else 1)

    @cached_property
    def variant(self) -> tuple[object, ...]:
        """All but the tile that decides which kernel is compiled."""
        x, w, out = self.x, self.w, self.out
        return (
            (w.inputs, w.bits, w.group_size, w.order is None, w.factors is None),
            (out.shape[1], out.dtype),
            (self.bias is None, self.activation, self.gated, self.add, self.clamp is None),
            self.groups and (len(self.groups.counts), len(out) // len(x)),
            (x.stride(0) % 16, x.storage_offset() % 16),
            (out.stride(0) % 16, out.storage_offset() % 16),
        )


def plain_tile(p: Matmul) -> Tile:
    """The tile that suits any card, and whose bits every other must give under --deterministic."""
    return Tile(64, 64, 64, 4, 3) if p.x.itemsize == 2 else Tile(32, 64, 64, 4, 2)


@dataclass(frozen=True)
class Tiling:
    """How one variant of matmul is cut up on one card."""

    tiles: tuple[Tile, ...]  # one for each of `BANDS`
    fixed_order: bool
    processors: int
    # int32 [MAX_SPLIT_TILES]: how many blocks of each split tile have ended. It is all zero between
    # launches, which take turns with it because they are on one stream.
    arrivals: Tensor

    def only(self, tile: Tile) -> "Tiling":
        """The same, with one tile for any number of rows."""
        return replace(self, tiles=(tile,) * len(BANDS))

    def tile(self, p: Matmul) -> Tile:
        """Only the card knows the sizes of groups, so a tile has room for twice their mean."""
        rows = len(p.out)
        if p.groups:
            rows = min(len(p.groups.ids), -(-2 * rows // len(p.groups.counts)))
        return self.tiles[bisect_left(BANDS, rows)]

    def splits(self, tile: Tile, tiles: int, inputs: int) -> int:
        """Among how many blocks each of `tiles` is split. Each gets two turns or more."""
        turns = -(-inputs // tile.depth)
        wanted = min(tile.fill * self.processors // tiles, turns // 2, MAX_SPLITS)
        if wanted < 2 or tiles > MAX_SPLIT_TILES:
            return 1
        return -(-turns // -(-turns // wanted))
