"""Configs whose every size and option is drawn at random, to find what chosen cases miss."""

import random

from tests.support.models.checkpoints import VOCAB_SIZE

# Some draws sharpen attention or scale the logits up, and so magnify the roundings of f32.
DRAWN_ATOL = 1e-3

_KINDS = ("sliding_attention", "full_attention")
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


class _Draws(random.Random):
    def one(self, *choices):
        return self.choice(choices)

    def flags(self, *keys):
        return {key: self.one(False, True) for key in keys}

    def sizes(self, *keys, least=5, most=70):
        return {key: self.randint(least, most) for key in keys}

    def divisor(self, count):
        return self.choice([n for n in range(1, count + 1) if count % n == 0])

    def each_layer(self, config, *kinds):
        return self.choices(kinds, k=config["num_hidden_layers"])

    def rope(self):
        linear, tuned = {"rope_type": "linear", "factor": 2.0}, {"beta_fast": 4.0, "mscale": 0.8}
        scaling = self.one({"rope_type": "default"}, linear, _YARN, _YARN | tuned)
        return scaling | {"rope_theta": self.one(50.0, 1e4)}


def _common(draw):
    heads = draw.randint(2, 8)
    return {
        "num_hidden_layers": draw.randint(1, 4),
        "num_attention_heads": heads,
        "num_key_value_heads": draw.divisor(heads),
        "head_dim": draw.one(8, 16, 24, 40, 72),
        "hidden_size": heads * draw.randint(6, 14),
        "max_position_embeddings": 128,
        "rope_parameters": draw.rope(),
        "rms_norm_eps": draw.one(1e-6, 1e-2),
        **draw.sizes("intermediate_size"),
        **draw.flags("tie_word_embeddings"),
    }


def _activated(draw, config):
    return {"hidden_act": draw.one("silu", "gelu", "gelu_pytorch_tanh", "relu")}


def _biased(draw, config):
    return draw.flags("attention_bias")


def _mlp_biased(draw, config):
    return draw.flags("mlp_bias")


def _windows(draw, config):
    return {"sliding_window": draw.randint(2, 40), "layer_types": draw.each_layer(config, *_KINDS)}


def _partly_rotated(draw, config):
    factor = draw.one(0.5, 1.0, *[0.25] * (config["head_dim"] > 8))
    return {"rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": factor}}


def _delta_net(draw, config):
    groups = draw.randint(1, 3)
    return {
        "layer_types": draw.each_layer(config, "linear_attention", "full_attention"),
        "linear_num_key_heads": groups,
        "linear_num_value_heads": groups * draw.randint(1, 3),
        "linear_conv_kernel_dim": draw.randint(1, 6),
        **draw.sizes("linear_key_head_dim", "linear_value_head_dim", most=40),
    }


def _qwen_experts(draw, config):
    experts = draw.randint(1, 9)
    sizes = draw.sizes("moe_intermediate_size", "shared_expert_intermediate_size")
    return {"num_experts": experts, "num_experts_per_tok": draw.randint(1, experts), **sizes}


def _qwen3_next(draw, config):
    dense = {"decoder_sparse_step": draw.randint(1, 2), "mlp_only_layers": [draw.randint(0, 3)]}
    return dense | draw.flags("norm_topk_prob")


def _sigmoid_experts(draw, config):
    groups, each = draw.randint(1, 4), draw.randint(2, 4)
    kept = draw.randint(1, groups)
    return {
        "n_routed_experts": groups * each,
        "n_group": groups,
        "topk_group": kept,
        "num_experts_per_tok": draw.randint(1, kept * each),
        "routed_scaling_factor": draw.one(1.0, 2.5),
        "n_shared_experts": draw.randint(1, 3),
        **draw.sizes("moe_intermediate_size"),
        **draw.flags("norm_topk_prob"),
    }


def _first_dense(draw, config):
    return {"first_k_dense_replace": draw.randint(0, 2)}


def _latent(draw, config):
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "qk_rope_head_dim": config["head_dim"],
        "q_lora_rank": draw.one(None, draw.randint(5, 70)),
        "rope_parameters": config["rope_parameters"]
        | draw.one({}, _YARN | {"mscale_all_dim": 1.2}),
        **draw.sizes("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"),
        **draw.flags("rope_interleave"),
    }


def _nemotron(draw, config):
    groups = draw.randint(1, 3)
    return {
        "hybrid_override_pattern": "".join(draw.each_layer(config, *"M*-E")) + draw.one(*"M*"),
        "n_groups": groups,
        "mamba_num_heads": groups * draw.randint(1, 3),
        "conv_kernel": draw.randint(1, 6),
        "chunk_size": draw.one(8, 32),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mlp_hidden_act": draw.one("relu2", "silu"),
        "moe_latent_size": draw.one(None, draw.randint(5, 40)),
        "rope_parameters": None,
        **draw.sizes("mamba_head_dim", "ssm_state_size", most=40),
        **draw.sizes("moe_shared_expert_intermediate_size"),
        **draw.flags("use_bias", "use_conv_bias", "mlp_bias"),
    }


def _gemma4(draw, config):
    own = [*draw.each_layer(config, *_KINDS), "full_attention"]
    shared = draw.one([], [*draw.choices(own, k=draw.randint(0, 2)), "full_attention"])
    full = {"rope_type": "proportional", "partial_rotary_factor": draw.one(0.25, 0.5, 1.0)}
    ropes = {"sliding_attention": draw.rope(), "full_attention": full | {"rope_theta": 1e3}}
    return {
        "num_hidden_layers": len(own + shared),
        "layer_types": own + shared,
        "num_kv_shared_layers": len(shared),
        # Its scores have no scale, so wide heads would magnify every rounding.
        "head_dim": draw.one(8, 12, 16),
        "global_head_dim": draw.one(8, 16, 24),
        "num_global_key_value_heads": draw.divisor(config["num_attention_heads"]),
        "rope_parameters": ropes,
        "final_logit_softcapping": draw.one(None, 4.0),
        "hidden_activation": draw.one("gelu_pytorch_tanh", "silu"),
        **draw.flags("attention_k_eq_v", "use_double_wide_mlp"),
    }


def _gemma4_extras(draw, config):
    experts = draw.randint(1, 6)
    return {
        "hidden_size_per_layer_input": draw.one(0, draw.randint(5, 20)),
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "num_experts": experts,
        "top_k_experts": draw.randint(1, experts),
        **draw.sizes("moe_intermediate_size"),
        **draw.flags("enable_moe_block"),
    }


def _gpt_oss(draw, config):
    experts = draw.randint(1, 9)
    clamp = {"swiglu_limit": draw.one(0.5, 7.0), "swiglu_alpha": draw.one(1.702, 0.9)}
    return {"num_local_experts": experts, "num_experts_per_tok": draw.randint(1, experts), **clamp}


def _smollm3(draw, config):
    return {"no_rope_layers": draw.each_layer(config, 0, 1), **draw.flags("use_sliding_window")}


def _granite(draw, config):
    keys = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    return {key: draw.one(0.25, 1, 2) for key in keys}


def _olmo3(draw, config):
    return {"rope_parameters": {kind: draw.rope() for kind in _KINDS}}


def _ministral3(draw, config):
    growth = {"llama_4_scaling_beta": draw.one(0.0, 0.3), "original_max_position_embeddings": 32}
    window = draw.one(None, draw.randint(2, 40))
    return {"rope_parameters": config["rope_parameters"] | growth, "sliding_window": window}


_QWEN3_5 = (_biased, _partly_rotated, _delta_net)
_SIGMOID = (_activated, _biased, _sigmoid_experts)
# Each of a family's functions adds to the config, and sees what the earlier ones gave.
DRAWN_FAMILIES = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": (*_QWEN3_5, _qwen_experts),
    "qwen3_next": (*_QWEN3_5, _qwen_experts, _qwen3_next),
    "nemotron_h": (_sigmoid_experts, _nemotron),
    "gemma4_text": (_biased, _windows, _gemma4, _gemma4_extras),
    "gemma4_unified_text": (_biased, _windows, _gemma4),
    "gpt_oss": (_activated, _biased, _windows, _gpt_oss),
    "deepseek_v3": (*_SIGMOID, _latent, _first_dense),
    "glm4_moe": (*_SIGMOID, _partly_rotated, _first_dense, lambda d, _: d.flags("use_qk_norm")),
    "glm4_moe_lite": (
        *_SIGMOID,
        _latent,
        lambda draw, config: {"mlp_layer_types": draw.each_layer(config, "dense", "sparse")},
    ),
    "smollm3": (_activated, _biased, _mlp_biased, _windows, _smollm3),
    "granite": (_activated, _biased, _mlp_biased, _granite),
    "olmo": (_activated, _biased, lambda draw, _: {"clip_qkv": draw.one(None, 0.5)}),
    "olmo2": (_activated, _biased),
    "olmo3": (_activated, _biased, _windows, _olmo3),
    "ministral": (_activated, _windows),
    "ministral3": (_activated, _ministral3),
}


def drawn_settings(family, seed):
    """Overrides for `tiny_checkpoint`."""
    draw = _Draws(f"{family} {seed}")
    config = _common(draw)
    for part in DRAWN_FAMILIES[family]:
        config |= part(draw, config)
    return config
