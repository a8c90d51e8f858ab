"""Time every candidate tile on this card, and keep the fastest."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from lockstep.kernels.cuda.checks.matrix_trials import random_matrices
from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.products import BANDS, Matmul, Tile
from lockstep.kernels.cuda.layout.weights import Matrices
from lockstep.kernels.cuda.operations import Operations, tiled
from lockstep.kernels.cuda.triton import grouped
from lockstep.kernels.cuda.tuning.choice import TileChooser
from lockstep.kernels.cuda.tuning.table import KINDS, Kind, Ladder, candidates

_MARGIN = 0.98  # A candidate replaces the untuned choice only if it wins by more than noise.


@dataclass(frozen=True)
class TimedMlp:
    """An MLP whose two matmuls are timed. The defaults are Llama-3-8B's."""

    hidden: int = 4096
    inner: int = 14_336  # Experts share it equally.
    experts: int = 8
    # The MLP is held this many times over, since L2 would keep a single one from run to run.
    copies: int = 4
    rows: Sequence[int] = (8, 32, 64, 256, 2048)  # of each matrix, in each band
    rounds: int = 10
    kinds: Sequence[Kind] = KINDS


# For Triton's interpreter, which spends milliseconds on each block.
TOY_MLP = TimedMlp(64, 32, 2, 1, (1,) * len(BANDS), 1, [Kind(4, "single")])


def tune(
    gpu: Gpu, dtype: torch.dtype, work: TimedMlp, report: Callable[[str], None]
) -> dict[Kind, Ladder]:
    """The fastest tiles among those that pass the self-check."""
    ladders = {}
    for kind in work.kinds:
        chooser, ladder = TileChooser(gpu, fixed_order=kind.use == "fixed"), []
        weights = list(_weights(gpu, dtype, work, kind))
        for band, rows in enumerate(work.rows):
            matmuls = [_matmul(gpu, dtype, work, kind, rows, *each) for each in weights]
            tiles = candidates(gpu.capability, kind, band)
            times_s = [_seconds(gpu, chooser, matmuls, tile, work.rounds) for tile in tiles]
            ladder.append(winner(tiles, times_s))
            best_us, untuned_us = (
                1e6 * times_s[i] / work.copies for i in (tiles.index(ladder[-1]), 0)
            )
            report(
                f"{kind}, {rows} rows: {best_us:.1f} us with {ladder[-1]}, untuned {untuned_us:.1f}"
            )
        ladders[kind] = tuple(ladder)
    return ladders


def winner(tiles: Sequence[Tile], times_s: Sequence[float]) -> Tile:
    """The fastest tile. The first, which is the untuned choice, keeps a near tie."""
    best = min(times_s)
    return tiles[times_s.index(best)] if best < _MARGIN * times_s[0] else tiles[0]


def _weights(
    gpu: Gpu, dtype: torch.dtype, work: TimedMlp, kind: Kind
) -> Iterator[tuple[Matrices, bool]]:
    """Each matrix of each copy, and whether it is gated."""
    count = work.experts if kind.use == "grouped" else 1
    inner, like = work.inner // count, torch.empty(0, dtype=dtype, device=gpu.device)
    up, down = (
        random_matrices(like, Matrices(like, inputs, kind.bits, 128), count, height)
        for inputs, height in ((work.hidden, 2 * inner), (inner, work.hidden))
    )
    for _ in range(work.copies):
        for w in (up, down):
            scales = None if w.scales is None else w.scales.clone()
            yield replace(w, values=w.values.clone(), scales=scales), w is up


def _matmul(
    gpu: Gpu, dtype: torch.dtype, work: TimedMlp, kind: Kind, rows: int, w: Matrices, gated: bool
) -> Matmul:
    count, groups = 1, None
    if kind.use == "grouped":
        # A band is chosen by twice the mean of the groups' rows.
        count, rows = work.experts, -(-rows * work.experts // 2)
        ids = torch.randint(count, (rows, 1), generator=torch.Generator().manual_seed(0))
        groups = grouped.sort(ids.to(gpu.device, torch.int32), count)
    x = torch.randn(rows, w.inputs, dtype=dtype, device=gpu.device)
    out = x.new_empty(rows, len(w.values) // count // (2 if gated else 1))
    return Matmul(x, w, out, groups=groups, activation="silu" if gated else None, gated=gated)


def _seconds(
    gpu: Gpu, chooser: TileChooser, matmuls: Sequence[Matmul], tile: Tile, rounds: int
) -> float:
    """The best time of a graph of the matmuls, or infinity if the tile fails its self-check."""
    tilings = [chooser.fitted(p, (tile,) * len(BANDS)) for p in matmuls]
    ops = Operations(matmuls[0].x.dtype, "triton_attn", tilings[0].fixed_order)

    def run() -> None:
        for p, tiling in zip(matmuls, tilings, strict=True):
            ops.multiply(p.variant, p, tiling)

    # Launches from Python take longer than these kernels, so only a graph shows their speed.
    with gpu.graph_pool() as pool:
        run()
        if any(candidate.run is not tiled for candidate in ops.multiply.in_use):
            return math.inf
        replay = gpu.capture(run, pool)
    best_s = math.inf
    for _ in range(rounds):
        gpu.synchronize()
        started = time.perf_counter()
        replay()
        gpu.synchronize()
        best_s = min(best_s, time.perf_counter() - started)
    return best_s
