"""The text-level interface: what a door or `LLM` asks, and the stream that answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from lockstep.protos.tenants import Sender
from lockstep.protos.text.outputs import PositionLogprobs, RequestMetrics
from lockstep.protos.text.pooling import PoolingInfo, PoolingReply, PoolingRequest
from lockstep.protos.text.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    """A conversation, with messages and tools in OpenAI's JSON shapes, not yet validated."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template: str | None = None  # a program, so a server refuses it
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    parse_output: bool = True  # False leaves tool calls and reasoning in the text
    # True splits off the reasoning in the template's format, on a server with no reasoning parser.
    split_reasoning: bool = False


@dataclass(frozen=True, slots=True)
class PicturePrompt:
    """Text or ids that have the model's placeholder once for each of these pictures."""

    prompt: str | Sequence[int]
    images: Sequence[object] = field(repr=False)  # URLs, files' bytes, PIL images or arrays


Prompt = str | Sequence[int] | ChatPrompt | PicturePrompt


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt to answer. The request layer validates every field."""

    request_id: str
    prompt: Prompt
    params: SamplingParams
    model: str | None = None
    add_special_tokens: bool | None = None  # None: yes for text, no for a chat
    priority: int = 0
    cache_salt: str | None = None
    timeout_s: float | None = None
    clamp_max_tokens: bool = True  # False refuses a `max_tokens` that overruns the context
    lora_path: str | None = None  # an adapter's folder or hub name; a server refuses it
    trace_headers: Mapping[str, str] | None = None  # as `trace_headers_in` gives them
    call_id: str | None = None  # requests that have the same one take turns with others as one
    sender: Sender = field(default=Sender(), kw_only=True, metadata={"internal": True})


@dataclass(slots=True)
class ToolCallDelta:
    """A piece of a tool call. `id` and `name` come once, in the call's first piece."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    custom: bool = False  # on every piece of a custom tool's call, whose `arguments` are plain text
    complete: bool = False  # on the last piece of such a call, unless its input was cut short


@dataclass(slots=True)
class ChoiceDelta:
    """What is new in one choice."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[PositionLogprobs] | None = None
    cumulative_logprob: float | None = None  # of the whole choice so far
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    finish_reason: str | None = None  # stop, length, tool_calls or abort; once per choice
    stop_reason: int | str | None = None


@dataclass(frozen=True, slots=True)
class PromptEcho:
    """The prompt as the model saw it."""

    text: str | None  # None for a prompt of token ids
    token_ids: Sequence[int]
    logprobs: list[PositionLogprobs | None] | None  # None at position 0
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens billed to a request. The counters rise by exactly these."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0  # those of `completion_tokens` that were split off as reasoning


@dataclass(slots=True)
class RequestDelta:
    """All that is new since the reader last asked."""

    request_id: str
    choices: list[ChoiceDelta]
    prompt: PromptEcho | None = None  # in the first delta
    usage: Usage | None = None  # in the last
    metrics: RequestMetrics | None = None  # in the last
    system_fingerprint: str = ""  # of all that computed the reply so far


class RequestStream(Protocol):
    """One request's deltas. Tokens coalesce while the reader is away."""

    @property
    def notices(self) -> Sequence[str]:
        """Sentences that name the parts of the request which have no effect."""

    def __aiter__(self) -> "RequestStream": ...

    async def __anext__(self) -> RequestDelta:
        """The next delta. A failed request raises its `LockstepError`."""

    def close(self) -> None:
        """Abort the request if it still runs. Readers call this in a `finally`."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What clients may learn of the served model."""

    names: tuple[str, ...]
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    default_sampling: Mapping[str, float]
    adapters: tuple[str, ...] = ()  # further names, each of which picks a LoRA adapter
    # By name and by adapter: the hub name or the folder that it was loaded from.
    roots: Mapping[str, str] = field(default_factory=dict, compare=False)
    model_version: str = ""  # a digest of the weights, the config and the tokenizer
    adapter_versions: Mapping[str, str] = field(default_factory=dict)  # likewise, by adapter
    fingerprint: str = ""  # of all that decides a reply's bits; see docs/same-tokens.md
    adapter_fingerprints: Mapping[str, str] = field(default_factory=dict)  # likewise, by adapter
    pooling: PoolingInfo | None = None  # None for a model that generates


class Tokenized(list[int]):
    """A prompt's ids, with the notices that a request would get for that prompt."""

    def __init__(self, token_ids: Iterable[int] = (), notices: Iterable[str] = ()) -> None:
        super().__init__(token_ids)
        self.notices = tuple(notices)


def notices_with(token_ids: list[int]) -> tuple[str, ...]:
    """The notices of a result of `tokenize`, whose public type is a plain list."""
    return token_ids.notices if isinstance(token_ids, Tokenized) else ()


class RequestService(Protocol):
    """The request layer, or a gRPC client of one. Every call runs on one event loop."""

    async def start(self, request: Request) -> RequestStream:
        """Validate and admit a request, or raise the `LockstepError` that refuses it."""

    async def pool(self, request: PoolingRequest) -> PoolingReply:
        """Answer every input, or raise a `LockstepError`. To cancel the call aborts the request."""

    async def abort(self, request_id: str) -> bool:
        """End a request, whose stream then finishes with "abort". False if none is in flight."""

    async def tokenize(
        self, prompt: str | ChatPrompt, add_special_tokens: bool | None = None
    ) -> list[int]:
        """The ids that `start` would give this prompt. `notices_with` reads their notices."""

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""

    async def token_strs(self, token_ids: Sequence[int]) -> list[str]:
        """Each of these ids as the tokenizer's vocabulary spells it."""

    async def tokenizer_info(self) -> dict[str, Any]:
        """The tokenizer's special tokens and chat template, under tokenizer_config.json's keys."""

    async def model_info(self) -> ModelInfo:
        """Describe the served model."""


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """How one admitted request ended."""

    usage: Usage
    metrics: RequestMetrics
    finish_reasons: tuple[str, ...]  # per choice: a `ChoiceDelta` reason, or "error"
    empty_choices: int = 0  # ended on their first token
    blank_choices: int = 0  # ran to their length on whitespace or hidden tokens
    max_tokens: int = 0  # what each choice was allowed
    longest_choice_tokens: int = 0
    tenant: str = Sender().tenant.name


class RequestObserver(Protocol):
    """Where the request layer reports what it accepted for clients. Calls never block."""

    def count_prompt(self, tokens: int) -> None:
        """A request's prompt, counted once."""

    def count_generated(self, tokens: int, gap_s: float | None) -> None:
        """New tokens, with the time since that choice's previous ones if there were any."""

    def finish(self, record: RequestRecord) -> None:
        """Called once per admitted request, however it ended."""
