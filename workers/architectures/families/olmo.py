"""OLMo, whose norms have no weights. OLMo 2 and 3 norm each half's output, and not its input."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture, TensorNames
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.families.mistral import with_window
from lockstep.workers.architectures.rope import read_rope, rope_settings, split_by_window
from lockstep.workers.architectures.settings import Settings

_NAMES_2 = TensorNames(
    mixer_norm=None,
    q_norm="self_attn.q_norm",
    k_norm="self_attn.k_norm",
    mixer_out_norm="post_attention_layernorm",
    mlp_norm=None,
    mlp_out_norm="post_feedforward_layernorm",
)


def olmo(config: Settings) -> Architecture:
    clip = config.real("clip_qkv") if "clip_qkv" in config else None
    return replace(llama(config), norm="layer", norm_eps=1e-5, norm_weights=False, qkv_clip=clip)


def olmo2(config: Settings) -> Architecture:
    model = llama(config.with_defaults(rms_norm_eps=1e-5))
    return replace(model, names=_NAMES_2, norms_span_heads=True)


def olmo3(config: Settings) -> Architecture:
    """Three layers in four have a window, and those rotate without any scaling."""
    config = config.with_defaults(rope_theta=5e5, sliding_window=4096)
    full, local = split_by_window(config, rope_settings(config).real("rope_theta"))
    if "rope_type" in config.section("rope_parameters"):  # as `transformers` 5.0 saved them
        full = config
    model = with_window(olmo2(full), config, lambda layer: (layer + 1) % 4 > 0)
    rope = read_rope(local, model.head_dim)
    layers = (replace(x, rope=rope) if x.window else x for x in model.attention_layers)
    return replace(model, layers=tuple(layers))
