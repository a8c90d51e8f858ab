"""A layer's formulas in plain PyTorch, for the reference back end and CUDA's fall-backs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.extensions import ClampedSwiglu, Routing, SharedOutput
from lockstep.kernels.inputs import PictureField
from lockstep.kernels.interface import Activation, Attention, Norm, Rotary

ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def gated(
    gate: Tensor, y: Tensor, activation: Activation | None, clamp: ClampedSwiglu | None
) -> Tensor:
    """A gated matrix's output."""
    if clamp is None:
        return ACTIVATIONS[activation](gate) * y
    gate = gate.clamp(max=clamp.limit)
    return gate * torch.sigmoid(clamp.alpha * gate) * (y.clamp(-clamp.limit, clamp.limit) + 1)


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def route(scores: Tensor, picks: int, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts by rising id, and their shares."""
    shares = scores.softmax(1) if routing.bias is None else scores.sigmoid()
    merits = scores if routing.bias is None else shares + routing.bias
    if routing.groups > 1:
        runs = torch.unflatten(merits, 1, (routing.groups, -1))
        worth = runs.topk(2).values.sum(2)
        dropped = torch.ones_like(worth, dtype=torch.bool)
        dropped.scatter_(1, _best(worth, routing.kept_groups), False)
        merits = runs.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    ids = _best(merits, picks).sort().values
    shares = shares.gather(1, ids)
    if routing.renormalize:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return ids, shares if routing.scales is None else shares * routing.scales[ids]


def mix(each: Tensor, shares: Tensor, shared: SharedOutput | None) -> Tensor:
    """Sum the outputs [rows * picks, width] of each row's experts."""
    total = (each.view(*shares.shape, each.shape[1]) * shares[..., None]).sum(1)
    if shared is None:
        return total
    values, gate = shared.values[: len(total)], shared.gate
    return total + (values if gate is None else gate[: len(total)].sigmoid() * values)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    """Apply a norm over the last axis."""
    if norm is None:
        return x
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return y if norm.bias is None else y + norm.bias


def rotate(
    x: Tensor, rotary: Rotary | None, positions: list[int], pictures: Tensor | None = None
) -> Tensor:
    """Rotate [tokens, heads, head_dim] by position, or by the axes in the rows of `pictures`."""
    if rotary is None:
        return x
    cos, sin = rotary.cos[positions, None], rotary.sin[positions, None]
    if rotary.axes is not None and pictures is not None:
        places = pictures.index_select(1, rotary.axes + int(PictureField.TIME)).long()
        cos, sin = (table.gather(0, places).unsqueeze(1) for table in (rotary.cos, rotary.sin))
    pairs = cos.shape[-1]
    distance = pairs + rotary.gap
    first = slice(0, 2 * pairs, 2) if rotary.interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if rotary.interleaved else slice(distance, distance + pairs)
    y = x.clone()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


def narrow_heads(x: Tensor, heads: int, head_dim: int) -> Tensor:
    """A view of the first values of each token in [..., heads, head_dim], as these heads."""
    return torch.unflatten(x.flatten(-2).narrow(-1, 0, heads * head_dim), -1, (heads, head_dim))


def rounded_for_pages(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values as pages hold them. FP8's range is so short that it saturates."""
    largest = torch.finfo(dtype).max
    return (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)


def prepare_heads(
    qkv: Tensor, attention: Attention, positions: list[int], pictures: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V as [tokens, heads, head_dim]. With queries only, K and V have no heads."""
    heads = torch.unflatten(qkv, 1, (-1, attention.head_dim))
    if attention.clip is not None:
        heads = heads.clamp(-attention.clip, attention.clip)
    kv_heads = 0 if attention.queries_only else attention.kv_heads
    q, k, v = heads.tensor_split([attention.heads, attention.heads + kv_heads], 1)
    q = rotate(normalize(q, attention.q_norm), attention.rotary, positions, pictures)
    k = rotate(normalize(k, attention.k_norm), attention.rotary, positions, pictures)
    if attention.query_scales is not None:
        q = q * attention.query_scales[positions, None, None]
    return q, k, k[..., -attention.latent :] if attention.latent else normalize(v, attention.v_norm)


def linear_by_head(x: Tensor, matrices: Tensor, kept: int) -> Tensor:
    """Apply `matrices` [heads, outputs, inputs], as the kernel of this name does."""
    inputs = matrices.shape[2]
    heads = torch.unflatten(x, 1, (len(matrices), inputs + kept)).float()
    y = torch.einsum("rhi,hoi->rho", heads[..., :inputs], matrices.float())
    return torch.cat([heads[..., inputs:], y], 2).flatten(1)


def place_pictures(encoded: Tensor, pictures: Tensor, out: Tensor, add: bool) -> None:
    """The kernel of this name, for all the rows of `out`."""
    slots = pictures[: len(out)].select(1, int(PictureField.SLOT))
    found = encoded.index_select(0, slots.clamp(min=0))
    out.copy_(torch.where((slots >= 0).unsqueeze(1), out + found if add else found, out))


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, attention: Attention, ahead: Tensor | None = None
) -> Tensor:
    """Attend one sequence's last positions [new, heads, dim] over [all, kv_heads, dim].

    Each query also sees as many positions after its own as `ahead` [new] says.
    """
    k, v = (t.float().repeat_interleave(attention.heads // attention.kv_heads, 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * attention.scale
    if attention.softcap is not None:
        scores = attention.softcap * torch.tanh(scores / attention.softcap)
    positions = torch.arange(len(k), device=q.device)
    age = positions[len(k) - len(q) :, None] - positions
    unseen = age < 0 if ahead is None else age < -ahead.unsqueeze(1)
    hidden = unseen | (age >= (attention.window or len(k)))
    scores = scores.masked_fill(hidden, -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)
