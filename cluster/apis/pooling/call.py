"""A checked body of any API that pools, and the fields that they all take."""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from lockstep.cluster.apis.core.fields import JsonObject, Strict, convert
from lockstep.cluster.apis.core.unknown import Ignored, Known, known_in, notices_of, only_known
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.notices import sendable
from lockstep.protos.text.pooling import PoolingInput, PoolingReply, PoolingRequest, PoolingTask
from lockstep.protos.text.requests import ModelInfo, RequestService

B = TypeVar("B", bound="PooledBody")

_INLINE_BYTES = 2**16  # of values; more are written off the event loop
_INPUT = re.compile(r"inputs(|\[\d+\])")
_KNOWN: dict[type, Known] = {}

# Writes a reply's JSON in pieces, given the request's id.
Write = Callable[[PoolingReply, str, ModelInfo], list[bytes]]


class PooledBody(Strict, kw_only=True):
    """What every API that pools takes."""

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None
    timeout_s: float | None = None
    request_id: str = ""
    user: str | None = None  # a label for a provider's records

    def request(
        self, task: PoolingTask, inputs: Sequence[PoolingInput], **others: Any
    ) -> PoolingRequest:
        """`others` replace the body's own fields, unless they are None."""
        fields = {name: getattr(self, name) for name in PooledBody.__struct_fields__[:-1]}
        given = {name: value for name, value in others.items() if value is not None}
        return PoolingRequest(task=task, inputs=inputs, **fields | given)


def read(document: JsonObject, kind: type[B]) -> tuple[B, Ignored]:
    """The body, and the fields that it has and its API does not. A null counts as absent."""
    ignored: Ignored = {}
    known = _KNOWN.get(kind) or _KNOWN.setdefault(kind, known_in(kind))
    given = {name: value for name, value in document.items() if value is not None}
    return convert(only_known(given, known, ignored), kind), ignored


@dataclass(slots=True)
class PoolingCall:
    """A checked body. Whoever runs it first gives `request` an id, unless the body did."""

    request: PoolingRequest
    ignored: Ignored  # each is a notice, which a door may refuse
    inputs_field: str  # the body's name for the request's inputs
    write: Write
    notices: tuple[str, ...] = ()  # the request layer's and the body's, once it is answered

    async def answer(self, service: RequestService, info: ModelInfo) -> list[bytes]:
        """The pieces of the reply's JSON."""
        try:
            reply = await service.pool(self.request)
        except InvalidRequestError as error:
            if not (found := _INPUT.fullmatch(error.field or "")):
                raise
            field = self.inputs_field + found[1]
            raise InvalidRequestError(str(error).replace(found[0], field, 1), field) from None
        self.notices = sendable([*reply.notices, *notices_of(self.ignored)])
        if sum(map(len, reply.values)) <= _INLINE_BYTES:
            return self.write(reply, self.request.request_id, info)
        return await asyncio.to_thread(self.write, reply, self.request.request_id, info)


def with_list(head: JsonObject, key: str, entries: Sequence[bytes]) -> list[bytes]:
    """The JSON of `head` with one more key, whose list's entries are encoded already."""
    opening = msgspec.json.encode({**head, key: []}).removesuffix(b"]}")
    return [opening, *(b"," + e if i else e for i, e in enumerate(entries)), b"]}"]


def envelope(prefix: str, reply: PoolingReply, request_id: str, info: ModelInfo) -> JsonObject:
    """The keys that vLLM's replies have beside their results."""
    tokens, times = reply.prompt_tokens, reply.metrics
    return {
        "id": f"{prefix}-{request_id}",
        "object": "list",
        "created": int(times.arrival_time) if times else 0,
        "model": info.names[0],
        "system_fingerprint": reply.system_fingerprint,
        "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
    }
