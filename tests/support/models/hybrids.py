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
ONE_KEY_HEAD = {"linear_num_key_heads": 1, "linear_conv_kernel_dim": 2, "tie_word_embeddings": True}

HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3.5-one-key-head": ("qwen3_5_text", DELTA_NET | ONE_KEY_HEAD),
}


def hybrid_checkpoint(name, **overrides):
    family, settings = HYBRIDS[name]
    return tiny_checkpoint(family, **settings | overrides)
