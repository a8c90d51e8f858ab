"""A reply as a row of parts: thoughts, texts and calls, each of which opens, grows and closes."""

import abc
import itertools
import json
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from lockstep.cluster.apis.core.errors import Failure
from lockstep.cluster.apis.core.events import named_event
from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.runner import Pulsing
from lockstep.cluster.requests.bounds.plain_json import plain_copy
from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.protos.reading.bounded_json import JsonGauge
from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.requests import (
    ChoiceDelta,
    PromptEcho,
    RequestDelta,
    ToolCallDelta,
    Usage,
)

Kind = Literal["thought", "text", "call"]

# A client sends arguments back some levels down in a body, whose depth has a limit.
_AROUND_ARGUMENTS = b"[" * 8


@dataclass(slots=True)
class Part:
    """An item of a response, or a block of a message."""

    kind: Kind
    index: int
    call: ToolCallDelta | None = None  # a call's first piece, which has its id and name
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> JsonObject:
        """A call's, as an object. Whatever else a model wrote is kept as the text of one."""
        text = self.text
        try:
            JsonGauge().feed(_AROUND_ARGUMENTS + text.encode(), "arguments")
            value = plain_copy("arguments", json.loads(text.strip() or "{}", strict=False))
        except ValueError:
            value = None
        return value if isinstance(value, dict) else {"arguments": text}


class PartWriter(Pulsing):
    """A `ReplyWriter` of one choice. A whole reply takes a stream's steps, and drops the events."""

    def __init__(self, streams: bool) -> None:
        self._streams = streams
        self._prompt: PromptEcho | None = None
        self._fingerprint = ""
        self._closed: list[JsonObject] = []  # what `_close` made of each part
        self._finish = ChoiceDelta(0)  # the last delta, which tells why the reply ended
        self._part: Part | None = None
        self._indexes = itertools.count()
        self._reply = ReplyCollector()
        self._events: list[bytes] = []

    @abc.abstractmethod
    def _start(self) -> None:
        """Emit what a stream begins with."""

    @abc.abstractmethod
    def _open(self, part: Part) -> None:
        """Emit the start of a part."""

    @abc.abstractmethod
    def _grow(self, part: Part, piece: str) -> None:
        """Emit what is new in a part."""

    @abc.abstractmethod
    def _close(self, part: Part) -> JsonObject:
        """Emit the end of a part, and return it as a whole reply has it."""

    @abc.abstractmethod
    def _end(self, usage: Usage) -> JsonObject:
        """Emit what a stream ends with, and return the whole reply."""

    @abc.abstractmethod
    def _fail(self, failure: Failure) -> None:
        """Emit what a failed stream ends with."""

    async def begin(self, number: int, prompt: PromptEcho) -> None:
        self._prompt = prompt

    def add(self, number: int, choices: list[ChoiceDelta], metrics: RequestMetrics | None) -> None:
        self._take(choices[0])

    def document(self, usage: Usage, fingerprint: str) -> list[bytes]:
        self._fingerprint = fingerprint
        self._close_part()
        return [msgspec.json.encode(self._end(usage))]

    def events(self, number: int, delta: RequestDelta) -> bytes:
        self._fingerprint = delta.system_fingerprint
        self._reply.add(delta)
        if delta.prompt is not None:
            self._start()
        for choice in delta.choices:
            self._take(choice)
        return self._flush()

    def last_events(self, outcome: Usage | Failure) -> bytes:
        if isinstance(outcome, Failure):
            self._fail(outcome)
            return self._flush()
        self._close_part()
        self._end(outcome)
        return self._flush()

    def _emit(self, name: str, **fields: object) -> None:
        if self._streams:
            self._events.append(named_event(name, **fields))

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _take(self, choice: ChoiceDelta) -> None:
        """A delta keeps no order among its kinds, but the rest of an open call must be first."""
        calls, part = choice.tool_calls, self._part
        if calls and part and part.call and part.call.index == calls[0].index:
            self._extend(part, calls[0].arguments)
            calls = calls[1:]
        if choice.reasoning:
            self._extend(self._part_of("thought"), choice.reasoning)
        if choice.text:
            self._extend(self._part_of("text"), choice.text)
        for call in calls:
            if call.name is not None:  # any other only marks the end of a call that text has closed
                self._extend(self._part_of("call", call), call.arguments)
        if choice.finish_reason is not None:
            self._finish = choice

    def _part_of(self, kind: Kind, call: ToolCallDelta | None = None) -> Part:
        """The open part if it is of this kind, and otherwise a new one. Each call gets its own."""
        if self._part is not None and self._part.kind == kind and call is None:
            return self._part
        self._close_part()
        self._part = Part(kind, next(self._indexes), call)
        self._open(self._part)
        return self._part

    def _extend(self, part: Part, piece: str) -> None:
        if piece:
            part.pieces.append(piece)
            self._grow(part, piece)

    def _close_part(self) -> None:
        part, self._part = self._part, None
        if part is not None and not self._is_cut_call(part):
            self._closed.append(self._close(part))

    def _is_cut_call(self, part: Part) -> bool:
        """Agents run a call once it is closed, so one that a whole reply leaves out stays open."""
        if part.call is None or not self._streams:
            return False
        return part.call.index >= len(self._reply.choices[0].tool_calls)
