"""A request's id, which is also what gRPC's Abort takes."""

import re
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import TypeVar

from aiohttp import web

from lockstep.cluster.directory import Visit
from lockstep.cluster.doors.desk import Desk
from lockstep.cluster.doors.http.body import Document
from lockstep.protos.errors import DuplicateRequestError, InvalidRequestError
from lockstep.protos.tenants import Sender

T = TypeVar("T")

HEADER = "X-Request-Id"

_VALID = re.compile(r"[ -~]{1,200}")  # it goes back in a header
# aiohttp serves each request in a task of its own.
_CHOSEN: ContextVar[str] = ContextVar("request_id", default="")


class RequestIds:
    """The ids of one door's requests in flight."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._held: set[str] = set()

    def visit(self, http: web.Request, document: Document, timeout_field: str | None) -> Visit:
        """A body that may be held. With no `timeout_field`, it has no `request_id` either."""
        from_body = timeout_s = None
        if timeout_field is not None:
            from_body = document.peek("request_id", str)
            timeout_s = document.peek(timeout_field, float, int)
        chosen = from_body or http.headers.get(HEADER)
        return self._desk.visit(chosen, document.size_bytes, timeout_s)

    async def run(
        self,
        http: web.Request,
        from_body: str | None,
        answer: Callable[[str, Sender], Awaitable[T]],
        ids_of: Callable[[str], Sequence[str]] = lambda chosen: (chosen,),
    ) -> T:
        """Call `answer` with the body's id, or else the header's, or else a new one.

        A service mesh gives one header to all the requests that it makes for one of its own, so a
        header that is in flight gets a suffix. The request layer refuses a body's id that is.
        """
        chosen = from_body or http.headers.get(HEADER) or uuid.uuid4().hex
        if not _VALID.fullmatch(chosen):
            field = "request_id" if from_body else HEADER
            raise InvalidRequestError(f"{field} must be 1 to 200 printable ASCII characters", field)

        async def attempt(request_id: str, has_spare_id: bool) -> T:
            own = set(map(self._desk.caller.tenant.own, ids_of(request_id)))
            if has_spare_id and not self._held.isdisjoint(own):
                raise DuplicateRequestError
            _CHOSEN.set(request_id)
            own -= self._held
            self._held |= own
            try:
                return await answer(request_id, Sender(has_spare_id=has_spare_id))
            finally:
                self._held -= own

        try:
            return await attempt(chosen, not from_body)
        except DuplicateRequestError:  # only the request layer knows of the other doors' ids
            if from_body:
                raise
        return await attempt(f"{chosen}-{uuid.uuid4().hex}", False)


def id_for_reply(request: web.Request) -> str:
    """What goes in the reply's header: the caller's own, where it sent one."""
    sent = request.headers.get(HEADER, "")
    return sent if _VALID.fullmatch(sent) else _CHOSEN.get() or uuid.uuid4().hex
