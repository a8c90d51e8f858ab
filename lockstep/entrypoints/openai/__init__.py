"""The OpenAI-compatible server, under vLLM's module path."""
