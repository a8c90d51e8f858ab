"""vLLM's older import paths for the engine and its arguments."""
