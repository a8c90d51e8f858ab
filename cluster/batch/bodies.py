"""A row as the body of an OpenAI request, so that it is checked and answered as over HTTP."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.core.unknown import refuse_any
from lockstep.cluster.apis.formats import format_of
from lockstep.cluster.batch.readers.jsonl import load_json
from lockstep.cluster.batch.readers.rows import Row, custom_id, filled, plain_name, prompt_names
from lockstep.protos.errors import InvalidRequestError

PLAIN_MAX_TOKENS = 256

_IS_CHAT = {"/v1/chat/completions": True, "/v1/completions": False}


@dataclass(frozen=True)
class Recipe:
    """How rows become requests."""

    is_openai: bool = False
    prompt_column: str | None = None
    chat: bool = False  # send a text prompt as a user's message
    system_prompt: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # fields that a row may override

    def own_fields(self, row: Row) -> JsonObject:
        """What the row itself asks for: `prompt` or `messages`, and perhaps options."""
        if row.problem is not None:
            raise InvalidRequestError(row.problem)
        body = _request_body(row.values) if self.is_openai else self._plain_body(row.values)
        if self.system_prompt is not None and isinstance(messages := body.get("messages"), list):
            first = messages[0] if messages and isinstance(messages[0], dict) else {}
            if first.get("role") not in ("system", "developer"):
                body["messages"] = [{"role": "system", "content": self.system_prompt}, *messages]
        return body

    def with_defaults(self, own: JsonObject) -> JsonObject:
        """The whole body."""
        usual = {} if self.is_openai else {"max_tokens": PLAIN_MAX_TOKENS}
        given = {name: value for name, value in own.items() if value is not None}
        defaults = dict(self.defaults)
        if "max_completion_tokens" in defaults:  # or it would outrank a row's max_tokens
            defaults["max_tokens"] = defaults.pop("max_completion_tokens")
        return {**usual, **own, **defaults, **given}

    def describe(self) -> JsonObject:
        """All that decides the replies, under the names that users know."""
        return {
            "prompt_column": self.prompt_column,
            "chat": self.chat,
            "system_prompt": self.system_prompt,
            "parameters": dict(self.defaults),
        }

    def _plain_body(self, values: JsonObject) -> JsonObject:
        wanted = prompt_names(self.prompt_column)
        names = filled(values, wanted)
        if not names:
            raise InvalidRequestError(f"the row has no {' or '.join(wanted)}")
        if len(names) > 1:
            raise InvalidRequestError(f"the row has both {names[0]} and {names[1]}; give one")
        value = values[names[0]]
        if plain_name(names[0]) == "messages" and isinstance(value, str):
            return {"messages": _without_nulls(load_json(value, "messages"))}
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return {"messages": _without_nulls(value)}
        if plain_name(names[0]) == "messages":
            return {"messages": value}
        if not isinstance(value, str | list):
            raise InvalidRequestError(f"{names[0]} must be text, not {type(value).__name__}")
        if self.chat or self.system_prompt is not None:
            return {"messages": [{"role": "user", "content": value}]}
        return {"prompt": value}


def row_seed(job_seed: int, row: Row) -> int:
    """The seed of a row that brings none. Stored jobs depend on it, so it must never change."""
    name = custom_id(row.values)
    key = f"{job_seed}:row:{row.number}" if name is None else f"{job_seed}:id:{name}"
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little") >> 1


def parse_body(body: JsonObject, sampling: Mapping[str, float]) -> ApiCall:
    """Check a body as its API does. A file has no use for a stream, so the reply is whole."""
    return format_of(body).parse(sampling, {**body, "stream": False, "stream_options": None})


def check_defaults(fields: Mapping[str, Any]) -> JsonObject:
    """Refuse at once the fields that would fail every row, or be ignored in every row."""
    for name in ("prompt", "messages", "seed"):
        if name in fields:
            raise InvalidRequestError(f"{name} cannot be set for every row at once", name)
    # A number for `logprobs` is all that a completion takes and a chat does not.
    is_chat = isinstance(fields.get("logprobs"), bool | None)
    prompt: JsonObject = {"messages": []} if is_chat else {"prompt": ""}
    refuse_any(parse_body({"max_tokens": None, **fields, **prompt}, {}).ignored)
    return dict(fields)


def _request_body(values: JsonObject) -> JsonObject:
    body, url = values.get("body"), values.get("url")
    if not isinstance(body, dict):
        raise InvalidRequestError("body must be a JSON object")
    if str(values.get("method") or "POST").upper() != "POST":
        raise InvalidRequestError("method must be POST")
    if url is not None and (not isinstance(url, str) or url not in _IS_CHAT):
        raise InvalidRequestError(f"url must be {' or '.join(_IS_CHAT)}, not {url!r:.200}")
    is_chat = "messages" in body if url is None else _IS_CHAT[url]
    needed, other = ("messages", "prompt") if is_chat else ("prompt", "messages")
    if body.get(needed) is None or body.get(other) is not None:
        raise InvalidRequestError(f"the body must have {needed}, and no {other}")
    return {name: value for name, value in body.items() if name != other}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each message every key that any message has."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
