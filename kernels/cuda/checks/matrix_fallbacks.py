"""The operations that read matrices, in plain PyTorch. See `fallbacks`."""

import torch
from torch import Tensor

from lockstep.kernels.cuda.layout.levels import unpack_levels
from lockstep.kernels.cuda.layout.products import Matmul, Tiling
from lockstep.kernels.cuda.layout.weights import Groups, Matrices
from lockstep.kernels.reference_math import ACTIVATIONS


def lookup(table: Matrices, ids: Tensor, out: Tensor, shift: int, scale: float, add: bool) -> None:
    wanted = ids[: len(out)] + shift
    inside = wanted.clamp(0, len(table.values) - 1)
    rows = torch.where((wanted == inside)[:, None], _floats(table, inside), 0.0)
    out.copy_(out + scale * rows if add else scale * rows)


def route(scores: Tensor, ids: Tensor, shares: Tensor, renormalize: bool) -> None:
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : ids.shape[1]].sort().values
    ids.copy_(best)
    shares.copy_(
        scores.gather(1, best).softmax(1) if renormalize else scores.softmax(1).gather(1, best)
    )


def sort(ids: Tensor, groups: int) -> Groups:
    result = Groups(ids, ids.new_zeros(groups, len(ids)), ids.new_zeros(groups))
    for group in range(groups):
        own = (ids.flatten() == group).nonzero()[:, 0]
        result.members[group, : len(own)], result.counts[group] = own, len(own)
    return result


def _floats(w: Matrices, own: Tensor | slice) -> Tensor:
    """Some rows in f32, with their columns as they are stored."""
    if w.scales is None:
        return w.values[own].float()
    group = torch.arange(w.inputs, device=w.values.device) // w.group_size
    scales, zeros = w.scales[:, own].float()[group].permute(2, 1, 0).unbind()
    return scales * (unpack_levels(w.values[own], w.bits, w.inputs) - zeros)


def _product(p: Matmul, x: Tensor, index: int) -> Tensor:
    """Some rows of `x` times one of the matrices, in f32."""
    matrix = _floats(p.w, slice(index * p.height, (index + 1) * p.height))
    y = (x if p.w.order is None else x.index_select(1, p.w.order[index])).float() @ matrix.T
    y = y if p.bias is None else y + p.bias
    if not p.gated:
        return ACTIVATIONS[p.activation](y)
    gate, factor = y.chunk(2, 1)
    return ACTIVATIONS[p.activation](gate) * factor


def matmul(p: Matmul, tiling: Tiling) -> None:
    if p.groups is None:
        y = _product(p, p.x, 0)
        p.out.copy_(p.out + y if p.add else y)
        return
    for index, count in enumerate(p.groups.counts.tolist()):
        if count:
            own = p.groups.members[index, :count].long()
            y = _product(p, p.x[own // (len(p.out) // len(p.x))], index)
            p.out[own] = (p.out[own] + y if p.add else y).to(p.out.dtype)


def mix(x: Tensor, shares: Tensor, out: Tensor) -> None:
    out.copy_((x.view(*shares.shape, -1) * shares[..., None]).sum(1))
