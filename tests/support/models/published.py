"""The config.json of a published checkpoint of each family, written out and abridged.

Token ids, a tower's sizes and many keys that equal their defaults are left out. Each config was
compared with one of these. Only the first is the publisher's own file.

- The hub: SmolLM3-3B.
- Whole copies in github.com/ai-dynamo/aiconfigurator: Qwen3.5-35B-A3B, Nemotron 3 Nano,
  gpt-oss-20b and DeepSeek-V3. For Qwen3-Next it has the Thinking model, for Gemma 4 26B-A4B the
  base model, and for Gemma 4 31B NVIDIA's quantized one.
- Whole copies in other public repositories: GLM-4.5-Air, GLM-4.7-Flash, Granite 3.3, OLMo 2 (of a
  fine-tuned model), Ministral 3 3B (saved again by `transformers`) and Mistral Small 3.1.
- Excerpts that other projects quote, which give the sizes but not every key: Qwen3.5-0.8B
  (ExecuTorch), Gemma 4 E2B (TensorRT Edge-LLM), Gemma 4 12B (tt-metal), Nemotron Nano 9B, OLMo 1B
  and Olmo 3.
- Ministral 8B's sizes are those of a copy of its first config, whose `model_type` is `mistral`. The
  `ministral` type and the order of `layer_types` here have not been compared with any copy.
"""

import math
from dataclasses import dataclass, field

# The model types that only put towers around a text model of another type.
TOWERED = {"gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe"}
TOWERED |= {"idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm"}

_SLIDING, _FULL = ["sliding_attention"], ["full_attention"]


@dataclass(frozen=True)
class Published:
    config: dict
    # The `hf_overrides` that leave few layers, with one of each kind among them.
    fewer: dict = field(default_factory=lambda: {"num_hidden_layers": 2})
    dtype: str = "bfloat16"  # what `--dtype auto` gives


def sizes(model_type, layers, hidden, mlp, heads, kv_heads, vocab, context, **rest):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
    } | rest


def _text(model_class, config, **rest):
    return (
        {"architectures": [f"{model_class}ForCausalLM"], "torch_dtype": "bfloat16"} | config | rest
    )


def towered(model_class, model_type, text, **rest):
    classes = [f"{model_class}ForConditionalGeneration"]
    outer = {"architectures": classes, "model_type": model_type, "dtype": "bfloat16"}
    return outer | {"text_config": text, "vision_config": {"num_hidden_layers": 1}} | rest


def _gemma4(config, period, **rest):
    kinds = (_SLIDING * (period - 1) + _FULL) * (config["num_hidden_layers"] // period)
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    local = {"rope_type": "default", "rope_theta": 1e4}
    common = {
        "attention_k_eq_v": True,
        "enable_moe_block": False,
        "final_logit_softcapping": 30.0,
        "global_head_dim": 512,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 0,
        "layer_types": kinds,
        "num_experts": None,
        "num_kv_shared_layers": 0,
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        "sliding_window": 1024,
        "tie_word_embeddings": True,
        "top_k_experts": None,
        "use_bidirectional_attention": "vision",
        "use_double_wide_mlp": False,
        "vocab_size_per_layer_input": 262_144,
    }
    return config | common | rest


_GEMMA4_E2B = _gemma4(
    sizes("gemma4_text", 35, 1536, 6144, 8, 1, 262_144, 131_072),
    period=5,
    attention_k_eq_v=False,
    hidden_size_per_layer_input=256,
    num_global_key_value_heads=None,
    num_kv_shared_layers=20,
    sliding_window=512,
    use_bidirectional_attention=None,
    use_double_wide_mlp=True,
)
_GEMMA4_12B = _gemma4(
    sizes("gemma4_unified_text", 48, 3840, 15_360, 16, 8, 262_144, 262_144),
    period=6,
    num_global_key_value_heads=1,
)
_GEMMA4_26B = _gemma4(
    sizes("gemma4_text", 30, 2816, 2112, 16, 8, 262_144, 262_144),
    period=6,
    enable_moe_block=True,
    moe_intermediate_size=704,
    num_experts=128,
    num_global_key_value_heads=2,
    top_k_experts=8,
)
_GEMMA4_31B = _gemma4(
    sizes("gemma4_text", 60, 5376, 21_504, 32, 16, 262_144, 262_144),
    period=6,
    num_global_key_value_heads=4,
)
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
_MINISTRAL_3_3B = sizes("ministral3", 26, 3072, 9216, 32, 8, 131_072, 262_144) | {
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": _YARN
    | {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    | {"original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1},
    "sliding_window": None,
    "tie_word_embeddings": True,
}
_MISTRAL_SMALL = sizes("mistral", 40, 5120, 32_768, 32, 8, 131_072, 131_072) | {
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}
_SIGMOID = {"n_shared_experts": 1, "norm_topk_prob": True, "num_nextn_predict_layers": 1}
_LATENT = _SIGMOID | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "topk_method": "noaux_tc"}


def _qwen_hybrid(config, value_heads, **rest):
    common = {
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": 128,
        "mlp_only_layers": [],
        "rms_norm_eps": 1e-6,
    }
    return config | common | rest


def _qwen3_5(model_class, config, value_heads, tied, **rest):
    """Its dtype is stated only for the text model."""
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    text = _qwen_hybrid(config, value_heads, **rest) | {
        "attn_output_gate": True,
        "dtype": "bfloat16",
        "layer_types": (["linear_attention"] * 3 + _FULL) * (config["num_hidden_layers"] // 4),
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "tie_word_embeddings": tied or None,
    }
    text = {key: value for key, value in text.items() if value is not None}
    model_type = config["model_type"].removesuffix("_text")
    outer = towered(model_class, model_type, text, tie_word_embeddings=tied)
    del outer["dtype"]
    return outer


def _nemotron(pattern, hidden, mlp, heads, kv_heads, context, **rest):
    config = sizes("nemotron_h", len(pattern), hidden, mlp, heads, kv_heads, 131_072, context)
    mamba2 = {"chunk_size": 128, "conv_kernel": 4, "n_groups": 8, "ssm_state_size": 128}
    mamba2 |= {"mamba_hidden_act": "silu", "mamba_proj_bias": False, "use_conv_bias": True}
    return _text("NemotronH", config | mamba2, **rest) | {
        "head_dim": 128,
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "sliding_window": None,
        "tie_word_embeddings": False,
    }


_QWEN_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_FOUR_LAYERS = {"num_hidden_layers": 4}

PUBLISHED = {
    "Qwen/Qwen3.5-0.8B": Published(
        _qwen3_5(
            "Qwen3_5", sizes("qwen3_5_text", 24, 1024, 3584, 8, 2, 248_320, 262_144), 16, True
        ),
        _FOUR_LAYERS,
    ),
    "Qwen/Qwen3.5-35B-A3B": Published(
        _qwen3_5(
            "Qwen3_5Moe",
            sizes("qwen3_5_moe_text", 40, 2048, None, 16, 2, 248_320, 262_144) | _QWEN_EXPERTS,
            value_heads=32,
            tied=False,
            num_experts=256,
            num_experts_per_tok=8,
        ),
        {"num_hidden_layers": 2, "layer_types": ["linear_attention", *_FULL]},
    ),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": Published(
        _text(
            "Qwen3Next",
            _qwen_hybrid(sizes("qwen3_next", 48, 2048, 5120, 16, 2, 151_936, 262_144), 32),
            **_QWEN_EXPERTS,
            decoder_sparse_step=1,
            norm_topk_prob=True,
            num_experts=512,
            num_experts_per_tok=10,
            partial_rotary_factor=0.25,
            rope_scaling=None,
            rope_theta=10_000_000,
        ),
        {"num_hidden_layers": 2, "full_attention_interval": 2, "mlp_only_layers": [1]},
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Published(
        _nemotron(
            "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
            *(2688, 1856, 32, 2, 262_144),
            mamba_head_dim=64,
            mamba_num_heads=64,
            moe_intermediate_size=1856,
            moe_shared_expert_intermediate_size=3712,
            n_group=1,
            n_routed_experts=128,
            n_shared_experts=1,
            norm_topk_prob=True,
            num_experts_per_tok=6,
            partial_rotary_factor=1.0,
            rope_theta=10_000,
            routed_scaling_factor=2.5,
            topk_group=1,
        ),
        {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"},
    ),
    "nvidia/NVIDIA-Nemotron-Nano-9B-v2": Published(
        _nemotron(
            "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
            *(4480, 15_680, 40, 8, 131_072),
            mamba_head_dim=80,
            mamba_num_heads=128,
            time_step_limit=[0.0, math.inf],
        )
    ),
    "google/gemma-4-E2B-it": Published(
        towered("Gemma4", "gemma4", _GEMMA4_E2B, audio_config={"num_hidden_layers": 1}),
        {"num_hidden_layers": 7, "num_kv_shared_layers": 2},
    ),
    "google/gemma-4-12B-it": Published(
        towered("Gemma4Unified", "gemma4_unified", _GEMMA4_12B, audio_config={})
    ),
    "google/gemma-4-26B-A4B-it": Published(towered("Gemma4", "gemma4", _GEMMA4_26B)),
    "google/gemma-4-31B-it": Published(towered("Gemma4", "gemma4", _GEMMA4_31B)),
    "openai/gpt-oss-20b": Published(
        sizes("gpt_oss", 24, 2880, 2880, 64, 8, 201_088, 131_072)
        | {
            "architectures": ["GptOssForCausalLM"],
            "attention_bias": True,
            "experts_per_token": 4,
            "head_dim": 64,
            "initial_context_length": 4096,
            "layer_types": (_SLIDING + _FULL) * 12,
            "num_experts_per_tok": 4,
            "num_local_experts": 32,
            "quantization_config": {
                "quant_method": "mxfp4",
                "modules_to_not_convert": [
                    "model.layers.*.self_attn",
                    "model.layers.*.mlp.router",
                    "model.embed_tokens",
                    "lm_head",
                ],
            },
            "rms_norm_eps": 1e-5,
            "rope_scaling": _YARN
            | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
            "rope_theta": 150_000,
            "sliding_window": 128,
            "swiglu_limit": 7.0,
        }
    ),
    "HuggingFaceTB/SmolLM3-3B": Published(
        _text(
            "SmolLM3",
            sizes("smollm3", 36, 2048, 11_008, 16, 4, 128_256, 65_536),
            layer_types=_FULL * 36,
            max_window_layers=28,
            no_rope_layers=[1, 1, 1, 0] * 9,
            rope_scaling=None,
            rope_theta=5e6,
            sliding_window=None,
            use_sliding_window=False,
        ),
        _FOUR_LAYERS,
    ),
    "ibm-granite/granite-3.3-8b-instruct": Published(
        _text(
            "Granite",
            sizes("granite", 40, 4096, 12_800, 32, 8, 49_159, 131_072),
            attention_multiplier=0.0078125,
            embedding_multiplier=12.0,
            logits_scaling=16.0,
            residual_multiplier=0.22,
            rms_norm_eps=1e-5,
            rope_theta=1e7,
            tie_word_embeddings=True,
        )
    ),
    "allenai/OLMo-1B-hf": Published(
        sizes("olmo", 16, 2048, 8192, 16, 16, 50_304, 2048)
        | {"architectures": ["OlmoForCausalLM"], "clip_qkv": None, "tie_word_embeddings": True},
        dtype="float32",
    ),
    "allenai/OLMo-2-1124-7B-Instruct": Published(
        _text(
            "Olmo2",
            sizes("olmo2", 32, 4096, 11_008, 32, 32, 100_352, 4096),
            rms_norm_eps=1e-6,
            rope_theta=500_000,
        )
    ),
    "allenai/Olmo-3-7B-Instruct": Published(
        _text(
            "Olmo3",
            sizes("olmo3", 32, 4096, 11_008, 32, 32, 100_278, 65_536),
            layer_types=(_SLIDING * 3 + _FULL) * 8,
            rms_norm_eps=1e-6,
            rope_scaling=_YARN
            | {"factor": 8.0, "original_max_position_embeddings": 8192}
            | {"attention_factor": 1.2079441541679836},
            rope_theta=500_000,
            sliding_window=4096,
        ),
        _FOUR_LAYERS,
    ),
    "deepseek-ai/DeepSeek-V3": Published(
        _text(
            "DeepseekV3",
            sizes("deepseek_v3", 61, 7168, 18_432, 128, 128, 129_280, 163_840) | _LATENT,
            first_k_dense_replace=3,
            moe_intermediate_size=2048,
            moe_layer_freq=1,
            n_group=8,
            n_routed_experts=256,
            num_experts_per_tok=8,
            q_lora_rank=1536,
            qk_nope_head_dim=128,
            quantization_config={"quant_method": "fp8", "fmt": "e4m3"}
            | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
            rms_norm_eps=1e-6,
            rope_scaling={"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
            | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
            rope_theta=10_000,
            routed_scaling_factor=2.5,
            scoring_func="sigmoid",
            topk_group=4,
            v_head_dim=128,
        ),
        # All 256 experts of one layer would take 22 GB.
        {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16},
    ),
    "zai-org/GLM-4.5-Air": Published(
        _text(
            "Glm4Moe",
            sizes("glm4_moe", 46, 4096, 10_944, 96, 8, 151_552, 131_072) | _SIGMOID,
            attention_bias=True,
            first_k_dense_replace=1,
            head_dim=128,
            moe_intermediate_size=1408,
            n_group=1,
            n_routed_experts=128,
            num_experts_per_tok=8,
            partial_rotary_factor=0.5,
            rms_norm_eps=1e-5,
            rope_theta=1_000_000,
            routed_scaling_factor=1.0,
            topk_group=1,
            use_qk_norm=False,
        ),
        {"num_hidden_layers": 2, "n_routed_experts": 16},
    ),
    "zai-org/GLM-4.7-Flash": Published(
        _text(
            "Glm4MoeLite",
            sizes("glm4_moe_lite", 47, 2048, 10_240, 20, 20, 154_880, 202_752) | _LATENT,
            first_k_dense_replace=1,
            moe_intermediate_size=1536,
            n_group=1,
            n_routed_experts=64,
            num_experts_per_tok=4,
            partial_rotary_factor=1.0,
            q_lora_rank=768,
            qk_nope_head_dim=192,
            rms_norm_eps=1e-5,
            rope_theta=1_000_000,
            routed_scaling_factor=1.8,
            topk_group=1,
            v_head_dim=256,
        )
    ),
    "mistralai/Ministral-8B-Instruct-2410": Published(
        _text(
            "Ministral",
            sizes("ministral", 36, 4096, 12_288, 32, 8, 131_072, 32_768),
            head_dim=128,
            layer_types=(_FULL + _SLIDING * 3) * 9,
            rms_norm_eps=1e-5,
            rope_theta=1e8,
            sliding_window=32_768,
        )
    ),
    "mistralai/Ministral-3-3B-Base-2512": Published(
        towered("Mistral3", "mistral3", _MINISTRAL_3_3B)
    ),
    "mistralai/Mistral-Small-3.1-24B-Instruct-2503": Published(
        towered("Mistral3", "mistral3", _MISTRAL_SMALL)
    ),
}
