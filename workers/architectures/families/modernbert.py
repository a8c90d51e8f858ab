"""ModernBERT: an encoder that norms before a block, rotates, and mixes windows with full layers."""

from typing import TYPE_CHECKING

from lockstep.kernels.arithmetic import power
from lockstep.workers.architectures.architecture import (
    ACTIVATIONS,
    Architecture,
    LayerAttention,
    TensorNames,
    sliding_layers,
    split_hidden,
)
from lockstep.workers.architectures.families.poolers import label_names, with_pooling
from lockstep.workers.architectures.pooling import Dense, HeadNorm, Pooler
from lockstep.workers.architectures.rope import read_rope, split_by_window
from lockstep.workers.architectures.settings import Settings

if TYPE_CHECKING:
    from lockstep.kernels.spans import PoolMode

NAMES = TensorNames(
    ignored=r"(head|decoder)\..*",
    embedding="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    final_norm="final_norm",
    mixer_norm="attn_norm",
    qkv=("attn.Wqkv",),
    attention_out="attn.Wo",
    mlp_norm="mlp_norm",
    mlp_in=("mlp.Wi",),
    mlp_out="mlp.Wo",
)
_POOLS: dict[str, "PoolMode"] = {"cls": "first", "mean": "mean"}


def modernbert(config: Settings) -> Architecture:
    config = config.with_defaults(
        hidden_size=768, num_attention_heads=12, num_hidden_layers=22, max_position_embeddings=8192
    )
    config.forbid("rope_scaling")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = split_hidden(config, "hidden_size", "num_attention_heads")
    theta = config.real("global_rope_theta", 160_000)
    # A null for the windowed layers gives them the other layers' base.
    local_theta = config.with_defaults(local_rope_theta=10_000).real("local_rope_theta", theta)
    ropes = split_by_window(config.with_values(rope_theta=theta), local_theta)
    windows = (None, config.count("local_attention", 128) // 2 + 1)
    full, local = (
        LayerAttention(power(head_dim, -0.5), read_rope(rope, head_dim), window, causal=False)
        for rope, window in zip(ropes, windows, strict=True)
    )
    period = config.count("global_attn_every_n_layers", 3)
    usual = [index % period > 0 for index in range(config.layer_count("num_hidden_layers"))]
    model = Architecture(
        names=NAMES,
        vocab_size=config.count("vocab_size", 50_368),
        max_positions=config.count("max_position_embeddings"),
        embedding_size=hidden,
        hidden_size=hidden,
        mlp_size=config.count("intermediate_size", 1152),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=tuple(local if slides else full for slides in sliding_layers(config, usual)),
        tied_head=False,
        norm="layer",
        norm_eps=config.real("norm_eps", 1e-5),
        norm_bias=config.flag("norm_bias", False),
        activation=config.choice("hidden_activation", ACTIVATIONS, "gelu"),
        gated_mlp=True,
        qkv_bias=config.flag("attention_bias", False),
        attention_out_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
    )
    activation = config.choice("classifier_activation", ACTIVATIONS, "gelu")
    stages = (
        Dense("head.dense", hidden, config.flag("classifier_bias", False), activation),
        HeadNorm("head.norm", model.norm_eps, model.norm_bias),
        Dense("classifier", len(label_names(config))),
    )
    mode = config.choice("classifier_pooling", _POOLS, "cls")
    return with_pooling(model, config, Pooler((mode,), stages))
