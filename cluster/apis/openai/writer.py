"""What OpenAI's two routes share around their choices: the head, usage, events and errors."""

import abc
import time
from dataclasses import replace

import msgspec

from lockstep.cluster.apis.core.errors import Failure
from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.gist import Gist
from lockstep.cluster.apis.openai.schema import GenerationBody, StreamOptions
from lockstep.cluster.apis.openai.timings import Timings
from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.requests import ChoiceDelta, RequestDelta, Usage

_encode = msgspec.json.Encoder().encode

_DONE = b"data: [DONE]\n\n"
_BESIDE_TEXT = ("logprobs", "prompt_logprobs", "token_ids", "tool_calls", "reasoning")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    429: "rate_limit_error",
}


def error_details(failure: Failure) -> JsonObject:
    """An error in OpenAI's shape."""
    status = failure.status
    return {
        "message": failure.message,
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": failure.field,
        "code": status,  # as in vLLM, so that an error in mid-stream has its status too
    }


def error_body(failure: Failure) -> bytes:
    return _encode({"error": error_details(failure)})


def gist(reply: JsonObject) -> Gist:
    """Of a completion or a chat completion."""
    choices, usage = reply["choices"], reply["usage"]
    first = {**choices[0], **choices[0].get("message", {})}
    has_more = len(choices) > 1 or any(map(first.get, _BESIDE_TEXT))
    return Gist(
        [each["message"]["content"] if "message" in each else each["text"] for each in choices],
        [each["finish_reason"] for each in choices],
        usage["prompt_tokens"],
        usage["completion_tokens"],
        has_more or any(map(reply.get, ("prompt_logprobs", "prompt_text"))),
    )


class OpenAiWriter(abc.ABC):
    """A `ReplyWriter` but for `begin`. Each route adds that, and the shape of its choices.

    A key of vLLM's is written as null where it is empty, since the OpenAI client has no attribute
    for an extra key that is absent.
    """

    def __init__(self, body: GenerationBody, reply_id: str, kind: str, model: str) -> None:
        options = body.stream_options or StreamOptions()
        self._final_usage = bool(options.include_usage)
        self._running_usage = self._final_usage and bool(options.continuous_usage_stats)
        self._head: JsonObject = {
            "id": reply_id,
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._extras: JsonObject = {}  # go at the top of a whole reply, or of the first event
        # What every event starts and ends with is encoded once. `_stamp` does the start.
        self._opening = b""
        self._fingerprint: str | None = None
        self._closing = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"
        self._timings = Timings() if body.return_metrics else None
        self._choices: list[bytes] = []
        self._usages: dict[int, Usage] = {}  # of each prompt so far

    @abc.abstractmethod
    def _whole(self, number: int, choice: ChoiceDelta) -> JsonObject:
        """A finished choice of the prompt with this number."""

    @abc.abstractmethod
    def _piece(self, number: int, choice: ChoiceDelta) -> JsonObject:
        """The entry of `choices` in a stream's event."""

    def _lead_in(self, choice: ChoiceDelta) -> JsonObject | None:
        """The entry of an event that holds no token and goes before this piece, if one does."""
        return None

    def add(self, number: int, choices: list[ChoiceDelta], metrics: RequestMetrics | None) -> None:
        if self._timings is not None:
            self._timings.end(metrics)
        for choice in choices:
            comma = b"," if self._choices else b""
            self._choices.append(comma + _encode(self._whole(number, choice)))

    def document(self, usage: Usage, fingerprint: str) -> list[bytes]:
        self._stamp(fingerprint)
        extras = {**self._extras, "metrics": self._timings and self._timings.figures(usage)}
        return [_opening(self._head), *self._choices, _closing(usage, extras)]

    def events(self, number: int, delta: RequestDelta) -> bytes:
        if delta.system_fingerprint != self._fingerprint:
            self._stamp(delta.system_fingerprint)
        opening = self._opening
        if (prompt := delta.prompt) is not None:
            opening = b"data: " + _opening(self._head | self._extras)
            self._usages[number] = Usage(len(prompt.token_ids), 0, prompt.cached_tokens)
        if self._timings is not None:
            self._timings.note(delta)
        parts: list[bytes] = []
        for choice in delta.choices:
            if (lead_in := self._lead_in(choice)) is not None:
                parts += (opening, _encode(lead_in), self._closing_after(number, 0))
                opening = self._opening
            closing = self._closing_after(number, len(choice.token_ids))
            parts += (opening, _encode(self._piece(number, choice)), closing)
            opening = self._opening
        return b"".join(parts)

    def _stamp(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._head["system_fingerprint"] = fingerprint or None  # an earlier release has none
        self._opening = b"data: " + _opening(self._head)

    def _closing_after(self, number: int, new_tokens: int) -> bytes:
        """The end of an event that adds this many tokens to a prompt's choices."""
        if not self._running_usage:
            return self._closing
        before = self._usages[number]
        usage = replace(before, completion_tokens=before.completion_tokens + new_tokens)
        self._usages[number] = usage
        return _closing(usage, {}) + b"\n\n"

    def last_events(self, outcome: Usage | Failure) -> bytes:
        if isinstance(outcome, Failure):
            return b"data: " + error_body(outcome) + b"\n\n" + _DONE
        if self._final_usage:
            figures = self._timings.figures(outcome) if self._timings else {}
            known = {name: value for name, value in figures.items() if value is not None}
            return (
                self._opening
                + _closing(outcome, {"metrics": known} if known else {})
                + b"\n\n"
                + _DONE
            )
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
    if usage.reasoning_tokens:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return b"]," + _encode({"usage": counts, **fields})[1:]
