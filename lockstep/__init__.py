"""Lockstep: an LLM serving cluster that gives the same tokens whatever the batch."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from lockstep.protos.version import VERSION

# Inside a checkout this folder shadows the installed package, which holds the native module.
__path__ = pkgutil.extend_path(__path__, __name__)

__version__ = VERSION

if TYPE_CHECKING:
    from lockstep.args import AsyncEngineArgs as AsyncEngineArgs
    from lockstep.args import EngineArgs as EngineArgs
    from lockstep.async_engine import AsyncLLMEngine as AsyncLLMEngine
    from lockstep.client import Client as Client
    from lockstep.inputs import TextPrompt as TextPrompt
    from lockstep.inputs import TokensPrompt as TokensPrompt
    from lockstep.llm import LLM as LLM
    from lockstep.protos.errors import LockstepError as LockstepError
    from lockstep.protos.outputs import CompletionOutput as CompletionOutput
    from lockstep.protos.outputs import Logprob as Logprob
    from lockstep.protos.outputs import RequestMetrics as RequestMetrics
    from lockstep.protos.outputs import RequestOutput as RequestOutput
    from lockstep.protos.requests import ChatPrompt as ChatPrompt
    from lockstep.protos.sampling import BeamSearchParams as BeamSearchParams
    from lockstep.protos.sampling import SamplingParams as SamplingParams
    from lockstep.protos.sampling import StructuredOutputsParams as StructuredOutputsParams

# Actors import this package too, so a name costs nothing until it is used.
_HOMES = {
    "AsyncEngineArgs": "args",
    "AsyncLLMEngine": "async_engine",
    "BeamSearchParams": "protos.sampling",
    "ChatPrompt": "protos.requests",
    "Client": "client",
    "CompletionOutput": "protos.outputs",
    "EngineArgs": "args",
    "LLM": "llm",
    "LockstepError": "protos.errors",
    "Logprob": "protos.outputs",
    "RequestMetrics": "protos.outputs",
    "RequestOutput": "protos.outputs",
    "SamplingParams": "protos.sampling",
    "StructuredOutputsParams": "protos.sampling",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lockstep.{_HOMES[name]}"), name)
