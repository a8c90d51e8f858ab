"""Every API's format, by the path that it is posted to."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from lockstep.cluster.apis.core.errors import Failure
from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.gist import Gist
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.messages import body as messages
from lockstep.cluster.apis.messages import writer as messages_writer
from lockstep.cluster.apis.openai import chat, completions, routes, writer
from lockstep.cluster.apis.responses import body as responses
from lockstep.cluster.apis.responses import writer as responses_writer
from lockstep.cluster.apis.responses.store import OwnResponses
from lockstep.protos.config import DoorConfig

Parse = Callable[[Mapping[str, float], JsonObject], ApiCall]  # the model's defaults, and a body


class ApiFormat(NamedTuple):
    """All that is particular to one API. The call that `parse` makes brings the reply's writer."""

    parse: Parse
    error_body: Callable[[Failure], bytes]
    # This gives a body with the fields that the server's own options set.
    amend: Callable[[DoorConfig, JsonObject], JsonObject] = lambda _, body: body
    gist: Callable[[JsonObject], Gist] = writer.gist  # of a whole reply
    # This gives a `parse` that keeps and recalls the sender's replies, if the API does that.
    with_store: Callable[[OwnResponses], Parse] | None = None
    id_header: str | None = None  # where its SDKs look for a request's id, if not in X-Request-Id
    timeout_field: str | None = None  # Only the bodies that have one also take a `request_id`.


COMPLETIONS = ApiFormat(completions.parse, writer.error_body, routes.amend, timeout_field="timeout")
CHAT = ApiFormat(chat.parse, writer.error_body, routes.amend, timeout_field="timeout")
RESPONSES = ApiFormat(
    responses.parse,
    responses_writer.error_body,
    gist=responses_writer.gist,
    with_store=lambda store: partial(responses.parse, store=store),
)
MESSAGES = ApiFormat(
    messages.parse, messages_writer.error_body, gist=messages_writer.gist, id_header="Request-Id"
)


def format_of(body: JsonObject) -> ApiFormat:
    """The API that a body is for, where no path says."""
    return COMPLETIONS if body.get("messages") is None else CHAT


# SageMaker posts every body to one path.
_EITHER = CHAT._replace(parse=lambda defaults, body: format_of(body).parse(defaults, body))

FORMATS = {
    "/v1/completions": COMPLETIONS,
    "/v1/chat/completions": CHAT,
    "/v1/chat/completions/batch": CHAT._replace(parse=chat.parse_batch),
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
    "/invocations": _EITHER,
}
# These only count the tokens of a body's prompt. Each has the other keys of its reply.
COUNTERS: dict[str, tuple[ApiFormat, JsonObject]] = {
    "/v1/responses/input_tokens": (RESPONSES, {"object": "response.input_tokens"}),
    "/v1/messages/count_tokens": (MESSAGES._replace(parse=messages.parse_count), {}),
}
