"""`vllm.v1`, so that its imports need only the package's name changed."""
