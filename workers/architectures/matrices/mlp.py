"""Where a layer's MLP and its experts are in a checkpoint. No torch."""

from dataclasses import replace
from typing import NamedTuple

from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.projections import Projection


class MlpProjections(NamedTuple):
    """A dense MLP, or one expert."""

    size: int
    matrices: tuple[Projection, ...]  # any gate, then up, then down


class MixtureProjections(NamedTuple):
    """All of a mixture but its routed experts."""

    router: Projection
    shared: MlpProjections | None
    shared_gate: Projection | None
    latent: tuple[Projection, Projection] | None  # into the experts' width, and out of it


def dense_mlp_projections(arch: Architecture, layer: int) -> MlpProjections:
    names, hidden = arch.names, arch.hidden_size
    at = f"{names.layers}.{layer}."
    size = arch.mlp_sizes[layer] if arch.mlp_sizes else arch.mlp_size
    kind = (arch.mlp_bias, names.transposed)
    openings = [Projection(at + name, size, hidden, *kind) for name in names.mlp_in]
    if arch.gated_mlp and len(openings) == 1:
        firsts = (size, 0) if names.gate_is_last else (0, size)
        openings = [replace(openings[0], outputs=2 * size, first=first) for first in firsts]
    has_bias = arch.mlp_bias or arch.mlp_out_bias
    closing = Projection(at + names.mlp_out, hidden, size, has_bias, names.transposed)
    return MlpProjections(size, (*openings, closing))


def _block(arch: Architecture, layer: int, stacked: bool) -> str:
    assert arch.mixture
    names = arch.mixture.names
    return f"{arch.names.layers}.{layer}.{(stacked and names.stacked_block) or names.block}"


def _expert(arch: Architecture, at: str, size: int, width: int, bias: bool) -> MlpProjections:
    """An expert with a module for each matrix."""
    assert arch.mixture
    *openings, down = (f"{at}.{name}" for name in arch.mixture.names.expert[not arch.gated_mlp :])
    ups = (Projection(name, size, width, bias) for name in openings)
    return MlpProjections(size, (*ups, Projection(down, width, size, bias)))


def mixture_projections(arch: Architecture, layer: int, stacked: bool) -> MixtureProjections:
    assert arch.mixture
    mixture, names, hidden = arch.mixture, arch.mixture.names, arch.hidden_size
    at = _block(arch, layer, stacked)
    shared = shared_gate = latent = None
    if mixture.shared_size:
        shared = _expert(arch, at + names.shared, mixture.shared_size, hidden, arch.mlp_bias)
        shared_gate = Projection(at + names.shared_gate, 1, hidden) if names.shared_gate else None
    if width := mixture.latent_size:
        latent = (
            Projection(at + names.latent_in, width, hidden, arch.mlp_bias),
            Projection(at + names.latent_out, hidden, width, arch.mlp_bias),
        )
    router = Projection(at + names.router, mixture.experts, hidden, mixture.bias)
    return MixtureProjections(router, shared, shared_gate, latent)


def stacked_experts_name(arch: Architecture, layer: int) -> str:
    """The tensor that holds every expert's up and any gate, in a checkpoint that stacks them."""
    return f"{_block(arch, layer, True)}experts.{'gate_up_proj' if arch.gated_mlp else 'up_proj'}"


def expert_projections(arch: Architecture, layer: int, stacked: bool) -> list[MlpProjections]:
    assert arch.mixture
    mixture, names, at = arch.mixture, arch.mixture.names, f"{_block(arch, layer, stacked)}experts"
    count, size, width = mixture.experts, mixture.size, mixture.latent_size or arch.hidden_size
    if not stacked:
        return [_expert(arch, f"{at}.{i}", size, width, mixture.bias) for i in range(count)]
    kind, sides = (mixture.bias, names.transposed), 1 + arch.gated_mlp
    step, apart = (sides, 1) if names.interleaved else (1, size)
    both = Projection(stacked_experts_name(arch, layer), sides * size, width, *kind, step=step)
    matrices = [replace(both, first=side * apart) for side in range(sides)]
    matrices.append(Projection(f"{at}.down_proj", width, size, *kind))
    return [
        MlpProjections(size, tuple(replace(matrix, stacked=(i, count)) for matrix in matrices))
        for i in range(count)
    ]


def adaptable_mlp_projections(arch: Architecture, layer: int) -> list[Projection]:
    """The matrices that every token passes through, but for routers. LoRA may change these."""
    mixture = arch.mixture if arch.has_experts(layer) else None
    if mixture is None or mixture.beside_dense:
        return list(dense_mlp_projections(arch, layer).matrices)
    found = mixture_projections(arch, layer, stacked=False)
    return [*(found.shared.matrices if found.shared else ()), *(found.latent or ())]
