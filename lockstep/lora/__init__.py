"""LoRA, under the import path that vLLM gives it."""
