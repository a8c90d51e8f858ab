"""Mistral: Llama with a sliding window. Mixtral: Mistral with experts."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture, sliding_layers
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.mixture import MixtureNames, read_mixture
from lockstep.workers.architectures.settings import Settings


def mistral(config: Settings) -> Architecture:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    return with_window(llama(config), config)


def mixtral(config: Settings) -> Architecture:
    config = config.with_defaults(sliding_window=None, rms_norm_eps=1e-5, num_experts_per_tok=2)
    model = mistral(config.with_defaults(rope_theta=1e6))
    names = MixtureNames("block_sparse_moe.", stacked_block="mlp.", expert=("w1", "w3", "w2"))
    mixture = read_mixture(config, 8, model.mlp_size, renormalize=True)
    return replace(model, mixture=replace(mixture, names=names))


def with_window(model: Architecture, config: Settings, first_layer: int = 0) -> Architecture:
    """Apply `sliding_window`, if set, from `first_layer` on or as `layer_types` says."""
    if "sliding_window" not in config:
        return model
    sliding = sliding_layers(config, [i >= first_layer for i in range(len(model.layers))])
    layers = (
        replace(layer, window=config.count("sliding_window")) if slides else layer
        for layer, slides in zip(model.attention_layers, sliding, strict=True)
    )
    return replace(model, layers=tuple(layers))
