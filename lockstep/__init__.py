"""Lockstep: an LLM serving cluster that gives the same tokens whatever the batch.

What is in `__all__` is public. docs/compatibility.md lists the few other modules that are.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from lockstep.protos import version as _version

# Inside a checkout this folder shadows the installed package, which holds the native module.
__path__ = pkgutil.extend_path(__path__, __name__)

__version__ = _version.VERSION

if TYPE_CHECKING:
    from lockstep.async_engine import AsyncLLMEngine as AsyncLLMEngine
    from lockstep.client import AsyncClient as AsyncClient
    from lockstep.client import Client as Client
    from lockstep.cluster.training.calls import AsyncTrainingCalls as AsyncTrainingCalls
    from lockstep.cluster.training.calls import ServerTrainingCalls as ServerTrainingCalls
    from lockstep.cluster.training.calls import TrainingCalls as TrainingCalls
    from lockstep.inputs import PromptType as PromptType
    from lockstep.inputs import TextPrompt as TextPrompt
    from lockstep.inputs import TokensPrompt as TokensPrompt
    from lockstep.llm import LLM as LLM
    from lockstep.lora.request import LoRARequest as LoRARequest
    from lockstep.options.args import AsyncEngineArgs as AsyncEngineArgs
    from lockstep.options.args import EngineArgs as EngineArgs
    from lockstep.protos.errors import AuthenticationError as AuthenticationError
    from lockstep.protos.errors import ConfigError as ConfigError
    from lockstep.protos.errors import ContextOverflow as ContextOverflow
    from lockstep.protos.errors import DeadlineError as DeadlineError
    from lockstep.protos.errors import DeployError as DeployError
    from lockstep.protos.errors import DuplicateRequestError as DuplicateRequestError
    from lockstep.protos.errors import GenerationError as GenerationError
    from lockstep.protos.errors import InvalidRequestError as InvalidRequestError
    from lockstep.protos.errors import LockstepError as LockstepError
    from lockstep.protos.errors import ModelError as ModelError
    from lockstep.protos.errors import PermissionDeniedError as PermissionDeniedError
    from lockstep.protos.errors import QueueFullError as QueueFullError
    from lockstep.protos.errors import StartupError as StartupError
    from lockstep.protos.errors import TenantLimitError as TenantLimitError
    from lockstep.protos.errors import UnavailableError as UnavailableError
    from lockstep.protos.errors import UnknownModelError as UnknownModelError
    from lockstep.protos.text.notices import RequestWarning as RequestWarning
    from lockstep.protos.text.outputs import BeamSearchOutput as BeamSearchOutput
    from lockstep.protos.text.outputs import BeamSearchSequence as BeamSearchSequence
    from lockstep.protos.text.outputs import ClassificationOutput as ClassificationOutput
    from lockstep.protos.text.outputs import CompletionOutput as CompletionOutput
    from lockstep.protos.text.outputs import EmbeddingOutput as EmbeddingOutput
    from lockstep.protos.text.outputs import Logprob as Logprob
    from lockstep.protos.text.outputs import PoolingRequestOutput as PoolingRequestOutput
    from lockstep.protos.text.outputs import RequestMetrics as RequestMetrics
    from lockstep.protos.text.outputs import RequestOutput as RequestOutput
    from lockstep.protos.text.outputs import ScoringOutput as ScoringOutput
    from lockstep.protos.text.outputs import ToolCall as ToolCall
    from lockstep.protos.text.pooling import PoolingInfo as PoolingInfo
    from lockstep.protos.text.pooling import PoolingParams as PoolingParams
    from lockstep.protos.text.pooling import PoolingReply as PoolingReply
    from lockstep.protos.text.pooling import PoolingRequest as PoolingRequest
    from lockstep.protos.text.pooling import TextPair as TextPair
    from lockstep.protos.text.requests import ChatPrompt as ChatPrompt
    from lockstep.protos.text.requests import ChoiceDelta as ChoiceDelta
    from lockstep.protos.text.requests import ModelInfo as ModelInfo
    from lockstep.protos.text.requests import PicturePrompt as PicturePrompt
    from lockstep.protos.text.requests import PromptEcho as PromptEcho
    from lockstep.protos.text.requests import Request as Request
    from lockstep.protos.text.requests import RequestDelta as RequestDelta
    from lockstep.protos.text.requests import RequestStream as RequestStream
    from lockstep.protos.text.requests import ToolCallDelta as ToolCallDelta
    from lockstep.protos.text.requests import Usage as Usage
    from lockstep.protos.text.sampling import BeamSearchParams as BeamSearchParams
    from lockstep.protos.text.sampling import RequestOutputKind as RequestOutputKind
    from lockstep.protos.text.sampling import SamplingParams as SamplingParams
    from lockstep.protos.text.sampling import StructuredOutputsParams as StructuredOutputsParams
    from lockstep.protos.training import TrainingState as TrainingState
    from lockstep.server import Server as Server

# Actors import this package too, so a name costs nothing until it is used.
_NAMES = {
    "options.args": ["AsyncEngineArgs", "EngineArgs"],
    "async_engine": ["AsyncLLMEngine"],
    "client": ["AsyncClient", "Client"],
    "cluster.training.calls": ["AsyncTrainingCalls", "ServerTrainingCalls", "TrainingCalls"],
    "protos.training": ["TrainingState"],
    "inputs": ["PromptType", "TextPrompt", "TokensPrompt"],
    "llm": ["LLM"],
    "lora.request": ["LoRARequest"],
    "protos.errors": [
        "AuthenticationError",
        "ConfigError",
        "ContextOverflow",
        "DeadlineError",
        "DeployError",
        "DuplicateRequestError",
        "GenerationError",
        "InvalidRequestError",
        "LockstepError",
        "ModelError",
        "PermissionDeniedError",
        "QueueFullError",
        "StartupError",
        "TenantLimitError",
        "UnavailableError",
        "UnknownModelError",
    ],
    "protos.text.notices": ["RequestWarning"],
    "protos.text.outputs": [
        "BeamSearchOutput",
        "BeamSearchSequence",
        "ClassificationOutput",
        "CompletionOutput",
        "EmbeddingOutput",
        "Logprob",
        "PoolingRequestOutput",
        "RequestMetrics",
        "RequestOutput",
        "ScoringOutput",
        "ToolCall",
    ],
    "protos.text.pooling": [
        "PoolingInfo",
        "PoolingParams",
        "PoolingReply",
        "PoolingRequest",
        "TextPair",
    ],
    "protos.text.requests": [
        "ChatPrompt",
        "ChoiceDelta",
        "ModelInfo",
        "PicturePrompt",
        "PromptEcho",
        "Request",
        "RequestDelta",
        "RequestStream",
        "ToolCallDelta",
        "Usage",
    ],
    "protos.text.sampling": [
        "BeamSearchParams",
        "RequestOutputKind",
        "SamplingParams",
        "StructuredOutputsParams",
    ],
    "server": ["Server"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lockstep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
