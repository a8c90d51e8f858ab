"""The tiles for each architecture: those that are used untuned, and those that tuning may choose.

The untuned ones follow from each card's registers, shared memory and rates. None was timed.
"""

from typing import Literal, NamedTuple, get_args

from lockstep.kernels.cuda.layout.products import BANDS, DEQUANTIZE, Tile

# A matrix for all rows, the same under --deterministic, and a matrix for each group of rows.
Use = Literal["single", "fixed", "grouped"]
Ladder = tuple[Tile, ...]  # a tile for each of `BANDS`


class Kind(NamedTuple):
    """The matmuls that share a ladder."""

    bits: int  # 0 for floats
    use: Use

    def __str__(self) -> str:
        return f"{f'int{self.bits}' if self.bits else 'float'} {self.use}"


# A single matrix of floats is cuBLAS's.
KINDS = tuple(
    Kind(bits, use) for bits in (0, 4, 8) for use in get_args(Use) if bits or use != "single"
)

# For each band, the untuned choice and then the other candidates.
_Choices = tuple[tuple[Tile, ...], ...]

_FEW_FLOATS: _Choices = (
    (Tile(16, 64, 128, 4, 4, 2), Tile(16, 64, 256, 4, 2, 2), Tile(16, 128, 64, 4, 5, 2)),
    (Tile(32, 64, 128, 4, 4, 2), Tile(32, 128, 64, 4, 4, 2), Tile(32, 64, 64, 4, 5, 3)),
    (Tile(64, 64, 64, 4, 5, 2), Tile(64, 128, 64, 4, 4, 1), Tile(64, 64, 128, 4, 3, 2)),
)
_FEW_INT4: _Choices = (
    (
        Tile(16, 64, 256, 4, 3, 4),
        Tile(16, 64, 256, 4, 5, 2),
        Tile(16, 128, 128, 4, 4, 4),
        Tile(16, 64, 128, 4, 5, 6),
    ),
    (Tile(32, 128, 128, 4, 3, 3), Tile(32, 64, 128, 4, 4, 4), Tile(32, 128, 64, 4, 5, 4)),
    (Tile(64, 128, 64, 4, 4, 2), Tile(64, 64, 128, 4, 3, 3), Tile(64, 256, 64, 8, 4, 1)),
)
_FEW_INT8: _Choices = (
    (Tile(16, 64, 128, 4, 4, 4), Tile(16, 64, 128, 4, 6, 2), Tile(16, 128, 64, 4, 4, 4)),
    (Tile(32, 128, 64, 4, 4, 3), Tile(32, 64, 128, 4, 4, 3), Tile(32, 64, 64, 4, 5, 4)),
    (Tile(64, 128, 64, 4, 4, 2), Tile(64, 64, 128, 4, 3, 3), Tile(64, 64, 64, 4, 4, 3)),
)
_FEW_ROWS = {0: _FEW_FLOATS, 4: _FEW_INT4, 8: _FEW_INT8}

_SQUARE, _WIDE = Tile(128, 128, 64, 8, 3), Tile(128, 256, 64, 8, 3)
_DEEP, _SHORT = Tile(128, 128, 64, 8, 4), Tile(64, 128, 64, 4, 4)
_FOUR_WARPS = Tile(128, 128, 64, 4, 3)  # It can spill a few registers, so only timing picks it.

# The last two bands, by architecture and by whether the weights are integers.
_MANY_ROWS: dict[tuple[int, bool], _Choices] = {
    (80, False): ((_DEEP, _FOUR_WARPS, _SHORT), (_WIDE, _FOUR_WARPS, _DEEP)),
    (86, False): ((_SQUARE, _FOUR_WARPS, _SHORT), (_WIDE, _FOUR_WARPS, _SQUARE)),
    (90, False): ((_DEEP, _WIDE, _SHORT), (_WIDE, _WIDE._replace(stages=4), _DEEP)),
    (80, True): ((_SHORT, _WIDE, _DEEP), (_SHORT, _WIDE, _DEEP)),
    (86, True): ((_SHORT, _SQUARE), (_SHORT, _SQUARE)),
    (90, True): ((_DEEP, _WIDE, _SHORT), (_WIDE, _DEEP)),
}


def architecture(capability: tuple[int, int]) -> int:
    """The table for a card. An unlisted card gets that of the one with the least shared memory."""
    return {(8, 0): 80, (9, 0): 90}.get(capability, 86)


def candidates(capability: tuple[int, int], kind: Kind, band: int) -> tuple[Tile, ...]:
    """The tiles that may serve a band, with the untuned choice first."""
    tiles = (*_FEW_ROWS[kind.bits], *_MANY_ROWS[architecture(capability), kind.bits > 0])[band]
    if kind.use == "fixed":
        return tuple(tile._replace(fill=0) for tile in tiles)
    if kind.use == "single" and kind.bits and band >= len(BANDS) - 2:
        # Writing a matrix out and reading it back takes as long as multiplying some 300 rows.
        return (DEQUANTIZE, *tiles) if band == len(BANDS) - 1 else (*tiles, DEQUANTIZE)
    return tiles


def untuned(capability: tuple[int, int], kind: Kind) -> Ladder:
    """A card's ladder until it is tuned."""
    return tuple(candidates(capability, kind, band)[0] for band in range(len(BANDS)))
