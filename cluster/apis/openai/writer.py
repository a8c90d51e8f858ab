"""What OpenAI's two routes share around their choices: the head, usage, events and errors."""

import abc
import time
from collections.abc import Iterable

import msgspec

from lockstep.cluster.apis.errors import Failure
from lockstep.cluster.apis.fields import JsonObject
from lockstep.cluster.apis.openai.schema import GenerationBody, StreamOptions
from lockstep.protos.requests import ChoiceDelta, RequestDelta, Usage

_encode = msgspec.json.Encoder().encode

_DONE = b"data: [DONE]\n\n"
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    429: "rate_limit_error",
}


def error_body(failure: Failure) -> bytes:
    """An error in OpenAI's shape."""
    status = failure.status
    details = {
        "message": failure.message,
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": failure.field,
        "code": status,  # as in vLLM, so that an error in mid-stream has its status too
    }
    return _encode({"error": details})


class OpenAiWriter(abc.ABC):
    """A `ReplyWriter` but for `begin`. Each route adds that, and the shape of its choices."""

    def __init__(self, body: GenerationBody, reply_id: str, kind: str, model: str) -> None:
        options = body.stream_options or StreamOptions()
        self._final_usage = bool(options.include_usage)
        self._running_usage = bool(options.continuous_usage_stats)
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}
        self._extras: JsonObject = {}  # go at the top of a whole reply, or of the first event
        # What every event starts and ends with is encoded once.
        self._opening = b"data: " + _opening(self._head)
        self._closing = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"
        self._choices: list[bytes] = []
        self._usages: dict[int, Usage] = {}  # of each prompt so far

    @abc.abstractmethod
    def _whole(self, number: int, choice: ChoiceDelta) -> JsonObject:
        """A finished choice of the prompt with this number."""

    @abc.abstractmethod
    def _pieces(self, number: int, choice: ChoiceDelta) -> Iterable[JsonObject]:
        """A stream's entries of `choices`, one for each event."""

    def add(self, number: int, choices: list[ChoiceDelta]) -> None:
        for choice in choices:
            comma = b"," if self._choices else b""
            self._choices.append(comma + _encode(self._whole(number, choice)))

    def document(self, usage: Usage) -> list[bytes]:
        return [_opening(self._head), *self._choices, _closing(usage, self._extras)]

    def events(self, number: int, delta: RequestDelta) -> bytes:
        opening, closing = self._opening, self._closing
        if delta.prompt is not None:
            opening = b"data: " + _opening(self._head | self._extras)
        if self._running_usage:
            usage = self._usages[number] = _usage_after(self._usages.get(number), delta)
            closing = _closing(usage, {}) + b"\n\n"
        parts: list[bytes] = []
        for choice in delta.choices:
            for piece in self._pieces(number, choice):
                parts += (opening, _encode(piece), closing)
                opening = self._opening
        return b"".join(parts)

    def last_events(self, outcome: Usage | Failure) -> bytes:
        if isinstance(outcome, Failure):
            return b"data: " + error_body(outcome) + b"\n\n" + _DONE
        if self._final_usage:
            return self._opening + _closing(outcome, {}) + b"\n\n" + _DONE
        return _DONE


def _opening(fields: JsonObject) -> bytes:
    """A JSON object, as far as its first choice."""
    return _encode(fields)[:-1] + b',"choices":['


def _closing(usage: Usage, fields: JsonObject) -> bytes:
    """The rest of that object, after its last choice."""
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    return b"]," + _encode({"usage": counts, **fields})[1:]


def _usage_after(before: Usage | None, delta: RequestDelta) -> Usage:
    if delta.usage is not None:
        return delta.usage
    if before is None:
        assert delta.prompt is not None
        before = Usage(len(delta.prompt.token_ids), 0, delta.prompt.cached_tokens)
    generated = before.completion_tokens + sum(len(choice.token_ids) for choice in delta.choices)
    return Usage(before.prompt_tokens, generated, before.cached_tokens)
