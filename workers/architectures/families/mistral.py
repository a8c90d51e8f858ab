"""Mistral and Ministral, which are Llama with a sliding window, and the models built on them."""

from collections.abc import Callable
from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture, sliding_layers, without_towers
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.mixture import MixtureNames, read_mixture
from lockstep.workers.architectures.rope import QueryGrowth, rope_settings, with_default_scaling
from lockstep.workers.architectures.settings import Settings

_MINISTRAL3_YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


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


def ministral3(config: Settings) -> Architecture:
    """Its queries grow with their position, once that is past the trained context."""
    config = with_default_scaling(config, _MINISTRAL3_YARN).with_defaults(
        head_dim=128,
        max_position_embeddings=262_144,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        sliding_window=None,
    )
    model, rope = mistral(config), rope_settings(config)
    if not rope.values.get("llama_4_scaling_beta"):
        return model
    trained = rope.count("original_max_position_embeddings")
    growth = QueryGrowth(rope.real("llama_4_scaling_beta"), trained)
    layers = (replace(layer, query_growth=growth) for layer in model.attention_layers)
    return replace(model, layers=tuple(layers))


def mistral3(config: Settings) -> Architecture:
    """Any of these text models under a vision tower."""
    text = config.section("text_config")
    families = {"mistral": mistral, "ministral": mistral, "ministral3": ministral3}
    model = text.choice("model_type", families, "mistral")(text)
    model = replace(model, tied_head=model.tied_head or config.flag("tie_word_embeddings", True))
    return without_towers(model, "vision_tower", "multi_modal_projector")


def with_window(
    model: Architecture, config: Settings, by_default: Callable[[int], bool] = lambda layer: True
) -> Architecture:
    """Apply `sliding_window`, if set, as `layer_types` says, or else as `by_default` does."""
    if "sliding_window" not in config:
        return model
    sliding = sliding_layers(config, list(map(by_default, range(len(model.layers)))))
    layers = (
        replace(layer, window=config.count("sliding_window")) if slides else layer
        for layer, slides in zip(model.attention_layers, sliding, strict=True)
    )
    return replace(model, layers=tuple(layers))
