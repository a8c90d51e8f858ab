"""The operations that read matrices, in plain PyTorch. See `fallbacks`."""

import torch
from torch import Tensor

from lockstep.kernels.cuda.layout.weights import Groups, Matrices


def lookup(table: Matrices, ids: Tensor, out: Tensor, shift: int, scale: float, add: bool) -> None:
    wanted = ids[: len(out)] + shift
    inside = wanted.clamp(0, len(table.values) - 1)
    rows = torch.where((wanted == inside)[:, None], _floats(table, inside, out.shape[1]), 0.0)
    out.copy_(out + scale * rows if add else scale * rows)


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    y = x.float() @ weight.float().T
    out.copy_(y if bias is None else y + bias)


def route(scores: Tensor, ids: Tensor, shares: Tensor, renormalize: bool) -> None:
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : ids.shape[1]].sort().values
    ids.copy_(best)
    shares.copy_(
        scores.gather(1, best).softmax(1) if renormalize else scores.softmax(1).gather(1, best)
    )


def sort(ids: Tensor, groups: int) -> Groups:
    result = Groups(ids.new_zeros(groups, len(ids)), ids.new_zeros(groups))
    for group in range(groups):
        own = (ids.flatten() == group).nonzero()[:, 0]
        result.members[group, : len(own)], result.counts[group] = own, len(own)
    return result


def _floats(w: Matrices, own: Tensor | slice, inputs: int) -> Tensor:
    """Some rows in f32, with their columns as they are stored."""
    values = w.values[own]
    if w.scales is None or w.zeros is None:
        return values.float()
    if w.bits == 4:
        values = torch.stack([values & 15, values >> 4], -1).flatten(1)[:, :inputs]
    group = torch.arange(inputs, device=values.device) // w.group_size
    return w.scales[own][:, group] * (values.float() - w.zeros[own][:, group])


def _matrix(w: Matrices, index: int, rows: int, inputs: int) -> Tensor:
    matrix = _floats(w, slice(index * rows, (index + 1) * rows), inputs)
    return matrix if w.order is None else matrix[:, w.order[index].argsort()]


def multiply(
    x: Tensor, w: Matrices, bias: Tensor | None, groups: Groups | None, out: Tensor, add: bool
) -> None:
    for index, count in enumerate(groups.counts.tolist() if groups else [len(out)]):
        own = (
            groups.members[index, :count].long() if groups else torch.arange(count, device=x.device)
        )
        y = x[own // (len(out) // len(x))].float() @ _matrix(w, index, out.shape[1], x.shape[1]).T
        y = y if bias is None else y + bias
        out[own] = (out[own] + y if add else y).to(out.dtype)


def mix(x: Tensor, shares: Tensor, out: Tensor) -> None:
    out.copy_((x.view(*shares.shape, -1) * shares[..., None]).sum(1))
