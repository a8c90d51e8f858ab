"""`vllm.v1.engine`, so that its imports need only the package's name changed."""
