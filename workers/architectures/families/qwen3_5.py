"""Qwen3.5 and Qwen3-Next, in which most layers are gated delta nets and the rest gated attention.

On text, the three axes of Qwen3.5's M-RoPE hold one position, which makes it plain RoPE.
"""

from dataclasses import replace

from lockstep.workers.architectures.architecture import (
    Architecture,
    LayerAttention,
    TensorNames,
    without_towers,
)
from lockstep.workers.architectures.draft_heads import DraftHead, mtp_head
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.families.qwen import text_config, with_experts
from lockstep.workers.architectures.mixture import Mixture, MixtureNames, read_mixture
from lockstep.workers.architectures.recurrent import LayerRecurrence, read_delta_net
from lockstep.workers.architectures.settings import Settings

NAMES = TensorNames(
    ignored=rf"{TensorNames.ignored}|mtp\..*",
    q_norm="self_attn.q_norm",
    k_norm="self_attn.k_norm",
)


def qwen3_5_text(config: Settings) -> Architecture:
    # Tools that save the text model alone often keep the names that it had beside the tower.
    model = _hybrid(config.with_defaults(num_key_value_heads=4), fused=False)
    return without_towers(model, "visual")


def qwen3_5_moe_text(config: Settings) -> Architecture:
    config = config.with_defaults(num_key_value_heads=2, num_experts_per_tok=8)
    mixture = _mixture(config, experts=256, renormalize=True)
    model = qwen3_5_text(config.with_values(intermediate_size=mixture.size))
    return replace(model, mixture=mixture)


def qwen3_5(config: Settings) -> Architecture:
    return qwen3_5_text(text_config(config))


def qwen3_5_moe(config: Settings) -> Architecture:
    return qwen3_5_moe_text(text_config(config))


def qwen3_next(config: Settings) -> Architecture:
    config = config.with_defaults(num_key_value_heads=2, num_experts_per_tok=10)
    model = _hybrid(config, fused=True)
    if not config.count("num_experts", 512, least=0):
        return model
    mixture = _mixture(config, experts=512, renormalize=config.flag("norm_topk_prob", True))
    return with_experts(model, config, mixture)


def _mixture(config: Settings, experts: int, renormalize: bool) -> Mixture:
    return replace(
        read_mixture(config, experts, config.count("moe_intermediate_size", 512), renormalize),
        shared_size=config.count("shared_expert_intermediate_size", 512),
        names=MixtureNames(shared="shared_expert", shared_gate="shared_expert_gate"),
    )


def _hybrid(config: Settings, fused: bool) -> Architecture:
    config = config.with_defaults(
        head_dim=256, max_position_embeddings=32_768, partial_rotary_factor=0.25
    )
    if not config.flag("attn_output_gate", True):
        config.refuse("attn_output_gate", "is not supported")
    model = llama(config)
    mixers: dict[str, LayerAttention | LayerRecurrence] = {
        "linear_attention": read_delta_net(config, fused),
        "full_attention": replace(model.attention_layers[0], gated=True),
    }
    every, count = config.count("full_attention_interval", 4), len(model.layers)
    usual = ["linear_attention" if (i + 1) % every else "full_attention" for i in range(count)]
    kinds = config.choices("layer_types", mixers, usual)
    if len(kinds) < count:
        config.refuse("layer_types", f"must name all {count} layers")
    return replace(model, names=NAMES, layers=tuple(kinds[:count]), norm_offset=1.0)


def mtp(config: Settings, model: Architecture) -> DraftHead:
    """One layer of gated attention, with the model's kind of MLP."""
    text = config.section("text_config") if "text_config" in config else config
    text.forbid("mtp_use_dedicated_embeddings")
    if not model.attention_layers:
        text.refuse("layer_types", "must hold a full_attention layer, after which the head is made")
    block = replace(
        model,
        names=replace(model.names, layers="mtp.layers"),
        layers=model.attention_layers[:1],
        mixture=model.mixture and replace(model.mixture, dense_layers=frozenset()),
    )
    return mtp_head(
        block,
        range(1),
        "mtp.",
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        joiner="mtp.fc",
        final_norm="mtp.norm",
    )
