"""Carries the APIs over HTTP: a whole reply, server-sent events, or an error."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial

from aiohttp import web

from lockstep.cluster.apis.core.errors import describe
from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.runner import ApiCall, Run, prompt_ids, running
from lockstep.cluster.apis.formats import ApiFormat
from lockstep.cluster.doors.desk import Desk
from lockstep.cluster.doors.http.body import Document, json_response, read_document
from lockstep.cluster.doors.http.notices import HttpNotices
from lockstep.cluster.doors.http.request_ids import RequestIds
from lockstep.cluster.doors.http.stored import StoredResponses
from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import InvalidRequestError, TenantLimitError
from lockstep.protos.tenants import Sender
from lockstep.protos.text.requests import ChatPrompt, ModelInfo, RequestService, notices_with

_Settle = Callable[[], Awaitable[None]] | None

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
        desk: Desk,
        ids: RequestIds,
        notices: HttpNotices,
        stored: StoredResponses,
        config: DoorConfig,
    ) -> None:
        self._desk = desk
        self._ids = ids
        self._notices = notices
        self._stored = stored
        self._config = config

    async def answer(self, api: ApiFormat, http: web.Request) -> web.StreamResponse:
        """The reply to a body of this API, in the form that it asked for."""
        document = await read_document(http)
        visit = self._ids.visit(http, document, api.timeout_field)
        async with self._desk.serving(document.model, visit) as service:
            info = await service.model_info()
            call = await self._parse(api, document, info)
            run = partial(self._run, api, http, service, info, call)
            ids_of = partial(prompt_ids, call=call)
            return await self._ids.run(http, call.request.request_id, run, ids_of)

    async def count(self, api: ApiFormat, others: JsonObject, http: web.Request) -> web.Response:
        """How many tokens the prompt of this body has."""
        document = await read_document(http)
        async with self._desk.describing(document.model) as service:
            call = await self._parse(api, document, await service.model_info())
            request = call.request
            assert isinstance(request.prompt, ChatPrompt)
            try:
                tokens = await service.tokenize(request.prompt, request.add_special_tokens)
            except InvalidRequestError as error:
                raise call.blamed(error) from None
        headers = self._notices.headers(call.all_notices(notices_with(tokens)))
        return json_response({**others, "input_tokens": len(tokens)}, headers)

    async def _run(
        self,
        api: ApiFormat,
        http: web.Request,
        service: RequestService,
        info: ModelInfo,
        call: ApiCall,
        request_id: str,
        sender: Sender,
    ) -> web.StreamResponse:
        call.request = replace(call.request, request_id=request_id, sender=sender)
        # A client may ask any door for a stored response as soon as it has the reply's end.
        settle = None if api.with_store is None else self._stored.settle
        async with running(service, info, call) as run:
            headers = self._notices.headers(run.notices)
            if call.stream:
                return await _streamed(http, run, headers, settle)
            return await _whole(run, headers, settle)

    async def _parse(self, api: ApiFormat, document: Document, info: ModelInfo) -> ApiCall:
        parse, recalls = api.parse, False
        if api.with_store is not None and (store := self._stored.own()) is not None:
            parse, recalls = api.with_store(store), True
        call = await document.parsed(
            lambda body: parse(info.default_sampling, api.amend(self._config, body)), recalls
        )
        self._notices.check(call.ignored)
        return call


def error_response(api: ApiFormat, error: Exception) -> web.Response:
    """The reply to a request that failed before its reply began, in the shape of its API."""
    failure = describe(error)
    headers = _ERROR_HEADERS.get(failure.status)
    if isinstance(error, TenantLimitError):
        headers = {"Retry-After": str(error.retry_after_s)}
    return web.Response(
        status=failure.status,
        body=api.error_body(failure),
        content_type="application/json",
        headers=headers,
    )


async def _whole(run: Run, headers: dict[str, str], settle: _Settle) -> web.StreamResponse:
    pieces = await run.whole()
    if settle is not None:
        await settle()
    return whole_response(pieces, headers)


def whole_response(pieces: list[bytes], headers: dict[str, str]) -> web.StreamResponse:
    """A reply whose JSON is in these pieces."""
    body = b"".join(pieces) if sum(map(len, pieces)) <= _INLINE_BYTES else _paced(pieces)
    return web.Response(body=body, content_type="application/json", headers=headers)


async def _streamed(
    http: web.Request, run: Run, headers: dict[str, str], settle: _Settle
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_HEADERS | headers)
    with contextlib.suppress(ConnectionError):  # the client has gone
        await response.prepare(http)
        last_events = await run.stream(response.write)
        if settle is not None:
            await settle()
        await response.write_eof(last_events)
    return response


async def _paced(pieces: list[bytes]) -> AsyncIterator[bytes]:
    """Joining hundreds of megabytes would double them, and pause every other stream meanwhile."""
    for piece in pieces:
        yield piece
        await asyncio.sleep(0)  # a write never yields while the reader keeps up
