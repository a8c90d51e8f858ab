"""Reads one rank's share of a layer's MLP or experts, and packs it."""

from dataclasses import replace

import torch

from lockstep.kernels.arithmetic import power
from lockstep.kernels.extensions import ClampedSwiglu, ExpertKernels, Routing
from lockstep.kernels.interface import Norm, Weight
from lockstep.workers.architectures.matrices.mlp import (
    MixtureProjections,
    MlpProjections,
    dense_mlp_projections,
    expert_projections,
    mixture_projections,
    stacked_experts_name,
)
from lockstep.workers.architectures.mixture import BesideDense, Mixture
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.shares import split_columns
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.blocks.packer import require
from lockstep.workers.models.mlp import (
    AdaptedMlp,
    DenseMlp,
    LatentMixtureMlp,
    MixtureMlp,
    Mlp,
    PairedMlp,
    RoutedExperts,
)


def build_mlp(make: PartMaker, checkpoint: Checkpoint, layer: int) -> Mlp:
    """The second half of a layer."""
    arch, mixture = make.arch, make.arch.mixture
    if not (mixture and arch.has_experts(layer)):
        return _dense(make, dense_mlp_projections(arch, layer))
    name = stacked_experts_name(arch, layer)
    stacked = checkpoint.stores(name) or checkpoint.stores(f"{name}_blocks")
    both = (name, name.replace("gate_up", "down"))
    if mixture.names.either_way and all(map(checkpoint.stores, both)):
        shapes = [checkpoint.shape_of(each)[1:2] for each in both]
        names = replace(
            mixture.names, transposed=shapes != [(2 * mixture.size,), (arch.hidden_size,)]
        )
        arch = replace(arch, mixture=replace(mixture, names=names))
    found = mixture_projections(arch, layer, stacked)
    experts = expert_projections(arch, layer, stacked)
    for alike in zip(*(expert.matrices for expert in experts), strict=True):
        make.packer.matrices.check_alike(alike, "a layer's experts")
    beside = dense_mlp_projections(arch, layer) if mixture.beside_dense else found.shared
    routed = _routed(make, mixture, layer, found, experts, beside)
    shared = _dense(make, beside, joining=routed) if beside else None
    if shared and mixture.beside_dense:
        return _paired(make, layer, routed, shared, mixture.beside_dense)
    if found.latent:
        return _latent(make, routed, shared, *found.latent)
    gate = _scorer(make, found.shared_gate) if found.shared_gate else None
    return MixtureMlp(routed, shared, gate)


def _dense(make: PartMaker, mlp: MlpProjections, joining: RoutedExperts | None = None) -> Mlp:
    """One that is `joining` routed experts leaves it to them to pass its output between ranks."""
    arch, rank, inner = make.arch, make.rank, make.inner_shares(mlp.size)
    *openings, closing = make.renumbered(*mlp.matrices)
    *gates, up = (Piece(source, rank.share(inner)) for source in openings)
    if joining:
        down = make.divided(closing, inner, by_inputs=joining.outputs is None).own_part
    else:
        down = make.closing(closing, inner)
    if make.activates_apart:
        both = make.product([up, *gates])
        return AdaptedMlp(rank, both, arch.activation, arch.gated_mlp, inner, down)
    return DenseMlp(rank, _activated(make, up, *gates), inner, down)


def _activated(make: PartMaker, up: Piece, gate: Piece | None = None) -> Weight:
    return make.packer.pack([up], make.quantization, activation=make.arch.activation, gate=gate)


def _scorer(make: PartMaker, source: Projection) -> Weight:
    """Never quantized at load: it is tiny, and an error in it picks another expert."""
    return make.packer.pack([Piece(source, range(source.outputs))], None)


def _routed(
    make: PartMaker,
    mixture: Mixture,
    layer: int,
    found: MixtureProjections,
    experts: list[MlpProjections],
    beside: MlpProjections | None,
) -> RoutedExperts:
    """An MLP `beside` the experts shares their exchange, so it must be divided as they are."""
    rank, packer = make.rank, make.packer
    kernels = require(rank.kernels, ExpertKernels, "a mixture of experts")  # type: ignore[type-abstract]
    matrices = [make.renumbered(*expert.matrices) for expert in experts]
    inner, width = make.inner_shares(mixture.size), matrices[0][-1].outputs
    own, outputs = rank.share(inner), None
    # Once they are renumbered, all the experts have their groups in the same places.
    by_inputs = make.sums_shares(matrices[0][-1], inner)
    if found.latent:
        by_inputs &= make.sums_shares(found.latent[1], make.inner_shares(width))
    if beside:
        closing = make.renumbered(*beside.matrices)[-1]
        by_inputs &= make.sums_shares(closing, make.inner_shares(beside.size))
    if by_inputs:
        rows, inputs = range(width), own
    else:
        outputs = split_columns(width, rank.group_size)
        rows, inputs = rank.share(outputs), None
    up = kernels.join_experts(
        [_activated(make, *(Piece(p, own) for p in reversed(m[:-1]))) for m in matrices],
        mixture.clamp and ClampedSwiglu(*mixture.clamp),
    )
    down = kernels.join_experts(
        [packer.pack([Piece(m[-1], rows)], make.quantization, inputs=inputs) for m in matrices]
    )
    packer.resident += [up, down]
    # `transformers` holds a sigmoid router in f32 whatever the model's dtype is, and saves it so.
    router = packer.pack_unrounded(found.router) if mixture.sigmoid else _scorer(make, found.router)
    routing = _routing(make, mixture, layer, found.router)
    return RoutedExperts(rank, kernels, mixture, router, routing, up, inner, down, outputs)


def _routing(make: PartMaker, mixture: Mixture, layer: int, router: Projection) -> Routing:
    names, count, packer = mixture.names, mixture.experts, make.packer
    bias = scales = None
    if mixture.sigmoid:
        bias = packer.vector(f"{router.name}.e_score_correction_bias", count)
    if names.expert_scales:
        name = f"{make.arch.names.layers}.{layer}.{names.block}{names.expert_scales}"
        scales = packer.vector(name, count).mul_(mixture.scale)
    elif mixture.scale != 1:
        device = make.rank.kernels.device
        scales = torch.full((count,), mixture.scale, dtype=torch.float32, device=device)
        packer.resident.append(scales)
    return Routing(mixture.renormalize, bias, mixture.groups, mixture.kept_groups, scales)


def _latent(
    make: PartMaker,
    routed: RoutedExperts,
    shared: Mlp | None,
    narrow: Projection,
    widen: Projection,
) -> Mlp:
    width = narrow.outputs
    if routed.outputs is None:  # Every rank narrows for itself, which spares an exchange.
        whole = make.product([Piece(narrow, range(width))])
        part = make.divided(widen, make.inner_shares(width), by_inputs=True).own_part
        return LatentMixtureMlp(routed, width, whole, part, shared, None)
    outputs = split_columns(widen.outputs, make.rank.group_size)
    part = make.divided(widen, None).own_part
    return LatentMixtureMlp(routed, width, make.divided(narrow, None), part, shared, outputs)


def _paired(
    make: PartMaker, layer: int, routed: RoutedExperts, dense: Mlp, names: BesideDense
) -> Mlp:
    arch, hidden = make.arch, make.arch.hidden_size
    at = f"{arch.names.layers}.{layer}."
    weight = make.packer.vector(at + names.router_scale, hidden).mul_(power(hidden, -0.5))
    return PairedMlp(
        routed=routed,
        router_norm=Norm("rms", weight, None, arch.norm_eps),
        norm=make.norm(at + names.norm, hidden),
        out_norm=make.norm(at + names.out_norm, hidden),
        dense=dense,
        dense_out_norm=make.norm(at + names.dense_out_norm, hidden),
    )
