"""Pooling at the level of text: inputs in, and one vector of numbers out for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lockstep.protos.reading.checks import invalid
from lockstep.protos.tenants import Sender
from lockstep.protos.text.outputs import RequestMetrics

# "embed" gives an input's vector, "classify" a value for each label, and "score" one number.
PoolingTask = Literal["embed", "classify", "score"]


class TextPair(NamedTuple):
    """A query and a document, which "score" takes and "classify" may."""

    query: str
    document: str


PoolingInput = str | Sequence[int] | TextPair


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """Inputs that are answered together or not at all. The request layer validates every field.

    An error in one input has the field `inputs[i]`, and its message begins with that.
    """

    request_id: str
    task: PoolingTask
    inputs: Sequence[PoolingInput]
    model: str | None = None
    dimensions: int | None = None  # how many of a vector's first values are kept
    # Whether a vector is normalized, or a score made a probability. None is the model's own way.
    use_activation: bool | None = None
    # -1 cuts an input to the model's limit. With None, an input past that limit is refused.
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"  # the end from which tokens are dropped
    prompt_name: str | None = None  # one of the checkpoint's prompts, such as "query"
    instruction: str | None = None  # a prompt of the caller's own instead
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None
    timeout_s: float | None = None
    trace_headers: Mapping[str, str] | None = None  # as `trace_headers_in` gives them
    call_id: str | None = None  # requests that have the same one take turns with others as one
    sender: Sender = field(default=Sender(), kw_only=True, metadata={"internal": True})
    # Token ids that lack the tokenizer's special tokens get a notice, or with this a refusal.
    refuse_unframed_ids: bool = False


@dataclass(frozen=True, slots=True)
class PoolingReply:
    """One result for each input, in their order."""

    values: Sequence[bytes]  # little-endian float32, as `numpy.frombuffer(value, "<f4")` reads
    token_ids: Sequence[Sequence[int]]  # what the model saw
    prompt_tokens: int  # what is billed. The counters rise by exactly this.
    cached_tokens: int = 0
    system_fingerprint: str = ""
    metrics: RequestMetrics | None = None
    notices: Sequence[str] = ()  # each names a part of the request that has no effect


@dataclass(frozen=True, slots=True)
class PoolingInfo:
    """What clients may learn of a model that pools, and so does not generate."""

    tasks: tuple[PoolingTask, ...]
    width: int  # of a whole vector, or the number of labels
    labels: tuple[str, ...] = ()
    prompt_names: tuple[str, ...] = ()


@dataclass
class PoolingParams:
    """How the Python API pools. The fields are those of `PoolingRequest`."""

    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    prompt_name: str | None = None
    instruction: str | None = None
    add_special_tokens: bool = True
    normalize: bool | None = None  # vLLM's older name for `use_activation`


def paired(
    queries: str | Sequence[str], documents: str | Sequence[str], name: str
) -> list[TextPair]:
    """One query with every document, or each with its own. An error blames the field `name`."""
    firsts = [queries] if isinstance(queries, str) else queries
    seconds = [documents] if isinstance(documents, str) else documents
    if len(firsts) == 1:
        return [TextPair(firsts[0], second) for second in seconds]
    if len(firsts) != len(seconds):
        raise invalid(name, f"has {len(seconds)} entries for {len(firsts)} queries")
    return list(map(TextPair, firsts, seconds))
