"""Gemma 2 and the text model of Gemma 3: norms on both sides of a block, and mixed windows."""

from dataclasses import replace

from lockstep.kernels.arithmetic import power
from lockstep.workers.architectures.architecture import (
    ACTIVATIONS,
    Architecture,
    LayerAttention,
    TensorNames,
    sliding_layers,
    without_towers,
)
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.rope import Rope, read_rope, split_by_window
from lockstep.workers.architectures.settings import Settings

# Gemma 3's published configs leave out whatever equals these.
DEFAULTS = {
    "head_dim": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
NAMES = TensorNames(
    mixer_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def gemma2(config: Settings) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    return _gemma(config, period=2, local_rope=None)


def gemma3_text(config: Settings) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=131_072, rope_theta=1e6, vocab_size=262_208
    )
    full, local = split_by_window(config, config.real("rope_local_base_freq", 10_000))
    model = _gemma(
        full,
        period=config.count("sliding_window_pattern", 6),
        local_rope=read_rope(local, config.count("head_dim", 256)),
    )
    names = replace(NAMES, q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
    # Unlike other families' configs, this one's length is already scaled.
    return replace(model, names=names, max_positions=config.count("max_position_embeddings"))


def gemma3(config: Settings) -> Architecture:
    model = gemma3_text(config.section("text_config"))
    return without_towers(model, "vision_tower", "multi_modal_projector")


def _gemma(config: Settings, period: int, local_rope: Rope | None) -> Architecture:
    config = config.with_defaults(**DEFAULTS)
    config.forbid("use_bidirectional_attention")
    model = llama(config)
    scale = power(config.real("query_pre_attn_scalar", 256), -0.5)
    full = LayerAttention(scale, model.attention_layers[0].rope)
    local = LayerAttention(
        full.scale, local_rope or full.rope, config.count("sliding_window", 4096)
    )
    sliding = sliding_layers(config, [(i + 1) % period > 0 for i in range(len(model.layers))])
    attention_cap, logit_cap = (
        config.real(key) if key in config else None
        for key in ("attn_logit_softcapping", "final_logit_softcapping")
    )
    return replace(
        model,
        names=NAMES,
        layers=tuple(local if slides else full for slides in sliding),
        embedding_scale=power(model.hidden_size, 0.5),
        norm_offset=1.0,
        activation=config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        attention_softcap=attention_cap,
        logit_softcap=logit_cap,
    )
