"""Qwen2 and 2.5, which bias Q, K and V, and Qwen3, which norms Q and K."""

from dataclasses import replace

from lockstep.workers.models.architecture import Architecture, TensorNames
from lockstep.workers.models.families.llama import llama
from lockstep.workers.models.families.mistral import with_window
from lockstep.workers.models.settings import Settings


def qwen2(config: Settings) -> Architecture:
    return replace(_qwen(config), qkv_bias=True, attention_out_bias=False)


def qwen3(config: Settings) -> Architecture:
    names = TensorNames(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
    return replace(_qwen(config.with_defaults(head_dim=128)), names=names)


def _qwen(config: Settings) -> Architecture:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096)
    if not config.flag("use_sliding_window", False):
        return llama(config)
    return with_window(llama(config), config, config.count("max_window_layers", 28, least=0))
