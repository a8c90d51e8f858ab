"""Llama 2 to 3.3, and the base that most other families amend."""

from lockstep.kernels.arithmetic import power
from lockstep.workers.architectures.architecture import (
    ACTIVATIONS,
    Architecture,
    LayerAttention,
    TensorNames,
    split_hidden,
)
from lockstep.workers.architectures.rope import read_rope
from lockstep.workers.architectures.settings import Settings


def llama(config: Settings) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048)
    config.forbid("per_layer_config")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", "must divide num_attention_heads")
    if "head_dim" in config:
        head_dim = config.count("head_dim")
    else:
        head_dim = split_hidden(config, "hidden_size", "num_attention_heads")
    rope = read_rope(config, head_dim)
    return Architecture(
        names=TensorNames(),
        vocab_size=config.count("vocab_size"),
        max_positions=rope.context_limit(config.count("max_position_embeddings")),
        embedding_size=config.count("hidden_size"),
        hidden_size=config.count("hidden_size"),
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=(LayerAttention(power(head_dim, -0.5), rope),)
        * config.layer_count("num_hidden_layers"),
        tied_head=config.flag("tie_word_embeddings", False),
        norm="rms",
        norm_eps=config.real("rms_norm_eps", 1e-6),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        gated_mlp=True,
        qkv_bias=config.flag("attention_bias", False),
        attention_out_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
    )
