"""The text models of Qwen2.5-VL and Qwen3-VL.

On text, the three axes of their M-RoPE hold one position, which makes it plain RoPE.
"""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture, without_towers
from lockstep.workers.architectures.families.qwen import qwen2, qwen3, qwen3_moe, text_config
from lockstep.workers.architectures.rope import rope_settings
from lockstep.workers.architectures.settings import Settings

_QWEN3_DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 5e5}


def qwen2_5_vl(config: Settings) -> Architecture:
    text = text_config(config) if "text_config" in config else config
    text = text.with_defaults(
        max_window_layers=80, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6
    )
    if (rope := rope_settings(text).values)["rope_type"] == "mrope":
        plain = {**rope, "rope_type": "default"}
        text = text.with_values(rope_parameters=plain, rope_scaling=None)
    return without_towers(qwen2(text), "visual")


def qwen3_vl(config: Settings) -> Architecture:
    text = text_config(config).with_defaults(**_QWEN3_DEFAULTS, num_key_value_heads=32)
    return without_towers(qwen3(text), "visual")


def qwen3_vl_moe(config: Settings) -> Architecture:
    text = text_config(config).with_defaults(
        **_QWEN3_DEFAULTS, moe_intermediate_size=1408, num_experts_per_tok=4, num_key_value_heads=16
    )
    tied = config.flag("tie_word_embeddings", False)
    model = qwen3_moe(text.with_values(norm_topk_prob=True, tie_word_embeddings=tied))
    assert model.mixture
    mixture = replace(model.mixture, names=replace(model.mixture.names, either_way=True))
    return without_towers(replace(model, mixture=mixture), "visual")
