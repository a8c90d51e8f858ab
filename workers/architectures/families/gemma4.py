"""The text model of Gemma 4: Gemma 3's layers, with wider heads in those that see everything.

E2B and E4B add per-layer embeddings and layers that share a cache, and 26B-A4B adds experts.
"""

import re
from dataclasses import replace

from lockstep.kernels.arithmetic import power
from lockstep.workers.architectures.architecture import (
    ACTIVATIONS,
    Architecture,
    LayerAttention,
    sliding_layers,
    without_towers,
)
from lockstep.workers.architectures.families import gemma
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.layer_inputs import LayerInputs
from lockstep.workers.architectures.mixture import BesideDense, Mixture, MixtureNames, read_mixture
from lockstep.workers.architectures.rope import (
    Rope,
    read_rope,
    rope_settings,
    split_by_window,
    with_default_scaling,
)
from lockstep.workers.architectures.settings import Settings

_DEFAULTS = gemma.DEFAULTS | {
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131_072,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "vocab_size": 262_144,
}
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_NAMES = replace(
    gemma.NAMES, q_norm="self_attn.q_norm", k_norm="self_attn.k_norm", layer_scale="layer_scalar"
)
_TOWERS = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")


def gemma4(config: Settings) -> Architecture:
    return _under_towers(gemma4_text(config.section("text_config")), config)


def gemma4_unified(config: Settings) -> Architecture:
    return _under_towers(gemma4_unified_text(config.section("text_config")), config)


def gemma4_unified_text(config: Settings) -> Architecture:
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    return gemma4_text(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def gemma4_text(config: Settings) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        config.refuse("use_bidirectional_attention", "is not supported")
    # Each layer has a rotation and heads of its own, which `_layers` reads.
    model = llama(
        config.with_values(rope_parameters=None, rope_scaling=None, per_layer_config=None)
    )
    layers = _layers(config, len(model.layers))
    readers = [i for i, layer in enumerate(layers) if layer.cache_of is not None]
    # The published checkpoints keep the matrices that these layers have no use for.
    unused = [rf"layers\.{i}\.self_attn\.[kv]_(proj|norm)\b.*" for i in readers]
    widened = readers if config.flag("use_double_wide_mlp", False) else []
    input_size = config.count("hidden_size_per_layer_input", 0, least=0)
    inputs = LayerInputs(input_size, config.count("vocab_size_per_layer_input", 262_144))
    cap = "final_logit_softcapping"
    return replace(
        model,
        names=replace(_NAMES, ignored="|".join([_NAMES.ignored, *unused])),
        layers=layers,
        mlp_sizes=tuple(model.mlp_size * (1 + (i in widened)) for i in range(len(layers))),
        embedding_scale=power(model.hidden_size, 0.5),
        activation=config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        value_norm=True,
        logit_softcap=config.real(cap) if cap in config else None,
        layer_inputs=inputs if input_size else None,
        mixture=_mixture(config) if config.flag("enable_moe_block", False) else None,
    )


def _under_towers(text: Architecture, config: Settings) -> Architecture:
    """Either level of a multimodal config may tie the head."""
    tied = text.tied_head or config.flag("tie_word_embeddings", True)
    return without_towers(replace(text, tied_head=tied), *_TOWERS)


def _layers(config: Settings, count: int) -> tuple[LayerAttention, ...]:
    sliding = sliding_layers(config, [(i + 1) % 6 > 0 for i in range(count)])
    sliding[-1] = False  # as `transformers` has it, whatever the config says
    full_rope, local_rope = split_by_window(config.with_defaults(rope_theta=1e6), 10_000)
    full_rope = with_default_scaling(full_rope, _FULL_ROPE)
    local_rope = local_rope.with_values(partial_rotary_factor=None)
    values_from_keys = config.flag("attention_k_eq_v", False)
    layers = []
    for slides, sizes in zip(sliding, _head_sizes(config, sliding), strict=True):
        head_dim, kv_heads = sizes.count("head_dim"), sizes.count("num_key_value_heads")
        if config.count("num_attention_heads") % kv_heads:
            sizes.refuse("num_key_value_heads", "must divide num_attention_heads")
        layer = LayerAttention(
            scale=1.0,
            rope=_rope(local_rope if slides else full_rope, head_dim),
            window=config.count("sliding_window") if slides else None,
            head_dim=head_dim,
            kv_heads=kv_heads,
            values_from_keys=values_from_keys and not slides,
        )
        layers.append(layer)
    # Each of the last layers reads the cache of the last layer like it that has one.
    writers = layers[: max(count - config.count("num_kv_shared_layers", 0, least=0), 0)]
    last_writer = {layer: index for index, layer in enumerate(writers)}
    if not set(layers) <= set(writers):
        config.refuse("num_kv_shared_layers", "must leave a layer of each kind with its own cache")
    return (*writers, *(replace(x, cache_of=last_writer[x]) for x in layers[len(writers) :]))


def _rope(config: Settings, head_dim: int) -> Rope:
    """Its pairs always span the head. A narrower rotation would pair other values than training."""
    rope = read_rope(config, head_dim)
    if rope.dim < head_dim and rope.scaling:
        rope_settings(config).refuse(
            "rope_type", "cannot turn a part of Gemma 4's heads: give 'proportional' a factor"
        )
    return replace(rope, dim=head_dim)


def _head_sizes(config: Settings, sliding: list[bool]) -> list[Settings]:
    """Each layer's settings, which Google states by kind and `transformers` by index."""
    if "per_layer_config" not in config.values:  # A null one makes all the layers alike.
        full = config.with_values(head_dim=config.count("global_head_dim", 512))
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            full = full.with_values(num_key_value_heads=config.count("num_global_key_value_heads"))
        return [config if slides else full for slides in sliding]
    listed, sizes = config.section("per_layer_config"), {}
    for key in listed.values:
        others = listed.section(key).values.keys() - {"head_dim", "num_key_value_heads"}
        if others or not re.fullmatch(r"\d{1,9}", str(key)):
            listed.refuse(key, "must give a layer's head_dim or num_key_value_heads, and no more")
        sizes[int(key)] = listed.section(key).with_defaults(**config.values)
    return [sizes.get(index, config) for index in range(len(sliding))]


def _mixture(config: Settings) -> Mixture:
    size = config.count("moe_intermediate_size")
    return replace(
        read_mixture(config, None, size, renormalize=True, picks_key="top_k_experts"),
        names=MixtureNames(block="", router="router.proj", expert_scales="router.per_expert_scale"),
        beside_dense=BesideDense(),
    )
