"""The matrices of all of a model's layers, which adapters may change. No torch."""

from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.latent import LayerLatentAttention
from lockstep.workers.architectures.matrices.attention import attention_projections
from lockstep.workers.architectures.matrices.latent import latent_projections
from lockstep.workers.architectures.matrices.mlp import adaptable_mlp_projections
from lockstep.workers.architectures.matrices.recurrent import recurrent_projections
from lockstep.workers.architectures.projections import Projection
from lockstep.workers.architectures.recurrent import LayerRecurrence


def layer_matrices(arch: Architecture) -> dict[str, Projection]:
    """By name, the layers' matrices that every token passes through, but for routers."""
    targets = []
    for layer, mixer in enumerate(arch.layers):
        if isinstance(mixer, LayerRecurrence):
            targets += recurrent_projections(arch, layer, range(1)).sources
        elif isinstance(mixer, LayerLatentAttention):
            targets += latent_projections(arch, layer).adaptable
        elif mixer:
            attention = attention_projections(arch, layer)
            targets += [*attention.qkv, attention.out]
        if layer not in arch.without_mlp:
            targets += adaptable_mlp_projections(arch, layer)
        if inputs := arch.layer_inputs:
            at, hidden = f"{arch.names.layers}.{layer}.", arch.hidden_size
            targets += [inputs.for_all(len(arch.layers), hidden), *inputs.of_layer(at, hidden)]
    return {target.name: target for target in targets}
