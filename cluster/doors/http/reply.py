"""Runs a request's prompts, and sends their choices whole or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec
from aiohttp import web

from lockstep.cluster.doors.http.body import json_response
from lockstep.cluster.doors.http.errors import describe
from lockstep.cluster.doors.http.request_ids import request_id
from lockstep.cluster.doors.http.schema import GenerationBody, JsonObject, StreamOptions, blaming
from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.requests import (
    ChoiceDelta,
    Prompt,
    PromptEcho,
    Request,
    RequestDelta,
    RequestService,
    RequestStream,
    Usage,
)
from lockstep.protos.sampling import SamplingParams
from lockstep.protos.tracing import trace_headers_in

_encode = msgspec.json.Encoder().encode

_INLINE_POSITIONS = 64  # more logprobs than this are formatted off the event loop
_INLINE_BYTES = 2**20  # a larger reply is written a choice at a time
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the events back
}


class Renderer(Protocol):
    """Shapes one prompt's choices as its route's JSON."""

    async def begin(self, prompt: PromptEcho) -> JsonObject:
        """Called first. Returns what the route adds to the top of the reply, or of its stream."""

    def pieces(self, choice: ChoiceDelta) -> Iterable[JsonObject]:
        """A stream's entries of `choices`, one per event."""

    def whole(self, choice: ChoiceDelta) -> JsonObject:
        """A finished choice."""


@dataclass(frozen=True, slots=True)
class Route:
    """The words in which one route's replies differ."""

    id_prefix: str
    whole_object: str
    chunk_object: str


@dataclass(frozen=True, slots=True)
class Job:
    """A checked request."""

    body: GenerationBody
    prompts: Sequence[Prompt]
    params: SamplingParams
    clamp_max_tokens: bool
    field_names: Mapping[str, str]  # the body's, where the request layer has another
    renderer: Callable[[int], Renderer]  # of the prompt with this number
    check_size: Callable[[], Awaitable[None]] | None = None  # a check that needs the model
    trace_headers: Mapping[str, str] | None = None


async def answer(
    http: web.Request, service: RequestService, route: Route, job: Job, model: str
) -> web.StreamResponse:
    """The reply to an HTTP request, in the form that it asked for."""
    name = request_id(http, job.body.request_id)
    job = replace(job, trace_headers=trace_headers_in(http.headers))
    if not job.body.stream:
        document = await whole_reply(service, route, job, model, name)
        if sum(map(len, document["choices"])) <= _INLINE_BYTES:
            return json_response(document)
        return web.Response(body=_in_pieces(document), content_type="application/json")
    head = _head(route, route.chunk_object, model, name)
    async with _running(service, job, name) as streams:
        return await _EventStream(head, job).send(http, streams)


async def whole_reply(
    service: RequestService, route: Route, job: Job, model: str, name: str
) -> JsonObject:
    """The unstreamed reply to the request `name`. Its choices are `msgspec.Raw` JSON."""
    head = _head(route, route.whole_object, model, name)
    async with _running(service, job, name) as streams:
        return {**head, **await _collect(job, streams)}


async def _in_pieces(document: JsonObject) -> AsyncIterator[bytes]:
    """Joining hundreds of megabytes would double them, and pause every other stream meanwhile."""
    choices = document.pop("choices")
    separator = _encode(document)[:-1] + b',"choices":['
    for choice in choices:
        yield separator + choice
        separator = b","
        await asyncio.sleep(0)  # a write never yields while the reader keeps up
    yield b"]}"


def _head(route: Route, kind: str, model: str, name: str) -> JsonObject:
    created = int(time.time())
    return {"id": f"{route.id_prefix}-{name}", "object": kind, "created": created, "model": model}


@asynccontextmanager
async def _running(
    service: RequestService, job: Job, name: str
) -> AsyncIterator[list[RequestStream]]:
    """Every prompt is admitted or none is, and however this ends none is left running."""
    streams: list[RequestStream] = []
    try:
        await _admit(service, job, name, streams)
        yield streams
    finally:
        for stream in streams:
            stream.close()


async def _admit(
    service: RequestService, job: Job, name: str, streams: list[RequestStream]
) -> None:
    try:
        if job.check_size is not None:
            await job.check_size()
        for number, prompt in enumerate(job.prompts):
            if number:
                await asyncio.sleep(0)  # admitting a short prompt never yields
            request = _request(job, f"{name}-{number}" if number else name, prompt)
            streams.append(await service.start(request))
    except InvalidRequestError as error:
        if (given := job.field_names.get(error.field or "")) is not None:
            raise blaming(given, error) from None
        raise


def _request(job: Job, name: str, prompt: Prompt) -> Request:
    body = job.body
    return Request(
        request_id=name,
        prompt=prompt,
        params=job.params,
        model=body.model or None,
        add_special_tokens=body.add_special_tokens,
        priority=body.priority,
        cache_salt=body.cache_salt,
        timeout_s=body.timeout,
        clamp_max_tokens=job.clamp_max_tokens,
        trace_headers=job.trace_headers,
    )


async def _collect(job: Job, streams: list[RequestStream]) -> JsonObject:
    choices: list[msgspec.Raw] = []
    extras: JsonObject = {}
    usages = []
    for number, stream in enumerate(streams):
        if number:
            await asyncio.sleep(0)  # reading a reply that has finished never yields
        reply = ReplyCollector()
        async for delta in stream:
            reply.add(delta)
        assert reply.prompt is not None and reply.usage is not None
        renderer = job.renderer(number)
        extras.update(await renderer.begin(reply.prompt))
        whole = reply.choices
        if _is_heavy(whole, len(whole) * len(reply.prompt.logprobs or ())):
            choices += await asyncio.to_thread(_whole_choices, renderer, whole)
        else:
            choices += _whole_choices(renderer, whole)
        usages.append(reply.usage)
    return {"choices": choices, "usage": _usage(usages), **extras}


def _whole_choices(renderer: Renderer, choices: list[ChoiceDelta]) -> list[msgspec.Raw]:
    return [msgspec.Raw(_encode(renderer.whole(choice))) for choice in choices]


def _is_heavy(choices: list[ChoiceDelta], echoed_positions: int) -> bool:
    positions = echoed_positions
    for choice in choices:
        positions += len(choice.logprobs or ())
    return positions > _INLINE_POSITIONS


def _usage(usages: Sequence[Usage]) -> JsonObject:
    prompt = sum(usage.prompt_tokens for usage in usages)
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
    }


class _EventStream:
    """One streamed reply. Each delta is one write, and tokens coalesce behind a slow reader."""

    def __init__(self, head: JsonObject, job: Job) -> None:
        options = job.body.stream_options or StreamOptions()
        self._job = job
        self._final_usage = bool(options.include_usage)
        self._running_usage = bool(options.continuous_usage_stats)
        self._response = web.StreamResponse(headers=_EVENT_HEADERS)
        self._head = head
        # What every event starts and ends with is encoded once.
        self._opening = self._opening_with({})
        self._closing = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"
        self._usages: list[Usage] = []

    async def send(self, http: web.Request, streams: list[RequestStream]) -> web.StreamResponse:
        try:
            await self._response.prepare(http)
            await self._response.write_eof(await self._run(streams) + b"data: [DONE]\n\n")
        except ConnectionError:
            pass  # the client has gone
        return self._response

    async def _run(self, streams: list[RequestStream]) -> bytes:
        """Relay every choice, and return the event that ends the reply, if there is one."""
        try:
            if len(streams) == 1:
                await self._relay(0, streams[0])
            else:
                await self._relay_all(streams)
        except ConnectionError:
            raise
        except Exception as error:
            return b"data: " + describe(error)[1] + b"\n\n"
        if self._final_usage:
            return self._opening + self._closing_with(self._usages)
        return b""

    async def _relay_all(self, streams: list[RequestStream]) -> None:
        tasks = [asyncio.create_task(self._relay(*numbered)) for numbered in enumerate(streams)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _relay(self, number: int, stream: RequestStream) -> None:
        renderer = self._job.renderer(number)
        write = self._response.write
        has_logprobs = self._job.params.logprobs is not None
        usage = Usage(0, 0, 0)
        echoed = 0  # the prompt's logprobs, which go with each choice's first piece
        begun: set[int] = set()
        async for delta in stream:
            opening, closing = self._opening, self._closing
            if delta.prompt is not None:
                echoed = len(delta.prompt.logprobs or ())
                opening = self._opening_with(await renderer.begin(delta.prompt))
            if self._running_usage:
                usage = _usage_after(usage, delta)
                closing = self._closing_with([usage])
            if has_logprobs and _is_heavy(delta.choices, echoed and echoed * _begin(begun, delta)):
                events = await asyncio.to_thread(self._events, renderer, delta, opening, closing)
            else:
                events = self._events(renderer, delta, opening, closing)
            await write(events)
            if delta.usage is not None:
                self._usages.append(delta.usage)

    def _events(
        self, renderer: Renderer, delta: RequestDelta, opening: bytes, closing: bytes
    ) -> bytes:
        """Only the first has `opening`, which may hold a whole prompt's ids."""
        parts: list[bytes] = []
        for choice in delta.choices:
            for piece in renderer.pieces(choice):
                parts += (opening, _encode(piece), closing)
                opening = self._opening
        return b"".join(parts)

    def _opening_with(self, fields: JsonObject) -> bytes:
        return b"data: " + _encode(self._head | fields)[:-1] + b',"choices":['

    @staticmethod
    def _closing_with(usages: Sequence[Usage]) -> bytes:
        return b'],"usage":' + _encode(_usage(usages)) + b"}\n\n"


def _begin(begun: set[int], delta: RequestDelta) -> int:
    """Add the delta's choices to `begun`, and return how many were new to it."""
    before = len(begun)
    begun.update(choice.index for choice in delta.choices)
    return len(begun) - before


def _usage_after(before: Usage, delta: RequestDelta) -> Usage:
    if delta.usage is not None:
        return delta.usage
    generated = before.completion_tokens + sum(len(choice.token_ids) for choice in delta.choices)
    if delta.prompt is not None:
        return Usage(len(delta.prompt.token_ids), generated, delta.prompt.cached_tokens)
    return Usage(before.prompt_tokens, generated, before.cached_tokens)
