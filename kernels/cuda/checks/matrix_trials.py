"""The self-check's problems for the operations that read matrices. See `trials`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.cuda.checks import matrix_fallbacks as fallbacks
from lockstep.kernels.cuda.checks.draws import draw
from lockstep.kernels.cuda.layout.weights import Groups, Matrices

Run = Callable[..., Any]

_ROWS = 3


def _rows(seed: int, like: Tensor) -> Tensor:
    return draw(seed, like, _ROWS, like.shape[1])


def lookup(run: Run, table: Matrices, ids: Tensor, out: Tensor, *settings: Any) -> list[Tensor]:
    out = _rows(0, out)
    if table.scales is None:
        table = replace(table, values=_rows(1, table.values))
    else:
        scales = _rows(1, table.scales) / 2 ** (table.bits - 2)
        table = replace(table, values=table.values[:_ROWS], scales=scales)
    run(table, ids.new_tensor([3, 9, 1]), out, -1, 1.5, settings[-1])
    return [out]


def matmul(run: Run, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> list[Tensor]:
    columns, depth = 80 + len(weight) % 16, x.shape[1]
    out, weight = draw(0, out, _ROWS, columns), draw(1, x, columns, depth, scale=depth**-0.5)
    run(_rows(2, x), weight, None if bias is None else draw(3, bias, columns), out)
    return [out]


def route(run: Run, scores: Tensor, ids: Tensor, shares: Tensor, renormalize: bool) -> list[Tensor]:
    ids, shares = (t.new_zeros(_ROWS, t.shape[1]) for t in (ids, shares))
    run(_rows(0, scores), ids, shares, renormalize)
    return [ids, shares]


def _random_ids(like: Tensor, groups: int, picks: int) -> Tensor:
    rng = np.random.default_rng(0)
    return like.new_tensor([rng.permutation(groups)[:picks].tolist() for _ in range(_ROWS)])


def sort(run: Run, ids: Tensor, groups: int) -> list[Tensor]:
    result = run(_random_ids(ids, groups, ids.shape[1]), groups)
    used = torch.arange(_ROWS, device=ids.device) < result.counts[:, None]
    return [result.counts, result.members * used]


def multiply(
    run: Run,
    x: Tensor,
    w: Matrices,
    bias: Tensor | None,
    groups: Groups | None,
    out: Tensor,
    add: bool,
) -> list[Tensor]:
    # A few rows of each real matrix, with values or scales drawn so that the products are near 1.
    count, repeat = len(w.values) // out.shape[1], len(out) // len(x)
    columns = min(out.shape[1], 80 + out.shape[1] % 16)

    def leading(t: Tensor | None) -> Any:
        return t if t is None else t.view(count, -1, t.shape[1])[:, :columns].flatten(0, 1).clone()

    w = replace(w, values=leading(w.values), scales=leading(w.scales), zeros=leading(w.zeros))
    spread = x.shape[1] ** -0.5
    if w.scales is None:
        w = replace(w, values=draw(0, w.values, *w.values.shape, scale=spread))
    else:
        w = replace(w, scales=draw(0, w.scales, *w.scales.shape, scale=spread / 2 ** (w.bits - 2)))
    groups = groups and fallbacks.sort(_random_ids(groups.counts, count, repeat), count)
    out = draw(1, out, _ROWS * repeat, columns)
    run(_rows(2, x), w, None if bias is None else draw(3, bias, columns), groups, out, add)
    return [out]


def mix(run: Run, x: Tensor, shares: Tensor, out: Tensor) -> list[Tensor]:
    out = _rows(0, out)
    run(draw(1, x, _ROWS * shares.shape[1], x.shape[1]), _rows(2, shares), out)
    return [out]
