"""Runs a checked body's prompts, and has its API's format write the reply, whole or streamed."""

import abc
import asyncio
import contextlib
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from lockstep.cluster.apis.core.errors import Failure, describe
from lockstep.cluster.apis.core.events import framed
from lockstep.cluster.apis.core.fields import blaming
from lockstep.cluster.apis.core.unknown import Ignored, notices_of
from lockstep.cluster.requests.replies.collect import ReplyCollector, collected
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.fingerprints import shared_by
from lockstep.protos.reading.checks import reworded
from lockstep.protos.text.notices import sendable
from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.requests import (
    ChoiceDelta,
    ModelInfo,
    Prompt,
    PromptEcho,
    Request,
    RequestDelta,
    RequestService,
    RequestStream,
    Usage,
)

# Logprobs for more positions than this, or more entries in all, are formatted off the event loop.
_INLINE_POSITIONS, _INLINE_ENTRIES = 64, 2048
# The request layer names a chat's parts by their places in a chat completion's body.
_CHAT_PATH = re.compile(r"\b(?:messages|tools)\[\d+\](?:\.[a-z_]+(?:\[\d+\])?)*")

PULSE_S = 15.0

Write = Callable[[bytes], Awaitable[None]]


class ReplyWriter(Protocol):
    """Writes one reply in its API's shape. `add` and `events` may be called on another thread."""

    async def begin(self, number: int, prompt: PromptEcho) -> None:
        """Take the prompt with this number, before any of its choices."""

    def add(self, number: int, choices: list[ChoiceDelta], metrics: RequestMetrics | None) -> None:
        """Take a prompt's finished choices, for a whole reply. Prompts come in order."""

    def document(self, usage: Usage, fingerprint: str) -> list[bytes]:
        """The whole reply's JSON, in pieces so that a huge one need never be joined."""

    def events(self, number: int, delta: RequestDelta) -> bytes:
        """A stream's server-sent events for one delta of a prompt."""

    def last_events(self, outcome: Usage | Failure) -> bytes:
        """The events that end a stream."""


class Pulsing(abc.ABC):
    """A writer whose clients give up on a silent stream, as one is during a long prefill."""

    @abc.abstractmethod
    def pulse(self) -> bytes:
        """Events that only show the stream to be alive. This may run while `events` does."""


@dataclass(slots=True)
class ApiCall:
    """A checked body. Whoever runs it first gives `request` an id."""

    request: Request
    stream: bool
    writer: Callable[[RequestService, str, str], ReplyWriter]  # given the id and the model's name
    field_names: Mapping[str, str]  # the body's names, where the request layer has others
    further_prompts: Sequence[Prompt] = ()  # each runs as a copy of `request`
    check_size: Callable[[RequestService], Awaitable[None]] | None = None  # needs the model
    notices: Sequence[str] = ()  # each names a part of the body that has no effect
    ignored: Ignored = field(default_factory=dict)  # further notices, which a door may refuse
    # The body's own path for each `messages[i]` and `tools[i]` of the prompt, where they differ.
    paths: Mapping[str, str] = field(default_factory=dict)

    def all_notices(self, of_layer: Iterable[str]) -> tuple[str, ...]:
        """The request layer's come first, so that unknown fields cannot crowd them out."""
        notices = [*map(self._with_own_paths, of_layer), *self.notices, *notices_of(self.ignored)]
        return sendable(notices) if notices else ()

    def blamed(self, error: InvalidRequestError) -> InvalidRequestError:
        """An error of the request layer's, as that of the body's field."""
        message = self._with_own_paths(str(error))
        if self.paths and (found := _CHAT_PATH.match(str(error))):
            return reworded(error, message, self._own_path(found))
        name = self.field_names.get(error.field or "", error.field)
        return blaming(name, reworded(error, message, error.field))

    def _with_own_paths(self, sentence: str) -> str:
        return _CHAT_PATH.sub(self._own_path, sentence) if self.paths else sentence

    def _own_path(self, found: re.Match[str]) -> str:
        whole, _, inner = found[0].partition(".")
        part, dot, rest = inner.partition(".")
        if (own := self.paths.get(f"{whole}.{part}")) is not None:  # a picture
            return own + dot + rest
        return self.paths.get(whole, found[0])


def prompt_ids(request_id: str, call: ApiCall) -> list[str]:
    """The id of each prompt's request, for a call with this id."""
    return [request_id, *(f"{request_id}-{n}" for n in range(1, len(call.further_prompts) + 1))]


@contextlib.asynccontextmanager
async def running(service: RequestService, info: ModelInfo, call: ApiCall) -> AsyncIterator["Run"]:
    """Every prompt is admitted or none is, and however this ends none is left running."""
    request, streams = call.request, []
    if call.further_prompts:
        request = replace(request, call_id=uuid.uuid4().hex)
    model = request.model if request.model and request.model in info.adapters else info.names[0]
    writer = call.writer(service, request.request_id, model)
    try:
        try:
            if call.check_size is not None:
                await call.check_size(service)
            streams.append(await service.start(request))
            further_ids = prompt_ids(request.request_id, call)[1:] if call.further_prompts else ()
            for request_id, prompt in zip(further_ids, call.further_prompts, strict=True):
                await asyncio.sleep(0)  # admitting a short prompt never yields
                further = replace(request, request_id=request_id, prompt=prompt)
                streams.append(await service.start(further))
        except InvalidRequestError as error:
            where = f" (in the prompt at index {len(streams)})" if streams else ""
            raise call.blamed(reworded(error, f"{error}{where}", error.field)) from None
        notices = call.all_notices(notice for stream in streams for notice in stream.notices)
        yield Run(writer, streams, request.params.logprobs is not None, notices)
    finally:
        for stream in streams:
            stream.close()


@dataclass(frozen=True, slots=True)
class Run:
    """An admitted call, with one stream for each prompt. Use `whole` or `stream`, once."""

    writer: ReplyWriter
    streams: Sequence[RequestStream]
    has_logprobs: bool
    notices: Sequence[str]  # the body's and the request layer's

    async def whole(self) -> list[bytes]:
        """The pieces of the reply's JSON. A request that fails raises its error."""
        usages, fingerprints = [], []
        for number, stream in enumerate(self.streams):
            if number:
                await asyncio.sleep(0)  # reading a reply that has finished never yields
            reply = await collected(stream)
            usages.append(await add_reply(self.writer, number, reply))
            fingerprints.append(reply.fingerprint)
        return self.writer.document(_total(usages), shared_by(fingerprints))

    async def stream(self, write: Write) -> bytes:
        """Write each delta's events, and return the last ones, which tell of any failure.

        Tokens coalesce while `write` waits. If it raises `ConnectionError`, so does this.
        """
        writer = self.writer
        pulses = asyncio.create_task(_pulse(writer, write)) if isinstance(writer, Pulsing) else None
        try:
            relay = self._relay(0, write) if len(self.streams) == 1 else self._relay_all(write)
            return framed(writer.last_events(await relay))
        except ConnectionError:
            raise
        except Exception as error:
            return framed(writer.last_events(describe(error)))
        finally:
            if pulses is not None:
                pulses.cancel()

    async def _relay_all(self, write: Write) -> Usage:
        tasks = [asyncio.create_task(self._relay(n, write)) for n in range(len(self.streams))]
        try:
            return _total(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _relay(self, number: int, write: Write) -> Usage:
        events, has_logprobs = self.writer.events, self.has_logprobs
        echoed = 0  # the prompt's logprobs, which go with each choice's first piece
        begun: set[int] = set()
        async for delta in self.streams[number]:
            if delta.prompt is not None:
                echoed = len(delta.prompt.logprobs or ())
                await self.writer.begin(number, delta.prompt)
            if has_logprobs and _is_heavy(delta.choices, echoed and echoed * _begin(begun, delta)):
                await write(framed(await asyncio.to_thread(events, number, delta)))
            else:
                await write(framed(events(number, delta)))
        assert delta.usage is not None
        return delta.usage


async def add_reply(writer: ReplyWriter, number: int, reply: ReplyCollector) -> Usage:
    """Give the writer one prompt's finished reply, and return its usage."""
    assert reply.prompt is not None and reply.usage is not None
    await writer.begin(number, reply.prompt)
    choices = reply.choices
    if _is_heavy(choices, len(choices) * len(reply.prompt.logprobs or ())):
        await asyncio.to_thread(writer.add, number, choices, reply.metrics)
    else:
        writer.add(number, choices, reply.metrics)
    return reply.usage


async def _pulse(writer: Pulsing, write: Write) -> None:
    with contextlib.suppress(ConnectionError):  # the relay's own next write ends the stream
        while True:
            await asyncio.sleep(PULSE_S)
            await write(framed(writer.pulse()))


def _is_heavy(choices: list[ChoiceDelta], echoed_positions: int) -> bool:
    positions, width = echoed_positions, 0
    for choice in choices:
        if choice.logprobs:
            positions += len(choice.logprobs)
            width = len(choice.logprobs[0])
    return positions > _INLINE_POSITIONS or positions * width > _INLINE_ENTRIES


def _begin(begun: set[int], delta: RequestDelta) -> int:
    """Add the delta's choices to `begun`, and return how many were new to it."""
    before = len(begun)
    begun.update(choice.index for choice in delta.choices)
    return len(begun) - before


def _total(usages: Sequence[Usage]) -> Usage:
    if len(usages) == 1:
        return usages[0]
    return Usage(
        sum(usage.prompt_tokens for usage in usages),
        sum(usage.completion_tokens for usage in usages),
        sum(usage.cached_tokens for usage in usages),
        sum(usage.reasoning_tokens for usage in usages),
    )
