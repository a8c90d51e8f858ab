"""Carries the APIs over HTTP: a whole reply, server-sent events, or an error."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from aiohttp import web

from lockstep.cluster.apis.errors import describe
from lockstep.cluster.apis.formats import CHAT, FORMATS, ApiFormat
from lockstep.cluster.apis.runner import running
from lockstep.cluster.doors.http.body import read_body
from lockstep.cluster.doors.http.notices import HttpNotices
from lockstep.cluster.doors.http.request_ids import request_id
from lockstep.protos.requests import RequestService
from lockstep.protos.tracing import trace_headers_in

_INLINE_BYTES = 2**20  # a larger reply is written a piece at a time
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the events back
}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


async def answer(
    service: RequestService, notices: HttpNotices, api: ApiFormat, http: web.Request
) -> web.StreamResponse:
    """The reply to a body of this API, in the form that it asked for."""
    info = await service.model_info()
    call = await read_body(http, partial(api.parse, info.default_sampling))
    name, trace = request_id(http, call.request.request_id), trace_headers_in(http.headers)
    call.request = replace(call.request, request_id=name, trace_headers=trace)
    async with running(service, info, call) as run:
        headers = notices.headers(run.notices)
        if not call.stream:
            pieces = await run.whole()
            body = b"".join(pieces) if sum(map(len, pieces)) <= _INLINE_BYTES else _paced(pieces)
            return web.Response(body=body, content_type="application/json", headers=headers)
        response = web.StreamResponse(headers=_EVENT_HEADERS | headers)
        with contextlib.suppress(ConnectionError):  # the client has gone
            await response.prepare(http)
            await response.write_eof(await run.stream(response.write))
        return response


def error_response(http: web.Request, error: Exception) -> web.Response:
    """The reply to a request that failed before its reply began, in the shape of its API."""
    failure = describe(error)
    return web.Response(
        status=failure.status,
        body=FORMATS.get(http.path, CHAT).error_body(failure),  # other routes use OpenAI's
        content_type="application/json",
        headers=_ERROR_HEADERS.get(failure.status),
    )


async def _paced(pieces: list[bytes]) -> AsyncIterator[bytes]:
    """Joining hundreds of megabytes would double them, and pause every other stream meanwhile."""
    for piece in pieces:
        yield piece
        await asyncio.sleep(0)  # a write never yields while the reader keeps up
