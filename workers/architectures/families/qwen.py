"""Qwen2 and 2.5, which bias Q, K and V, and Qwen3, which norms Q and K and may have experts."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture, TensorNames
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.families.mistral import with_window
from lockstep.workers.architectures.mixture import Mixture, read_mixture
from lockstep.workers.architectures.settings import Settings


def qwen2(config: Settings) -> Architecture:
    return replace(_qwen(config), qkv_bias=True, attention_out_bias=False)


def qwen3(config: Settings) -> Architecture:
    names = TensorNames(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
    return replace(_qwen(config.with_defaults(head_dim=128)), names=names)


def qwen3_moe(config: Settings) -> Architecture:
    config = config.with_defaults(num_key_value_heads=4, head_dim=None, num_experts_per_tok=8)
    model = qwen3(config.with_values(max_window_layers=0))
    size = config.count("moe_intermediate_size", 768)
    mixture = read_mixture(config, 128, size, config.flag("norm_topk_prob", False))
    return with_experts(model, config, mixture)


def with_experts(model: Architecture, config: Settings, mixture: Mixture) -> Architecture:
    """The model with `mixture` in all the layers that the config does not keep dense."""
    listed = config.values.get("mlp_only_layers") or []
    every = config.count("decoder_sparse_step", 1)
    if not isinstance(listed, list):
        config.refuse("mlp_only_layers", "must be a list")
    dense = frozenset(i for i in range(len(model.layers)) if i in listed or (i + 1) % every)
    return replace(model, mixture=replace(mixture, dense_layers=dense))


def text_config(config: Settings) -> Settings:
    """Either level of a multimodal config may tie the head."""
    text = config.section("text_config")
    tied = any(level.flag("tie_word_embeddings", False) for level in (config, text))
    return text.with_values(tie_word_embeddings=tied)


def _qwen(config: Settings) -> Architecture:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096)
    if not config.flag("use_sliding_window", False):
        return llama(config)
    first = config.count("max_window_layers", 28, least=0)
    return with_window(llama(config), config, lambda layer: layer >= first)
