"""A row as the body of a request to an API, so that it is checked and answered as over HTTP."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.core.unknown import refuse_any
from lockstep.cluster.apis.formats import FORMATS, ApiFormat, format_of
from lockstep.cluster.batch.readers.jsonl import load_json
from lockstep.cluster.batch.readers.rows import Row, custom_id, filled, plain_name, prompt_names
from lockstep.protos.errors import InvalidRequestError

PLAIN_MAX_TOKENS = 256

# Each has the field for a body's prompt, and the one for a system prompt outside it.
_URLS = {
    "/v1/chat/completions": ("messages", None),
    "/v1/completions": ("prompt", None),
    "/v1/responses": ("input", "instructions"),
    "/v1/messages": ("messages", "system"),
}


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
        if self.system_prompt is not None:
            _add_system_prompt(body, self._url(row), self.system_prompt)
        return body

    def api(self, row: Row, own: JsonObject) -> ApiFormat:
        """The API that a row is for, given its `own_fields`."""
        return FORMATS[url] if (url := self._url(row)) else format_of(own)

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

    def _url(self, row: Row) -> str | None:
        return row.values.get("url") if self.is_openai else None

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


def parse_body(api: ApiFormat, body: JsonObject, sampling: Mapping[str, float]) -> ApiCall:
    """Check a body as its API does. A file has no use for a stream, so the reply is whole."""
    return api.parse(sampling, {**body, "stream": False, "stream_options": None})


def check_defaults(fields: Mapping[str, Any]) -> JsonObject:
    """Refuse at once the fields that would fail every row, or be ignored in every row."""
    for name in ("prompt", "messages", "seed"):
        if name in fields:
            raise InvalidRequestError(f"{name} cannot be set for every row at once", name)
    # A number for `logprobs` is all that a completion takes and a chat does not.
    is_chat = isinstance(fields.get("logprobs"), bool | None)
    prompt: JsonObject = {"messages": []} if is_chat else {"prompt": ""}
    refuse_any(parse_body(format_of(prompt), {"max_tokens": None, **fields, **prompt}, {}).ignored)
    return dict(fields)


def _request_body(values: JsonObject) -> JsonObject:
    body, url = values.get("body"), values.get("url")
    if not isinstance(body, dict):
        raise InvalidRequestError("body must be a JSON object")
    if str(values.get("method") or "POST").upper() != "POST":
        raise InvalidRequestError("method must be POST")
    if url is not None and (not isinstance(url, str) or url not in _URLS):
        raise InvalidRequestError(f"url must be {' or '.join(_URLS)}, not {url!r:.200}")
    needed = _URLS[url][0] if url else "messages" if "messages" in body else "prompt"
    other = "prompt" if needed == "messages" else "messages"
    if body.get(needed) is None or body.get(other) is not None:
        raise InvalidRequestError(f"the body must have {needed}, and no {other}")
    return {name: value for name, value in body.items() if name != other}


def _add_system_prompt(body: JsonObject, url: str | None, text: str) -> None:
    """Open a conversation that has no system prompt of its own."""
    name, outside = _URLS[url] if url else ("messages", None)
    turns = body.get(name)
    first = turns[0] if isinstance(turns, list) and turns and isinstance(turns[0], dict) else {}
    if first.get("role") in ("system", "developer"):
        return
    if outside is not None:
        body[outside] = body.get(outside) or text
    elif name == "messages" and isinstance(turns, list):
        body[name] = [{"role": "system", "content": text}, *turns]


def _without_nulls(value: Any) -> Any:
    """Arrow gives each message every key that any message has."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
