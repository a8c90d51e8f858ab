"""What `LLM` and `Client` share when they pool: calls cut into requests, and their outputs."""

import os
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lockstep.inputs import as_list, per_prompt, read_prompt
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import invalid, reworded
from lockstep.protos.text.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    ScoringOutput,
)
from lockstep.protos.text.pooling import (
    PoolingInput,
    PoolingParams,
    PoolingReply,
    PoolingRequest,
    PoolingTask,
    TextPair,
    paired,
)

# A request is cut at either of these. Four bytes for each character still fit a gRPC message.
_MOST_INPUTS, _MOST_CHARS = 256, 2**19
_DEFAULTS = PoolingParams()

EachPooling = PoolingParams | Sequence[PoolingParams] | None


@dataclass(frozen=True, slots=True)
class Batch:
    """Some neighbouring inputs of a call, from the one numbered `first`."""

    request: PoolingRequest
    first: int
    call: str  # what the ids of all the call's outputs begin with

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Have an error name its input by its place in the whole call."""
        try:
            yield
        except InvalidRequestError as error:
            if not (found := re.fullmatch(r"inputs\[(\d+)\]", error.field or "")):
                raise
            name = f"inputs[{self.first + int(found[1])}]"
            raise reworded(error, str(error).replace(found[0], name, 1), name) from None

    def outputs(self, reply: PoolingReply) -> list[PoolingRequestOutput[Any]]:
        make = _OUTPUTS[self.request.task]
        return [
            PoolingRequestOutput(
                f"{self.call}-{number}",
                make(array("f", values).tolist()),
                list(token_ids),
                system_fingerprint=reply.system_fingerprint,
            )
            for number, (values, token_ids) in enumerate(
                zip(reply.values, reply.token_ids, strict=True), self.first
            )
        ]


_OUTPUTS: dict[str, Any] = {
    "embed": EmbeddingOutput,
    "classify": ClassificationOutput,
    "score": lambda values: ScoringOutput(values[0]),
}


def pairs_of(queries: Any, documents: Any) -> list[TextPair]:
    """The arguments of `score`, each a text or any collection of texts."""
    return paired(as_list(queries), as_list(documents), "documents")


def batches_of(task: PoolingTask, prompts: Any, params: EachPooling, **options: Any) -> list[Batch]:
    """The requests of one call. `options` are further fields of them all, unless they are None."""
    given = [prompts] if isinstance(prompts, TextPair) else as_list(prompts)
    all_params = per_prompt("pooling_params", _DEFAULTS if params is None else params, len(given))
    options = {name: value for name, value in options.items() if value is not None}
    if "normalize" in options:
        options["use_activation"] = options.pop("normalize")
    call, batches = os.urandom(16).hex(), []
    call_id = call if len(given) > 1 else None  # a lone input has none to take turns with
    inputs: list[PoolingInput] = []
    chars, latest = 0, None
    for number, (prompt, own) in enumerate(zip(given, all_params, strict=True)):
        content, salt = (prompt, None) if isinstance(prompt, TextPair) else read_prompt(prompt)
        if not isinstance(content, str | tuple):
            raise invalid(f"inputs[{number}]", "must be text or token ids")
        size = len(str(content)) if isinstance(content, TextPair) else len(content)
        if (own, salt) != latest or len(inputs) >= _MOST_INPUTS or chars + size > _MOST_CHARS:
            inputs, chars, latest = [], 0, (own, salt)
            fields = {"cache_salt": salt, "call_id": call_id, **_fields(own), **options}
            request = PoolingRequest(f"{call}-{number}", task, inputs, **fields)
            batches.append(Batch(request, number, call))
        inputs.append(content)
        chars += size
    return batches


def _fields(params: object) -> dict[str, Any]:
    if params is _DEFAULTS:
        return {}
    if not isinstance(params, PoolingParams):
        raise invalid("pooling_params", f"must be PoolingParams, got {type(params).__name__}")
    fields = {name: getattr(params, name) for name in PoolingParams.__dataclass_fields__}
    if (normalize := fields.pop("normalize")) is not None:
        fields["use_activation"] = normalize
    return fields
