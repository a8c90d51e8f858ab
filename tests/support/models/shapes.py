"""The sizes of well-known models, as config.json files that `load_format="dummy"` can fill."""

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
