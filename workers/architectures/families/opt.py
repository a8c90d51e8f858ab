"""OPT. The 350M model norms after each block, and has embeddings narrower than its layers."""

from lockstep.kernels.arithmetic import power
from lockstep.workers.architectures.architecture import (
    ACTIVATIONS,
    Architecture,
    LayerAttention,
    TensorNames,
    split_hidden,
)
from lockstep.workers.architectures.settings import Settings


def opt(config: Settings) -> Architecture:
    config.forbid("rope_scaling")
    if not config.flag("layer_norm_elementwise_affine", True):
        config.refuse("layer_norm_elementwise_affine", "is not supported")
    hidden_size = config.count("hidden_size")
    embedding_size = config.count("word_embed_proj_dim", hidden_size)
    head_dim = split_hidden(config, "hidden_size", "num_attention_heads")
    pre_norm, bias = config.flag("do_layer_norm_before", True), config.flag("enable_bias", True)
    has_final_norm = pre_norm and not config.flag("_remove_final_layer_norm", False)
    names = TensorNames(
        prefixes=("model.", "decoder."),
        ignored="version",
        positions="embed_positions",
        project_in="project_in" if embedding_size != hidden_size else None,
        project_out="project_out" if embedding_size != hidden_size else None,
        final_norm="final_layer_norm" if has_final_norm else None,
        mixer_norm="self_attn_layer_norm",
        attention_out="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp_in=("fc1",),
        mlp_out="fc2",
    )
    return Architecture(
        names=names,
        vocab_size=config.count("vocab_size"),
        max_positions=config.count("max_position_embeddings", 2048),
        embedding_size=embedding_size,
        hidden_size=hidden_size,
        mlp_size=config.count("ffn_dim"),
        heads=config.count("num_attention_heads"),
        kv_heads=config.count("num_attention_heads"),
        head_dim=head_dim,
        layers=(LayerAttention(power(head_dim, -0.5)),) * config.layer_count("num_hidden_layers"),
        tied_head=config.flag("tie_word_embeddings", True),
        position_offset=2,
        norm="layer",
        norm_eps=1e-5,
        post_norm=not pre_norm,
        activation=config.choice("activation_function", ACTIVATIONS, "relu"),
        gated_mlp=False,
        qkv_bias=bias,
        attention_out_bias=bias,
        mlp_bias=bias,
    )
