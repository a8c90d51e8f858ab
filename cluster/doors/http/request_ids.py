"""A request's id, which is also what gRPC's Abort takes."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from aiohttp import web

from lockstep.cluster.apis.core.runner import ApiCall, prompt_ids
from lockstep.protos.errors import InvalidRequestError

HEADER = "X-Request-Id"

_VALID = re.compile(r"[ -~]{1,200}")  # it goes back in a header
# aiohttp serves each request in a task of its own.
_CHOSEN: ContextVar[str] = ContextVar("request_id", default="")


class RequestIds:
    """The ids of one door's requests in flight."""

    def __init__(self) -> None:
        self._held: set[str] = set()

    @contextmanager
    def holding(self, http: web.Request, call: ApiCall) -> Iterator[str]:
        """The body's id, or else the header's, or else a new one.

        A service mesh gives one header to all the requests that it makes for one of its own, so a
        header that is in flight gets a suffix. The request layer refuses a body's id that is.
        """
        from_body = call.request.request_id
        chosen = from_body or http.headers.get(HEADER) or uuid.uuid4().hex
        if not _VALID.fullmatch(chosen):
            field = "request_id" if from_body else HEADER
            raise InvalidRequestError(f"{field} must be 1 to 200 printable ASCII characters", field)
        if not from_body and not self._held.isdisjoint(prompt_ids(chosen, call)):
            chosen = f"{chosen}-{uuid.uuid4().hex}"
        _CHOSEN.set(chosen)
        own = set(prompt_ids(chosen, call)) - self._held
        self._held |= own
        try:
            yield chosen
        finally:
            self._held -= own


def id_for_reply(request: web.Request) -> str:
    """What goes in the reply's header: the caller's own, where it sent one."""
    sent = request.headers.get(HEADER, "")
    return sent if _VALID.fullmatch(sent) else _CHOSEN.get() or uuid.uuid4().hex
