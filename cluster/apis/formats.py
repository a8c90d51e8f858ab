"""Every API's format, by the path that it is posted to."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from lockstep.cluster.apis.errors import Failure
from lockstep.cluster.apis.fields import JsonObject
from lockstep.cluster.apis.openai import chat, completions, writer
from lockstep.cluster.apis.runner import ApiCall


class ApiFormat(NamedTuple):
    """All that is particular to one API. The call that `parse` makes brings the reply's writer."""

    parse: Callable[[Mapping[str, float], JsonObject], ApiCall]  # the model's defaults, and a body
    error_body: Callable[[Failure], bytes]


COMPLETIONS = ApiFormat(completions.parse, writer.error_body)
CHAT = ApiFormat(chat.parse, writer.error_body)

FORMATS = {"/v1/completions": COMPLETIONS, "/v1/chat/completions": CHAT}
