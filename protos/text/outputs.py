"""Results as users of the Python API see them, under vLLM's names.

Scripts call `vars` on these and hang attributes on them, so only `Logprob`, of which there may be
millions, has slots.
"""

from dataclasses import dataclass, field
from typing import Generic, TypeVar


@dataclass(slots=True)
class Logprob:
    """One token's log probability at one position."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None
    # Exact even where the token is part of a character, which `decoded_token` cannot show.
    token_bytes: bytes | None = field(default=None, repr=False, compare=False)


# The chosen token comes first, then the most likely ones in order.
PositionLogprobs = dict[int, Logprob]


@dataclass(frozen=True)
class RequestMetrics:
    """One request's times: Unix seconds, always in this order, then durations in seconds."""

    arrival_time: float
    first_scheduled_time: float
    first_token_time: float
    last_token_time: float
    finished_time: float
    time_in_queue: float
    scheduler_time: float
    model_forward_time: float
    model_execute_time: float


@dataclass
class ToolCall:
    """A call in a reply. `arguments` is JSON text or, for a `custom` tool, its input."""

    id: str
    name: str
    arguments: str
    custom: bool = False


@dataclass
class CompletionOutput:
    """One choice of a reply."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    # These are filled only where the reply was parsed, and then `text` is without them.
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        """Whether this choice has ended."""
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its choices."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    num_cached_tokens: int = 0
    system_fingerprint: str | None = None


@dataclass
class BeamSearchSequence:
    """One beam. As in vLLM, `tokens` and `text` begin with the prompt."""

    tokens: list[int]
    text: str
    logprobs: list[PositionLogprobs]
    cum_logprob: float
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    """A prompt's beams, best first."""

    sequences: list[BeamSearchSequence]


@dataclass
class EmbeddingOutput:
    """An input's vector."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        """The vector's length."""
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    """An input's value for each label."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        """The number of labels."""
        return len(self.probs)


@dataclass
class ScoringOutput:
    """How well a document fits a query."""

    score: float


_Pooled = TypeVar("_Pooled", EmbeddingOutput, ClassificationOutput, ScoringOutput)


@dataclass
class PoolingRequestOutput(Generic[_Pooled]):
    """An input and its result."""

    request_id: str
    outputs: _Pooled
    prompt_token_ids: list[int]
    finished: bool = True
    system_fingerprint: str | None = None
