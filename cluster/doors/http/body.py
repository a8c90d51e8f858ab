"""JSON bodies: read within limits, and written."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from lockstep.cluster.apis.core.errors import HttpError
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.media import MAX_REQUEST_BYTES
from lockstep.protos.reading.bounded_json import JsonGauge

T = TypeVar("T")

MAX_BODY_BYTES = MAX_REQUEST_BYTES  # text needs far less than pictures do
BODY_TIMEOUT_S = 120.0

_INLINE_BYTES = 2**14  # a larger body is checked off the event loop
_CHUNK_BYTES = 2**16


class Document:
    """A body that is decoded and not yet checked."""

    def __init__(self, fields: dict[str, Any], size_bytes: int) -> None:
        self.model: object = fields.get("model")
        self.size_bytes = size_bytes
        self._fields = fields

    def peek(self, name: str, *kinds: type[T]) -> T | None:
        """A field before the body is parsed, if it is of one of these types."""
        value: T | None = self._fields.get(name)
        return value if type(value) in kinds else None

    async def parsed(self, parse: Callable[[dict[str, Any]], T], may_be_slow: bool = False) -> T:
        """What `parse` makes of it, once. The fields are let go, since a stream may last long."""
        fields, self._fields = self._fields, {}
        if self.size_bytes > _INLINE_BYTES or may_be_slow:
            return await asyncio.to_thread(parse, fields)
        return parse(fields)


async def read_body(
    request: web.Request, parse: Callable[[dict[str, Any]], T], may_be_slow: bool = False
) -> T:
    """What `parse` makes of the request's JSON object. It `may_be_slow` even for a small one."""
    return await (await read_document(request)).parsed(parse, may_be_slow)


async def read_document(request: web.Request) -> Document:
    """The request's JSON object, for a route that must find its model before it can parse it."""
    _check_headers(request)
    try:
        # Most bodies have all arrived by now, and a timer would be wasted on them.
        async with asyncio.timeout(None if request.content.is_eof() else BODY_TIMEOUT_S):
            data = await _receive(request)
    except TimeoutError:
        raise HttpError(408, f"the body took over {BODY_TIMEOUT_S:g} s to arrive") from None
    if len(data) <= _INLINE_BYTES:
        return Document(_decode(data), len(data))
    return Document(await asyncio.to_thread(_decode, data), len(data))


def json_response(document: object, headers: dict[str, str] | None = None) -> web.Response:
    """`document` as a whole reply."""
    body = msgspec.json.encode(document)
    return web.Response(body=body, headers=headers, content_type="application/json")


def _check_headers(request: web.Request) -> None:
    _check_size(request.content_length or 0)
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise HttpError(415, "compressed bodies are not supported; send no Content-Encoding")
    # A web page may post other types to any address without the browser asking first.
    if "Origin" in request.headers and request.content_type != "application/json":
        raise HttpError(415, "a request from a web page needs Content-Type: application/json")


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HttpError(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")


async def _receive(request: web.Request) -> bytearray:
    gauge = JsonGauge()
    data = bytearray()
    try:
        while chunk := await request.content.read(_CHUNK_BYTES):
            _check_size(len(data) + len(chunk))
            gauge.feed(chunk, "body")
            data += chunk
            if len(data) > _CHUNK_BYTES:
                await asyncio.sleep(0)  # `read` never yields while a fast sender keeps it fed
    except (web.RequestPayloadError, ConnectionError) as error:
        raise InvalidRequestError(f"the body did not arrive whole: {error}", "body") from None
    return data


def _decode(data: bytearray) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}", "body") from None
    if not isinstance(document, dict):
        raise InvalidRequestError("the body must be a JSON object", "body")
    return document
