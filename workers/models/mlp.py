"""The second half of a layer, dense or a mixture of experts, as one rank holds it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from lockstep.kernels.extensions import AdapterKernels, ExpertKernels, Experts, Routes
from lockstep.kernels.interface import Activation, Rows, Weight
from lockstep.workers.architectures.architecture import Mixture
from lockstep.workers.architectures.shares import Bounds
from lockstep.workers.models.blocks.layers import Linear, Rank


@dataclass(frozen=True)
class MixtureBuffers:
    """What a mixture of experts works in."""

    scores: Tensor  # f32 [rows, experts]
    routes: Routes
    inner: Tensor  # [rows * picks, an expert's size]


@dataclass(frozen=True)
class MlpBuffers:
    """What a rank's MLPs take turns in. None where none of them needs it."""

    inner: Tensor | None  # [rows, mlp]
    unactivated: Tensor | None  # [rows, this rank's share of gate and up]
    mixture: MixtureBuffers | None


class Mlp(Protocol):
    """Leaves the whole output on every rank."""

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None: ...


@dataclass(frozen=True)
class DenseMlp:
    """Each rank computes some of the inner values."""

    rank: Rank
    up: Weight  # with the gate and the activation
    inner: Bounds
    down: Linear

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None:
        assert buffers.inner is not None
        self.rank.kernels.linear(rows, x, self.up, self.rank.columns(buffers.inner, self.inner))
        self.down(rows, buffers.inner, out)


@dataclass(frozen=True)
class AdaptedMlp:
    """An adapter's update comes before the activation, so here that is a call of its own."""

    rank: Rank
    kernels: AdapterKernels
    up: Linear  # this rank's share of up, then of any gate
    activation: Activation
    gated: bool
    inner: Bounds
    down: Linear

    @property
    def unactivated_width(self) -> int:
        return len(self.rank.share(self.inner)) * (1 + self.gated)

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None:
        assert buffers.inner is not None and buffers.unactivated is not None
        both, own = buffers.unactivated, self.rank.columns(buffers.inner, self.inner)
        self.up(rows, x, both)
        up, gate = both[:, : own.shape[1]], both[:, own.shape[1] :] if self.gated else None
        self.kernels.activate(rows, up, self.activation, own, gate)
        self.down(rows, buffers.inner, out)


@dataclass(frozen=True)
class MixtureMlp:
    """Every rank routes alike and holds some columns of every expert, so their loads are equal."""

    rank: Rank
    kernels: ExpertKernels
    mixture: Mixture
    router: Weight
    up: Experts  # with their gates and the activation
    inner: Bounds
    down: Experts
    outputs: Bounds | None  # None where `down` is divided by its inputs, and the ranks' sums added

    def __call__(self, rows: Rows, x: Tensor, buffers: MlpBuffers, out: Tensor) -> None:
        assert buffers.mixture
        rank, kernels, own = self.rank, self.kernels, buffers.mixture
        rank.kernels.linear(rows, x, self.router, own.scores)
        kernels.route(rows, own.scores, own.routes, self.mixture.renormalize)
        inner = rank.columns(own.inner, self.inner)
        kernels.expand(rows, x, own.routes, self.up, inner)
        if self.outputs is None:
            kernels.combine(rows, inner, own.routes, self.down, out)
            rank.all_reduce(rows, out)
            return
        rank.all_gather(replace(rows, repeat=self.mixture.picks), own.inner, self.inner)
        kernels.combine(rows, own.inner, own.routes, self.down, rank.columns(out, self.outputs))
        rank.all_gather(rows, out, self.outputs)


def new_mlp_buffers(mlps: Iterable[Mlp], capacity: int) -> MlpBuffers:
    """Buffers for so many rows. MLPs of one kind have one shape."""
    inner = unactivated = mixture = None
    for mlp in {type(mlp): mlp for mlp in mlps}.values():
        if isinstance(mlp, DenseMlp | AdaptedMlp):
            inner = mlp.rank.kernels.buffer(capacity, mlp.inner[-1])
        if isinstance(mlp, AdaptedMlp):
            unactivated = mlp.rank.kernels.buffer(capacity, mlp.unactivated_width)
        if isinstance(mlp, MixtureMlp):
            experts, picks = mlp.mixture.experts, mlp.mixture.picks
            mixture = MixtureBuffers(
                scores=mlp.rank.kernels.buffer(capacity, experts, torch.float32),
                routes=mlp.kernels.new_routes(capacity, experts, picks),
                inner=mlp.rank.kernels.buffer(capacity * picks, mlp.mixture.size),
            )
    return MlpBuffers(inner, unactivated, mixture)
