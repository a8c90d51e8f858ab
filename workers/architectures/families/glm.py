"""GLM-4, which rotates neighbouring pairs in half of each head. GLM-4-0414 adds output norms."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture, TensorNames
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.settings import Settings


def glm(config: Settings) -> Architecture:
    config = config.with_defaults(
        attention_bias=True,
        head_dim=128,
        max_position_embeddings=131_072,
        num_key_value_heads=2,
        partial_rotary_factor=0.5,
        rms_norm_eps=1.5625e-7,
    )
    model = llama(config)
    layer = model.attention_layers[0]
    assert layer.rope is not None
    return replace(
        model,
        names=TensorNames(mlp_in=("mlp.gate_up_proj",)),
        layers=(replace(layer, rope=replace(layer.rope, interleaved=True)),) * len(model.layers),
        attention_out_bias=False,
    )


def glm4(config: Settings) -> Architecture:
    model = glm(config)
    names = replace(
        model.names,
        mixer_out_norm="post_self_attn_layernorm",
        mlp_out_norm="post_mlp_layernorm",
    )
    return replace(model, names=names)
