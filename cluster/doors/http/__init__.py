"""The HTTP door: OpenAI's API with vLLM's additions, and the cluster's own routes."""
