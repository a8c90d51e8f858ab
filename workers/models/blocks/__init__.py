"""What mixers and MLPs are built from: packed matrices, norms, RoPE tables and LoRA slots."""
