"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped SwiGLU."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture, TensorNames
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.families.mistral import with_window
from lockstep.workers.architectures.mixture import MixtureNames, read_mixture
from lockstep.workers.architectures.rope import with_default_scaling
from lockstep.workers.architectures.settings import Settings

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def gpt_oss(config: Settings) -> Architecture:
    config = with_default_scaling(config, _YARN).with_defaults(
        attention_bias=True,
        head_dim=64,
        max_position_embeddings=131_072,
        num_experts_per_tok=4,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        sliding_window=128,
    )
    model = with_window(llama(config), config, lambda layer: layer % 2 == 0)
    mixture = replace(
        read_mixture(config, 128, model.mlp_size, renormalize=True),
        names=MixtureNames(router="router", transposed=True, interleaved=True),
        bias=True,
        clamp=(config.real("swiglu_alpha", 1.702), config.real("swiglu_limit", 7.0)),
    )
    names = TensorNames(sinks="self_attn.sinks")
    return replace(model, names=names, mixture=mixture, unstated_dtype="bfloat16")
