"""Phi-3, Phi-3.5 and Phi-4: Mistral with fused matrices."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture, TensorNames
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.families.mistral import with_window
from lockstep.workers.architectures.rope import rope_settings
from lockstep.workers.architectures.settings import Settings

NAMES = TensorNames(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))


def phi3(config: Settings) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rope = rope_settings(config).values
    if rope["rope_type"] == "yarn":  # this family's first name for LongRoPE
        config = config.with_values(rope_scaling={**rope, "rope_type": "longrope"})
    return replace(with_window(llama(config), config), names=NAMES)
