"""A request's id, which is also what gRPC's Abort takes."""

import re
import uuid
from contextvars import ContextVar

from aiohttp import web

from lockstep.protos.errors import InvalidRequestError

HEADER = "X-Request-Id"

_VALID = re.compile(r"[ -~]{1,200}")  # it goes back in a header
# aiohttp serves each request in a task of its own.
_CHOSEN: ContextVar[str] = ContextVar("request_id", default="")


def request_id(request: web.Request, from_body: str) -> str:
    """The body's id, or else the header's, or else a new one."""
    chosen = from_body or request.headers.get(HEADER) or uuid.uuid4().hex
    if not _VALID.fullmatch(chosen):
        field = "request_id" if from_body else HEADER
        raise InvalidRequestError(f"{field} must be 1 to 200 printable ASCII characters", field)
    _CHOSEN.set(chosen)
    return chosen


def id_for_reply(request: web.Request) -> str:
    """What goes in the reply's header: the caller's own, where it sent one."""
    sent = request.headers.get(HEADER, "")
    return sent if _VALID.fullmatch(sent) else _CHOSEN.get() or uuid.uuid4().hex
