"""`vllm.engine.arg_utils`."""

from lockstep.args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
