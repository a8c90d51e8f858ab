"""A response, its stream's events and its errors, in OpenAI's shapes."""

import time
import uuid
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from lockstep.cluster.apis.agents import thoughts
from lockstep.cluster.apis.agents.parts import Part, PartWriter
from lockstep.cluster.apis.core.errors import Failure
from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.gist import Gist
from lockstep.cluster.apis.openai.logprobs import chat_logprobs
from lockstep.cluster.apis.openai.writer import error_details
from lockstep.cluster.apis.responses.store import OwnResponses, Stored, item_id
from lockstep.cluster.apis.responses.tools import SEARCH
from lockstep.protos.text.requests import ChoiceDelta, RequestService, Usage

_encode = msgspec.json.Encoder().encode

_STREAM_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class Asked(NamedTuple):
    """What a body asks of its reply."""

    streams: bool
    repeated: JsonObject  # the fields of the body that a response has too
    tool_names: Mapping[str, JsonObject]  # as `Tools.names`
    has_search: bool
    packs_thoughts: bool
    top_logprobs: int | None
    store: OwnResponses | None
    items: bytes  # as `Stored.earlier_items`


class _Shape(NamedTuple):
    """The names that one type of item has."""

    type: str
    prefix: str  # of its id
    event: str  # of its `.delta` and `.done`
    key: str  # of its whole text in the latter


_THOUGHT = _Shape("reasoning", "rs", "reasoning_text", "text")
_TEXT = _Shape("message", "msg", "output_text", "text")
_FUNCTION = _Shape("function_call", "fc", "function_call_arguments", "arguments")
_SEARCH = _Shape("tool_search_call", "tsc", "", "")  # it has no such events
_CUSTOM = _Shape("custom_tool_call", "ctc", "custom_tool_call_input", "input")


def error_body(failure: Failure) -> bytes:
    """OpenAI's error, whose `code` is here a word or null, as OpenAI's own is."""
    code = "context_length_exceeded" if failure.overflow else None
    return _encode({"error": error_details(failure) | {"code": code}})


def gist(reply: JsonObject) -> Gist:
    items, usage = reply["output"], reply["usage"]
    parts = [part for item in items if item["type"] == _TEXT.type for part in item["content"]]
    text, calls = "".join(part["text"] for part in parts), any("call_id" in item for item in items)
    reason = "tool_calls" if calls else "stop"
    if details := reply["incomplete_details"]:
        reason = "length" if details["reason"] else "abort"
    return Gist(
        [None if calls and not text else text],
        [reason],
        usage["input_tokens"],
        usage["output_tokens"],
        len(items) > len(parts) or any(part["logprobs"] for part in parts),
    )


class ResponseWriter(PartWriter):
    """A part is an output item."""

    def __init__(self, asked: Asked, _: RequestService, __: str, model: str) -> None:
        super().__init__(asked.streams)
        self._asked = asked
        # A client may choose a request's id, but a stored response's must be new and unguessable.
        self._id = f"resp_{uuid.uuid4().hex}"
        self._model = model
        self._created_at = int(time.time())
        self._num_events = 0
        # Those of every token, as in a chat completion. Several events repeat them, so each is
        # encoded as it comes, which is off the event loop if there are many.
        self._logprobs: list[msgspec.Raw] = []
        self._num_logprobs_sent = 0
        self._first_text: Part | None = None  # the one that holds them

    def pulse(self) -> bytes:
        if self._prompt is not None:  # from now on `events` alone may number events
            return b":\n\n"
        self._start()  # Codex counts only events as signs of life
        return self._flush()

    def _emit(self, name: str, **fields: object) -> None:
        super()._emit(f"response.{name}", sequence_number=self._num_events, **fields)
        self._num_events += 1

    def _take(self, choice: ChoiceDelta) -> None:
        if (top := self._asked.top_logprobs) is not None:
            entries = chat_logprobs(choice.logprobs or (), top, False)["content"]
            self._logprobs += (msgspec.Raw(_encode(entry)) for entry in entries)
        super()._take(choice)

    def _start(self) -> None:
        response = self._response("in_progress")
        if not self._num_events:
            self._emit("created", response=response)
        self._emit("in_progress", response=response)

    def _open(self, part: Part) -> None:
        if part.kind == "text" and self._first_text is None:
            self._first_text = part
        item = self._item(part, "", "in_progress")
        if part.call is None:
            self._emit("output_item.added", output_index=part.index, item=item | {"content": []})
            self._emit("content_part.added", **self._place(part), part=self._content(part, "", []))
        else:
            self._emit("output_item.added", output_index=part.index, item=item)

    def _grow(self, part: Part, piece: str) -> None:
        fields = self._place(part)
        if part.kind == "text":
            fields["logprobs"] = self._logprobs[self._num_logprobs_sent :]
            self._num_logprobs_sent = len(self._logprobs)
        if event := self._shape(part).event:
            self._emit(f"{event}.delta", **fields, delta=piece)

    def _close(self, part: Part) -> JsonObject:
        is_cut = part.call is None and self._finish.finish_reason in ("length", "abort")
        shape, text, place = self._shape(part), part.text, self._place(part)
        item = self._item(part, text, "incomplete" if is_cut else "completed")
        scores = {"logprobs": item["content"][0]["logprobs"]} if part.kind == "text" else {}
        if shape.event:
            self._emit(f"{shape.event}.done", **place, **{shape.key: text}, **scores)
        if part.call is None:
            self._emit("content_part.done", **place, part=item["content"][0])
        self._emit("output_item.done", output_index=part.index, item=item)
        return item

    def _end(self, usage: Usage) -> JsonObject:
        reason = self._finish.finish_reason
        status = "incomplete" if reason in ("length", "abort") else "completed"
        if status == "completed" and all(item["type"] == _THOUGHT.type for item in self._closed):
            self._part_of("text")  # an agent's loop ends only at a message, be it an empty one
            self._close_part()
        response = self._response(status)
        if status == "incomplete":
            why = "max_output_tokens" if reason == "length" else None
            response["incomplete_details"] = {"reason": why}
        else:
            response["completed_at"] = int(time.time())
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if (store := self._asked.store) is not None:
            output = {item["id"]: _encode(_as_input(item)) for item in self._closed}
            stored = Stored(_encode(response), self._asked.items, output)
            response["store"] = store.put(self._id, stored)
        self._emit(status, response=response)
        return response

    def _fail(self, failure: Failure) -> None:
        if not self._num_events:
            self._start()
        code = _STREAM_CODES.get(failure.status, "server_error")
        error = error_details(failure) | {"code": code}
        self._emit("failed", response=self._response("failed") | {"error": error, "store": False})

    def _response(self, status: str) -> JsonObject:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self._model,
            "output": self._closed,
            "usage": None,
            "store": self._asked.store is not None,
            "background": False,
            "truncation": "disabled",
            **self._asked.repeated,
            "system_fingerprint": self._fingerprint or None,
        }

    def _place(self, part: Part) -> JsonObject:
        """The fields by which an event names a part."""
        place = {"item_id": self._item_id(part), "output_index": part.index}
        return place if part.call is not None else place | {"content_index": 0}

    def _item_id(self, part: Part) -> str:
        return item_id(self._shape(part).prefix, self._id, part.index)

    def _item(self, part: Part, text: str, status: str) -> JsonObject:
        shape = self._shape(part)
        item: JsonObject = {"id": self._item_id(part), "type": shape.type, "status": status}
        if (call := part.call) is not None:
            if shape is _SEARCH:
                return item | {
                    "call_id": call.id,
                    "execution": "client",
                    "arguments": part.arguments,
                }
            names = self._asked.tool_names.get(call.name or "") or {"name": call.name}
            return {**item, "call_id": call.id, **names, shape.key: text}
        logprobs = self._logprobs if part is self._first_text else []
        item["content"] = [self._content(part, text, logprobs)]
        if part.kind == "text":
            return item | {"role": "assistant"}
        packed = thoughts.pack(text) if text and self._asked.packs_thoughts else None
        return item | {"summary": [], "encrypted_content": packed}

    def _content(self, part: Part, text: str, logprobs: list[msgspec.Raw]) -> JsonObject:
        content: JsonObject = {"type": self._shape(part).event, "text": text}
        return (
            content | {"annotations": [], "logprobs": logprobs} if part.kind == "text" else content
        )

    def _shape(self, part: Part) -> _Shape:
        if part.call is None:
            return _TEXT if part.kind == "text" else _THOUGHT
        if part.call.name == SEARCH and self._asked.has_search:
            return _SEARCH
        return _CUSTOM if part.call.custom else _FUNCTION


def _as_input(item: JsonObject) -> JsonObject:
    """What a later turn reads of an item. Its logprobs would soon pass the limits on a body."""
    if "content" not in item:
        return item
    parts = [{"type": part["type"], "text": part["text"]} for part in item["content"]]
    return {**item, "content": parts, "encrypted_content": None}
