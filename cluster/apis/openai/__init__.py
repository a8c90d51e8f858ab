"""The formats of OpenAI's completions and chat completions, with vLLM's additions."""
