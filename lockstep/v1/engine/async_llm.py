"""vLLM's newer name for `AsyncLLMEngine`."""

from lockstep.async_engine import AsyncLLMEngine as AsyncLLM

__all__ = ["AsyncLLM"]
