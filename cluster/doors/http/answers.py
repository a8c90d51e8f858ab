"""Carries the APIs over HTTP: a whole reply, server-sent events, or an error."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace

from aiohttp import web

from lockstep.cluster.apis.core.errors import describe
from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.runner import ApiCall, Run, running
from lockstep.cluster.apis.formats import ApiFormat
from lockstep.cluster.doors.http.body import json_response, read_body
from lockstep.cluster.doors.http.model import check_served
from lockstep.cluster.doors.http.notices import HttpNotices
from lockstep.cluster.doors.http.request_ids import RequestIds
from lockstep.cluster.doors.http.stored import StoredResponses
from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.requests import ChatPrompt, ModelInfo, RequestService, notices_with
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


class ApiRoutes:
    """The routes in `FORMATS` and `COUNTERS`."""

    def __init__(
        self,
        service: RequestService,
        notices: HttpNotices,
        stored: StoredResponses,
        config: DoorConfig,
    ) -> None:
        self._service = service
        self._notices = notices
        self._stored = stored
        self._config = config
        self._ids = RequestIds()

    async def answer(self, api: ApiFormat, http: web.Request) -> web.StreamResponse:
        """The reply to a body of this API, in the form that it asked for."""
        info = await self._service.model_info()
        call = await self._read(api, http, info)
        with self._ids.holding(http, call) as request_id:
            trace = trace_headers_in(http.headers)
            call.request = replace(call.request, request_id=request_id, trace_headers=trace)
            async with running(self._service, info, call) as run:
                headers = self._notices.headers(run.notices)
                return await (
                    _streamed(http, run, headers) if call.stream else _whole(run, headers)
                )

    async def count(self, api: ApiFormat, others: JsonObject, http: web.Request) -> web.Response:
        """How many tokens the prompt of this body has."""
        info = await self._service.model_info()
        call = await self._read(api, http, info)
        request = call.request
        check_served(request.model, info)
        assert isinstance(request.prompt, ChatPrompt)
        try:
            tokens = await self._service.tokenize(request.prompt, request.add_special_tokens)
        except InvalidRequestError as error:
            raise call.blamed(error) from None
        headers = self._notices.headers(call.all_notices(notices_with(tokens)))
        return json_response({**others, "input_tokens": len(tokens)}, headers)

    async def _read(self, api: ApiFormat, http: web.Request, info: ModelInfo) -> ApiCall:
        parse, recalls = api.parse, False
        if api.with_store is not None and (store := self._stored.of(http)) is not None:
            parse, recalls = api.with_store(store), True
        call = await read_body(
            http, lambda body: parse(info.default_sampling, api.amend(self._config, body)), recalls
        )
        self._notices.check(call.ignored)
        return call


def error_response(api: ApiFormat, error: Exception) -> web.Response:
    """The reply to a request that failed before its reply began, in the shape of its API."""
    failure = describe(error)
    return web.Response(
        status=failure.status,
        body=api.error_body(failure),
        content_type="application/json",
        headers=_ERROR_HEADERS.get(failure.status),
    )


async def _whole(run: Run, headers: dict[str, str]) -> web.StreamResponse:
    pieces = await run.whole()
    body = b"".join(pieces) if sum(map(len, pieces)) <= _INLINE_BYTES else _paced(pieces)
    return web.Response(body=body, content_type="application/json", headers=headers)


async def _streamed(http: web.Request, run: Run, headers: dict[str, str]) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_HEADERS | headers)
    with contextlib.suppress(ConnectionError):  # the client has gone
        await response.prepare(http)
        await response.write_eof(await run.stream(response.write))
    return response


async def _paced(pieces: list[bytes]) -> AsyncIterator[bytes]:
    """Joining hundreds of megabytes would double them, and pause every other stream meanwhile."""
    for piece in pieces:
        yield piece
        await asyncio.sleep(0)  # a write never yields while the reader keeps up
