"""`vllm.engine.async_llm_engine`."""

from lockstep.async_engine import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
