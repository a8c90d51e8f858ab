"""The OpenAI routes without HTTP, so that a row is checked and answered as a request is."""

from collections.abc import Mapping
from typing import Any, cast

import msgspec

from lockstep.cluster.doors.http import chat, completions, reply
from lockstep.cluster.doors.http.reply import Job, Route
from lockstep.cluster.doors.http.schema import JsonObject
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.requests import RequestService


def parse_body(
    body: JsonObject, sampling: Mapping[str, float], service: RequestService
) -> tuple[Route, Job]:
    """Check a body as its route does. A file has no use for a stream, so the reply is whole."""
    body = {**body, "stream": False}
    if "messages" in body:
        return chat.ROUTE, chat.parse(sampling, body)
    return completions.ROUTE, completions.parse(service, sampling, body)


async def whole_reply(
    service: RequestService, route: Route, job: Job, model: str, name: str
) -> JsonObject:
    """The route's reply. However this ends, none of the job's prompts is left running."""
    document = await reply.whole_reply(service, route, job, model, name)
    return msgspec.json.decode(msgspec.json.encode(document), type=dict[str, Any])


def check_body(body: JsonObject) -> JsonObject:
    """The body, once it has passed the checks that need no model."""
    parse_body(body, {}, cast(RequestService, None))  # only a reply calls the service
    return body


def check_defaults(fields: Mapping[str, Any]) -> JsonObject:
    """Refuse at once the fields that would fail every row."""
    for name in ("prompt", "messages", "seed"):
        if name in fields:
            raise InvalidRequestError(f"{name} cannot be set for every row at once", name)
    # A number for `logprobs` is all that a completion takes and a chat does not.
    is_chat = isinstance(fields.get("logprobs"), bool | None)
    check_body({"max_tokens": None, **fields, **({"messages": []} if is_chat else {"prompt": ""})})
    return dict(fields)
