"""vLLM's module paths for starting a server."""
