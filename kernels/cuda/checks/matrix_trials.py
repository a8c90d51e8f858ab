"""The self-check's problems for the operations that read matrices. See `trials`.

A matmul is tried with every tile that any number of rows would choose, so this is also what
compiles those kernels before the first request.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.cuda.checks.draws import ROWS, draw, draw_rows
from lockstep.kernels.cuda.checks.selfcheck import Run
from lockstep.kernels.cuda.layout.levels import PADDED_INPUTS
from lockstep.kernels.cuda.layout.products import DEQUANTIZE, Matmul, Tile, Tiling, plain_tile
from lockstep.kernels.cuda.layout.weights import Groups, Matrices
from lockstep.kernels.cuda.triton.by_head import BY_HEAD_ROWS
from lockstep.kernels.cuda.triton.grouped import SORTED_ROWS
from lockstep.kernels.extensions import Routing, SharedOutput
from lockstep.kernels.minifloats import GREATEST_SCALE

_MATRICES = 3  # The first gets more than a tile of rows, the second none, and the last a few.


def _sent(values: NDArray[Any], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.from_numpy(values).to(like.device, dtype or like.dtype)


def _placed_as(like: Tensor, values: NDArray[Any]) -> Tensor:
    """Values with the alignment of `like` and of its rows, for which Triton compiles anew."""
    (rows, width), offset = values.shape, int(like.storage_offset()) % 16
    stride = width + (like.stride(0) - width) % 16
    placed = like.new_zeros(offset + rows * stride).as_strided((rows, width), (stride, 1), offset)
    return placed.copy_(_sent(values, like))


def random_matrices(
    like: Tensor, w: Matrices, count: int, height: int, periodic: bool = False
) -> Matrices:
    """`count` matrices of the kind of `w`, whose products with values near 1 are near 1.

    With `periodic`, every other row repeats itself each `PADDED_INPUTS` inputs.
    """
    rng, rows, spread = np.random.default_rng(1), count * height, w.inputs**-0.5
    periods = -(-w.inputs // PADDED_INPUTS)
    values: NDArray[Any]
    if w.bits:
        values = rng.integers(-(2**31), 2**31, (rows, periods, PADDED_INPUTS * w.bits // 32), "i4")
    else:
        values = (rng.random((rows, periods, PADDED_INPUTS), np.float32) - 0.5) * (3 * spread)
    if periodic:
        values[::2] = values[::2, :1]
    values = values.reshape(rows, -1)
    if not w.bits:
        return replace(w, values=_sent(values[:, : w.inputs].copy(), like))
    if w.factors is not None:
        return _random_minifloats(like, w, values, periodic)
    shape = (-(-w.inputs // w.group_size), rows)
    steps = rng.standard_normal(shape) * 2 * spread / 2**w.bits
    scales = np.stack([steps, rng.integers(0, 2**w.bits + 1, shape)], 2).astype(np.float32)
    if periodic:
        scales[:, ::2] = scales[:1, ::2]
    order = None
    if w.order is not None:
        orders = np.tile(np.arange(w.inputs), (count, 1))
        order = _sent(orders if periodic else rng.permuted(orders, axis=1), w.order)
    words = _sent(values, like, torch.int32)
    return replace(w, values=words, scales=_sent(scales, like), order=order)


def _random_minifloats(like: Tensor, w: Matrices, words: NDArray[Any], periodic: bool) -> Matrices:
    rng, rows, groups = np.random.default_rng(3), len(words), -(-w.inputs // w.group_size)
    scales: NDArray[Any]
    if w.bits == 8:
        codes, usual, dtype = words.view(np.uint8), 50, torch.float32
        codes[codes & 0x7F == 0x7F] ^= 0x7F  # NaN becomes zero.
        scales = rng.uniform(0.125, 1, (groups, rows, 1)).astype(np.float32)
    else:
        usual, dtype = 3 * 2**14, torch.uint8
        scales = rng.integers(
            GREATEST_SCALE - 31, GREATEST_SCALE + 1, (-(-groups // 4), rows, 4), "u1"
        )
    if periodic:
        scales[:, ::2] = scales[:1, ::2, :1]
    factors = (rng.uniform(0.5, 1, rows) * w.inputs**-0.5 / usual).astype(np.float32)
    return replace(
        w,
        values=_sent(words, like, torch.int32),
        scales=_sent(scales, like, dtype),
        factors=_sent(factors, like, torch.float32),
    )


def _random_groups(like: Groups, entries: int) -> Groups:
    ids, count = np.zeros(entries, np.int32), len(like.counts)
    ids[:3], ids[3] = min(count, _MATRICES) - 1, -1
    np.random.default_rng(2).shuffle(ids)
    members, counts = np.zeros((count, entries), np.int32), np.zeros(count, np.int32)
    for group in range(min(count, _MATRICES)):
        own = np.flatnonzero(ids == group)
        members[group, : len(own)], counts[group] = own, len(own)
    return Groups(*(_sent(array, like.counts) for array in (ids[:, None], members, counts)))


def _problem(p: Matmul, tile: Tile, cancelling: bool = False) -> Matmul:
    """A matmul of the variant of `p`, with a full tile and a partial one in both directions.

    With `cancelling`, a quarter of the sums are exactly zero. What a kernel gives for those is its
    rounding error alone, so any other order of summation shows even in a 16-bit result.
    """
    rng, repeat, inputs = np.random.default_rng(0), len(p.out) // len(p.x), p.w.inputs
    rows, sides = -(-(tile.rows + 7) // repeat), 2 if p.gated else 1
    columns = min(p.out.shape[1], tile.columns // sides + 16 + p.out.shape[1] % 16)
    x, out = rng.standard_normal((rows, inputs)), rng.standard_normal((rows * repeat, columns))
    count = min(len(p.groups.counts), _MATRICES) if p.groups else 1
    bias = rng.standard_normal((count, sides * columns))
    if cancelling:
        half = inputs // (2 * PADDED_INPUTS) * PADDED_INPUTS
        x[::2, :half] *= 4096
        x[::2, half : 2 * half], x[::2, 2 * half :] = -x[::2, :half], 0
        out[:, ::2] = bias[:, ::2] = 0
    return replace(
        p,
        x=_placed_as(p.x, x),
        w=random_matrices(p.x, p.w, count, sides * columns, cancelling),
        out=_placed_as(p.out, out),
        bias=None if p.bias is None else _sent(bias.ravel(), p.bias),
        clamp=p.clamp and p.clamp._replace(limit=0.75),  # so that it acts
        groups=p.groups and _random_groups(p.groups, rows * repeat),
    )


def matmul(run: Run, p: Matmul, tiling: Tiling) -> list[Tensor]:
    run(own := _problem(p, plain_tile(p)), tiling)
    return [own.out]


def tiles(run: Run, p: Matmul, tiling: Tiling) -> list[Tensor]:
    """Each tile, whole and split, beside the plain tile. In fixed order their bits are compared."""
    # A faulty kernel must not leave its counts to those that passed.
    tiling, results = replace(tiling, arrivals=torch.zeros_like(tiling.arrivals)), []
    for tile in dict.fromkeys(tiling.tiles):
        # With no processors nothing is split, and with very many everything is.
        for processors in (0, 2**20) if tile.fill else (0,):
            own = _problem(p, plain_tile(p) if tile == DEQUANTIZE else tile, tiling.fixed_order)
            run(own, replace(tiling.only(tile), processors=processors))
            bits = torch.int16 if own.out.itemsize == 2 else torch.int32
            results.append(own.out.view(bits) if tiling.fixed_order else own.out)
    return [*results, tiling.arrivals]


def lookup(run: Run, table: Matrices, ids: Tensor, out: Tensor, *settings: Any) -> list[Tensor]:
    out, scale = draw_rows(0, out), 1.5
    if table.scales is None:
        table = replace(table, values=draw_rows(1, table.values))
    else:
        table, scale = random_matrices(table.scales, table, 1, ROWS), table.inputs**0.5
    run(table, _sent(np.array([3, 9, 1]), ids), out, -1, scale, settings[-1])
    return [out]


def route(run: Run, scores: Tensor, ids: Tensor, shares: Tensor, routing: Routing) -> list[Tensor]:
    ids, shares = (t.new_zeros(ROWS, t.shape[1]) for t in (ids, shares))
    bias = None if routing.bias is None else draw(1, scores, scores.shape[1], scale=0.2)
    scales = None if routing.scales is None else draw(2, scores, scores.shape[1])
    run(draw_rows(0, scores), ids, shares, replace(routing, bias=bias, scales=scales))
    return [ids, shares]


def sort(run: Run, ids: Tensor, groups: int) -> list[Tensor]:
    results = []
    for rows in (ROWS, SORTED_ROWS + ROWS):
        # Rows pick distinct groups, and sometimes none.
        every = np.random.default_rng(0).permuted(np.tile(np.arange(-1, groups), (rows, 1)), axis=1)
        result = run(_sent(every[:, : ids.shape[1]].copy(), ids), groups)
        used = torch.arange(rows, device=ids.device) < result.counts.unsqueeze(1)
        results += [result.counts, result.members * used]
    return results


def mix(
    run: Run, x: Tensor, shares: Tensor, out: Tensor, shared: SharedOutput | None
) -> list[Tensor]:
    out = draw_rows(0, out)
    if shared:
        gate = None if shared.gate is None else draw_rows(4, shared.gate)
        shared = SharedOutput(draw_rows(3, shared.values), gate)
    run(draw(1, x, ROWS * shares.shape[1], x.shape[1]), draw_rows(2, shares), out, shared)
    return [out]


def linear_by_head(run: Run, x: Tensor, matrices: Tensor, out: Tensor, kept: int) -> list[Tensor]:
    rng, rows, (_, outputs, inputs) = np.random.default_rng(0), BY_HEAD_ROWS + ROWS, matrices.shape
    x, out = (
        _placed_as(t, rng.standard_normal((rows, 2 * (width + kept))))
        for t, width in ((x, inputs), (out, outputs))
    )
    run(x, draw(1, matrices, 2, outputs, inputs, scale=inputs**-0.5), out, kept)
    return [out]
