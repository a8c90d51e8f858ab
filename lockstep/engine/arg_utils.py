"""`vllm.engine.arg_utils`."""

from lockstep.options.args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
