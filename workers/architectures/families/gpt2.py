"""GPT-2: learned positions, layer norms, and matrices stored transposed."""

from lockstep.kernels.arithmetic import power
from lockstep.workers.architectures.architecture import (
    ACTIVATIONS,
    Architecture,
    LayerAttention,
    TensorNames,
    split_hidden,
)
from lockstep.workers.architectures.settings import Settings

NAMES = TensorNames(
    prefixes=("transformer.",),
    ignored=r"h\.\d+\.attn\.(masked_)?bias",
    transposed=True,
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    mixer_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
)


def gpt2(config: Settings) -> Architecture:
    config.forbid("add_cross_attention", "rope_scaling")
    hidden_size, head_dim = config.count("n_embd"), split_hidden(config, "n_embd", "n_head")
    scale = power(head_dim, -0.5) if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    depths = range(1, config.layer_count("n_layer") + 1)
    return Architecture(
        names=NAMES,
        vocab_size=config.count("vocab_size"),
        max_positions=config.count("n_positions", 1024),
        embedding_size=hidden_size,
        hidden_size=hidden_size,
        mlp_size=config.count("n_inner", 4 * hidden_size),
        heads=config.count("n_head"),
        kv_heads=config.count("n_head"),
        head_dim=head_dim,
        layers=tuple(LayerAttention(scale / depth if by_depth else scale) for depth in depths),
        tied_head=config.flag("tie_word_embeddings", True),
        norm="layer",
        norm_eps=config.real("layer_norm_epsilon", 1e-5),
        activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
        gated_mlp=False,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )
