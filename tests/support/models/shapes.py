"""The sizes of well-known models, as config.json files that `load_format="dummy"` can fill."""

from tests.support.models.published import PUBLISHED


def _of_any_depth(name):
    config = PUBLISHED[name].config
    return config.get("text_config", config) | {"layer_types": None, "dtype": "bfloat16"}


_LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}

SHAPES = {
    "llama-3-8b": _LLAMA_3_8B,
    # Mixtral 8x7B's attention and vocabulary, with an MLP the size of one of its experts.
    "mixtral-expert": _LLAMA_3_8B | {"vocab_size": 32_000, "rope_theta": 1e6},
    "llama-3-70b": _LLAMA_3_8B
    | {
        "hidden_size": 8192,
        "intermediate_size": 28_672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
    "gemma-4-31b": _of_any_depth("google/gemma-4-31B-it"),
    # Cut to three layers, it must still have one of each kind, and one that shares a cache.
    "gemma-4-e2b": _of_any_depth("google/gemma-4-E2B-it")
    | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    | {"num_kv_shared_layers": 1},
    "qwen3.5-0.8b": _of_any_depth("Qwen/Qwen3.5-0.8B") | {"full_attention_interval": 3},
    "qwen3.5-35b-a3b": _of_any_depth("Qwen/Qwen3.5-35B-A3B") | {"full_attention_interval": 3},
    "nemotron-3-nano": _of_any_depth("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16")
    | {"hybrid_override_pattern": "EM*"},
    "gpt-oss-20b": _of_any_depth("openai/gpt-oss-20b"),
    "mixtral": _LLAMA_3_8B
    | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "vocab_size": 32_000,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3-30b-a3b": _LLAMA_3_8B
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
    },
    # Cut to three layers, it must still have some with experts.
    "deepseek-v3": _of_any_depth("deepseek-ai/DeepSeek-V3") | {"first_k_dense_replace": 1},
    "glm-4.7-flash": _of_any_depth("zai-org/GLM-4.7-Flash"),
}

# A Llama small enough for Triton's interpreter, which spends milliseconds on each row.
TOY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}

# What `tiny_checkpoint` needs for a small model with sigmoid routing, and with latent attention.
SIGMOID_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2}
SIGMOID_EXPERTS |= {"moe_intermediate_size": 64, "n_shared_experts": 2, "first_k_dense_replace": 1}
DEEPSEEK = SIGMOID_EXPERTS | {"num_key_value_heads": 6, "q_lora_rank": 96, "kv_lora_rank": 64}
DEEPSEEK |= {"head_dim": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 32}
