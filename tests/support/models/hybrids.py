"""Small models with recurrent layers."""

from tests.support.models.checkpoints import tiny_checkpoint

# No width is a whole number of vectors, and two ranks cannot divide the groups evenly.
DELTA_NET = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 28,
}
QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
MAMBA2 = {
    "hybrid_override_pattern": "M-M*-",
    "mamba_num_heads": 9,
    "mamba_head_dim": 12,
    "n_groups": 3,
    "ssm_state_size": 20,
    "chunk_size": 16,
}
NEMOTRON_EXPERTS = {
    "hybrid_override_pattern": "MEM*E",
    "n_routed_experts": 6,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
ONE_KEY_HEAD = {"linear_num_key_heads": 1, "linear_conv_kernel_dim": 2, "tie_word_embeddings": True}
BIASED = {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "time_step_limit": [0.5, 1.5]}

HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3.5-one-key-head": ("qwen3_5_text", DELTA_NET | ONE_KEY_HEAD),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | QWEN_EXPERTS),
    "qwen3-next": ("qwen3_next", DELTA_NET | QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "nemotron-h": ("nemotron_h", MAMBA2),
    "nemotron-h-moe": ("nemotron_h", MAMBA2 | NEMOTRON_EXPERTS),
    "nemotron-h-one-group-latent-biased": (
        "nemotron_h",
        MAMBA2
        | NEMOTRON_EXPERTS
        | BIASED
        | {"hybrid_override_pattern": "-*EMM", "n_groups": 1, "moe_latent_size": 48},
    ),
}


def hybrid_checkpoint(name, **overrides):
    family, settings = HYBRIDS[name]
    return tiny_checkpoint(family, **settings | overrides)
