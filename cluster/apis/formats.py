"""Every API's format, by the path that it is posted to."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from lockstep.cluster.apis.core.errors import Failure
from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.openai import chat, completions, routes, writer
from lockstep.protos.config import DoorConfig


class ApiFormat(NamedTuple):
    """All that is particular to one API. The call that `parse` makes brings the reply's writer."""

    parse: Callable[[Mapping[str, float], JsonObject], ApiCall]  # the model's defaults, and a body
    error_body: Callable[[Failure], bytes]
    # This gives a body with the fields that the server's own options set.
    amend: Callable[[DoorConfig, JsonObject], JsonObject] = lambda _, body: body


COMPLETIONS = ApiFormat(completions.parse, writer.error_body, routes.amend)
CHAT = ApiFormat(chat.parse, writer.error_body, routes.amend)


def format_of(body: JsonObject) -> ApiFormat:
    """The API that a body is for, where no path says."""
    return COMPLETIONS if body.get("messages") is None else CHAT


# SageMaker posts every body to one path.
_EITHER = CHAT._replace(parse=lambda defaults, body: format_of(body).parse(defaults, body))

FORMATS = {"/v1/completions": COMPLETIONS, "/v1/chat/completions": CHAT, "/invocations": _EITHER}
