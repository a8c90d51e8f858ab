"""A message, its stream's events and its errors, in Anthropic's shapes."""

import uuid

import msgspec

from lockstep.cluster.apis.agents import thoughts
from lockstep.cluster.apis.agents.parts import Part, PartWriter
from lockstep.cluster.apis.core.errors import Failure
from lockstep.cluster.apis.core.events import named_event
from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.gist import Gist
from lockstep.cluster.apis.messages.schema import MessagesBody
from lockstep.protos.text.requests import RequestService, Usage
from lockstep.protos.text.sampling import SamplingParams

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    None: "abort",
}


def error_body(failure: Failure) -> bytes:
    """An error in Anthropic's shape."""
    return msgspec.json.encode({"type": "error", "error": _error(failure)})


def gist(reply: JsonObject) -> Gist:
    blocks, usage = reply["content"], reply["usage"]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    kinds = {block["type"] for block in blocks}
    return Gist(
        [None if "tool_use" in kinds and not text else text],
        [_FINISH_REASONS[reply["stop_reason"]]],
        usage["input_tokens"] + usage["cache_read_input_tokens"],
        usage["output_tokens"],
        bool(kinds - {"text"}),
    )


class MessageWriter(PartWriter):
    """A part is a content block."""

    def __init__(
        self, body: MessagesBody, params: SamplingParams, _: RequestService, __: str, model: str
    ) -> None:
        super().__init__(body.stream)
        # Claude Code merges the messages that share an id, and requests may share theirs.
        self._id = f"msg_{uuid.uuid4().hex}"
        self._model = model
        self._params = params
        self._hides_thoughts = body.thinking is not None and body.thinking.display == "omitted"

    def pulse(self) -> bytes:
        return named_event("ping")

    def _start(self) -> None:
        assert self._prompt is not None
        usage = Usage(len(self._prompt.token_ids), 0, self._prompt.cached_tokens)
        self._emit("message_start", message=self._message(usage, None, None))

    def _open(self, part: Part) -> None:
        self._emit("content_block_start", index=part.index, content_block=_empty_block(part))

    def _grow(self, part: Part, piece: str) -> None:
        if part.kind == "text":
            self._delta(part, "text_delta", text=piece)
        elif part.kind == "thought":
            self._delta(part, "thinking_delta", thinking="" if self._hides_thoughts else piece)
        else:
            # The SDKs parse an input as it comes and raise at a flaw, so it waits to be whole.
            self._delta(part, "input_json_delta", partial_json="")

    def _close(self, part: Part) -> JsonObject:
        block = _empty_block(part)
        if part.kind == "text":
            block["text"] = part.text
        elif part.kind == "thought":
            # A thought that is not shown comes back in its signature.
            shown, hidden = ("", part.text) if self._hides_thoughts else (part.text, "")
            block |= {"thinking": shown, "signature": thoughts.pack(hidden)}
            self._delta(part, "signature_delta", signature=block["signature"])
        else:
            block["input"] = part.arguments
            whole = msgspec.json.encode(block["input"]).decode()
            self._delta(part, "input_json_delta", partial_json=whole)
        self._emit("content_block_stop", index=part.index)
        return block

    def _end(self, usage: Usage) -> JsonObject:
        reason, cause = self._stop_reason(usage), self._finish.stop_reason
        message = self._message(usage, reason, cause if reason == "stop_sequence" else None)
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        self._emit("message_delta", delta=delta, usage=message["usage"])
        self._emit("message_stop")
        return message

    def _fail(self, failure: Failure) -> None:
        self._emit("error", error=_error(failure))

    def _delta(self, part: Part, kind: str, **fields: object) -> None:
        self._emit("content_block_delta", index=part.index, delta={"type": kind, **fields})

    def _stop_reason(self, usage: Usage) -> str | None:
        """None for a request that was aborted, for which the API has no word."""
        if self._finish.finish_reason == "abort":
            return None
        if self._finish.finish_reason == "length":
            as_asked = usage.completion_tokens == self._params.max_tokens
            return "max_tokens" if as_asked else "model_context_window_exceeded"
        if any(block["type"] == "tool_use" for block in self._closed):
            return "tool_use"
        # A model with no template ends its turn at a stop string that the client never sent.
        is_asked = self._finish.stop_reason in (self._params.stop or ())
        return "stop_sequence" if is_asked else "end_turn"

    def _message(self, usage: Usage, stop_reason: str | None, sequence: object) -> JsonObject:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": self._closed,
            "stop_reason": stop_reason,
            "stop_sequence": sequence,
            "usage": {
                # Here the three counts of input add up to the prompt.
                "input_tokens": usage.prompt_tokens - usage.cached_tokens,
                "cache_read_input_tokens": usage.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            },
            "system_fingerprint": self._fingerprint or None,
        }


def _empty_block(part: Part) -> JsonObject:
    if part.call is not None:
        return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": {}}
    if part.kind == "thought":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _error(failure: Failure) -> JsonObject:
    message = failure.message
    if failure.overflow:  # on these words, Claude Code compacts and tries again
        tokens, context = failure.overflow
        message = f"prompt is too long: {tokens} tokens > {context - 1} maximum; {message}"
    kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"type": kind, "message": message, "param": failure.field}
