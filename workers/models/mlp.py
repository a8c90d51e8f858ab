"""The second half of a layer, dense or a mixture of experts, as one rank holds it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from lockstep.kernels.extensions import (
    ExpertKernels,
    Experts,
    Routes,
    Routing,
    SharedOutput,
)
from lockstep.kernels.interface import Activation, Norm, Rows, Weight
from lockstep.workers.architectures.mixture import Mixture
from lockstep.workers.architectures.shares import Bounds
from lockstep.workers.models.blocks.layers import Linear, Rank


@dataclass
class MlpBuffers:
    """What a rank's MLPs take turns in. Each reserves what it needs before the first step."""

    residual: Tensor  # the stream, which they only read
    routes: Routes | None = None
    named: dict[tuple[str, int], Tensor] = field(default_factory=dict)  # by use and width

    def reserve(
        self, rank: Rank, use: str, width: int, repeat: int = 1, dtype: torch.dtype | None = None
    ) -> None:
        if (use, width) not in self.named:
            self.named[use, width] = rank.kernels.buffer(repeat * len(self.residual), width, dtype)


class Mlp(Protocol):
    """Leaves the whole output on every rank."""

    def reserve(self, buffers: MlpBuffers) -> None: ...

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None: ...


def new_mlp_buffers(mlps: Iterable[Mlp], residual: Tensor) -> MlpBuffers:
    """Buffers with as many rows as `residual`."""
    buffers = MlpBuffers(residual)
    for mlp in mlps:
        mlp.reserve(buffers)
    return buffers


@dataclass(frozen=True)
class DenseMlp:
    """Each rank computes some of the inner values."""

    rank: Rank
    up: Weight  # with the gate and the activation
    inner: Bounds
    down: Linear

    def reserve(self, buffers: MlpBuffers) -> None:
        buffers.reserve(self.rank, "inner", self.inner[-1])

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None:
        inner = buffers.named["inner", self.inner[-1]]
        self.rank.kernels.linear(rows, x, self.up, self.rank.columns(inner, self.inner))
        self.down(rows, inner, out)


@dataclass(frozen=True)
class AdaptedMlp:
    """An adapter's update or a clamp comes before the activation, so that is a call of its own."""

    rank: Rank
    up: Linear  # this rank's share of up, then of any gate
    activation: Activation
    gated: bool
    inner: Bounds
    down: Linear

    @property
    def unactivated_width(self) -> int:
        return len(self.rank.share(self.inner)) * (1 + self.gated)

    def reserve(self, buffers: MlpBuffers) -> None:
        buffers.reserve(self.rank, "inner", self.inner[-1])
        buffers.reserve(self.rank, "unactivated", self.unactivated_width)

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None:
        inner = buffers.named["inner", self.inner[-1]]
        both = buffers.named["unactivated", self.unactivated_width]
        own = self.rank.columns(inner, self.inner)
        self.up(rows, x, both)
        up, gate = both[:, : own.shape[1]], both[:, own.shape[1] :] if self.gated else None
        self.rank.kernels.activate(rows, up, self.activation, own, gate)
        self.down(rows, inner, out)


@dataclass(frozen=True)
class RoutedExperts:
    """Every rank routes alike and holds some columns of every expert, so their loads are equal."""

    rank: Rank
    kernels: ExpertKernels
    mixture: Mixture
    router: Weight
    routing: Routing
    up: Experts  # with their gates and the activation
    inner: Bounds
    down: Experts
    outputs: Bounds | None  # None where `down` is divided by its inputs, and the ranks' sums added

    def reserve(self, buffers: MlpBuffers) -> None:
        experts, picks = self.mixture.experts, self.mixture.picks
        buffers.reserve(self.rank, "scores", experts, dtype=torch.float32)
        buffers.reserve(self.rank, "picks", self.mixture.size, repeat=picks)
        if buffers.routes is None:  # A model's mixtures have one shape.
            buffers.routes = self.kernels.new_routes(len(buffers.residual), experts, picks)

    def route(self, rows: Rows, x: Tensor, buffers: MlpBuffers) -> None:
        scores = buffers.named["scores", self.mixture.experts]
        self.rank.kernels.linear(rows, x, self.router, scores)
        self.kernels.route(rows, scores, buffers.routes, self.routing)

    def own_part(
        self,
        rows: Rows,
        x: Tensor,
        buffers: MlpBuffers,
        out: Tensor,
        shared: SharedOutput | None = None,
    ) -> None:
        """Follow the latest routes, and leave this rank's part in `out`, which may be `x`."""
        rank, kernels, routes = self.rank, self.kernels, buffers.routes
        inner = buffers.named["picks", self.mixture.size]
        own = rank.columns(inner, self.inner)
        kernels.expand(rows, x, routes, self.up, own)
        if self.outputs is None:
            kernels.combine(rows, own, routes, self.down, out, shared)
            return
        rank.all_gather(replace(rows, repeat=self.mixture.picks), inner, self.inner)
        if shared:
            shared = shared._replace(values=rank.columns(shared.values, self.outputs))
        kernels.combine(rows, inner, routes, self.down, rank.columns(out, self.outputs), shared)


def _join_parts(rank: Rank, rows: Rows, out: Tensor, outputs: Bounds | None) -> None:
    """Each rank has its columns of `outputs`, or without those a term of the sum."""
    if outputs:
        rank.all_gather(rows, out, outputs)
    else:
        rank.all_reduce(rows, out)


@dataclass(frozen=True)
class MixtureMlp:
    """Routed experts and any shared one, whose sum passes between the ranks once."""

    routed: RoutedExperts
    shared: Mlp | None  # This leaves only the rank's own part, divided as the routed experts' is.
    shared_gate: Weight | None

    def reserve(self, buffers: MlpBuffers) -> None:
        self.routed.reserve(buffers)
        if self.shared:
            self.shared.reserve(buffers)
            buffers.reserve(self.routed.rank, "addend", buffers.residual.shape[1])
        if self.shared_gate:
            buffers.reserve(self.routed.rank, "gate", 1, dtype=torch.float32)

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None:
        self.routed.route(rows, x, buffers)
        shared = gate = None
        if self.shared_gate:
            gate = buffers.named["gate", 1]
            self.routed.rank.kernels.linear(rows, x, self.shared_gate, gate)
        if self.shared:
            shared = SharedOutput(buffers.named["addend", out.shape[1]], gate)
            self.shared(rows, x, buffers, shared.values)
        self.routed.own_part(rows, x, buffers, out, shared)
        _join_parts(self.routed.rank, rows, out, self.routed.outputs)


@dataclass(frozen=True)
class LatentMixtureMlp:
    """The routed experts work on a narrower copy of the stream, and any shared one on all of it."""

    routed: RoutedExperts
    width: int
    narrow: Linear
    # These two leave only the rank's own part, so that their sum passes between the ranks once.
    widen: Linear
    shared: Mlp | None
    outputs: Bounds | None  # as the routed experts'

    def reserve(self, buffers: MlpBuffers) -> None:
        self.routed.reserve(buffers)
        buffers.reserve(self.routed.rank, "latent", self.width)
        if self.shared:
            self.shared.reserve(buffers)
            buffers.reserve(self.routed.rank, "addend", buffers.residual.shape[1])

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None:
        rank, latent = self.routed.rank, buffers.named["latent", self.width]
        self.routed.route(rows, x, buffers)
        self.narrow(rows, x, latent)
        self.routed.own_part(rows, latent, buffers, latent)
        _join_parts(rank, rows, latent, self.routed.outputs)
        self.widen(rows, latent, out)
        if self.shared:
            addend, own = buffers.named["addend", out.shape[1]], out
            self.shared(rows, x, buffers, addend)
            if self.outputs:
                addend, own = (rank.columns(whole, self.outputs) for whole in (addend, out))
            rank.kernels.norm(rows, addend, None, own, residual=own)
        _join_parts(rank, rows, out, self.outputs)


@dataclass(frozen=True)
class PairedMlp:
    """A dense MLP beside routed experts, which norm the residual stream for themselves.

    Each output is normed before they are added, so the two pass between the ranks side by side.
    """

    routed: RoutedExperts
    router_norm: Norm
    norm: Norm
    out_norm: Norm
    dense: Mlp  # This leaves only the rank's own part, divided as the routed experts' is.
    dense_out_norm: Norm

    def reserve(self, buffers: MlpBuffers) -> None:
        self.routed.reserve(buffers)
        self.dense.reserve(buffers)
        buffers.reserve(self.routed.rank, "pair", 2 * buffers.residual.shape[1])

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None:
        rank, width = self.routed.rank, out.shape[1]
        norm, pair = rank.kernels.norm, buffers.named["pair", 2 * width]
        dense, routed = pair[:, :width], pair[:, width:]
        norm(rows, buffers.residual, self.router_norm, routed)
        self.routed.route(rows, routed, buffers)
        norm(rows, buffers.residual, self.norm, routed)
        self.routed.own_part(rows, routed, buffers, routed)
        self.dense(rows, x, buffers, dense)
        # A rank's columns of the two are not neighbours, so only sums can pass as one.
        for part in (dense, routed) if self.routed.outputs else (pair,):
            _join_parts(rank, rows, part, self.routed.outputs)
        norm(rows, routed, self.out_norm, routed)
        norm(rows, dense, self.dense_out_norm, out)
        norm(rows, routed, None, out, residual=out)
