"""A row as the body of a request to an API, so that it is checked and answered as over HTTP."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.core.unknown import refuse_any
from lockstep.cluster.apis.formats import FORMATS, ApiFormat, format_of
from lockstep.cluster.apis.pooling.call import PooledBody
from lockstep.cluster.apis.pooling.formats import EMBEDDINGS, POOLING_FORMATS, PoolingFormat
from lockstep.cluster.batch.pictures import with_pictures
from lockstep.cluster.batch.readers.jsonl import load_json
from lockstep.cluster.batch.readers.rows import (
    Row,
    Wanted,
    cell,
    filled,
    plain_name,
    prompt_names,
)
from lockstep.cluster.batch.schema import ReplySchema
from lockstep.cluster.batch.template import PromptTemplate
from lockstep.protos.errors import ConfigError, InvalidRequestError

PLAIN_MAX_TOKENS = 256

_LIMITS = ("max_completion_tokens", "max_tokens")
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
    template: PromptTemplate | None = None
    schema: ReplySchema | None = None
    embed: bool = False
    image_column: str | None = None
    image_folder: Path = Path()  # where a picture's relative path starts

    def checked(self) -> "Recipe":
        """Refuse at once what would fail every row, or be ignored in every row."""
        options = {
            "chat": self.chat,
            "system_prompt": self.system_prompt is not None,
            "prompt_column": self.prompt_column is not None,
            "prompt_template": self.template,
            "schema": self.schema,
            "embed": self.embed,
            "image_column": self.image_column is not None,
        }
        clashes = [("embed", name) for name in ("chat", "system_prompt", "schema", "image_column")]
        for one, other in [*clashes, ("prompt_template", "prompt_column")]:
            if options[one] and options[other]:
                raise ConfigError(f"{one} does not go with {other}")
        if self.template and not self.template.columns and self.image_column is None:
            raise ConfigError("the prompt template names no column; write one as {name}")
        if self.embed:
            _check_embedding_defaults(self.defaults)
        elif self.schema and "response_format" in self.defaults:
            raise ConfigError("schema does not go with a response_format in the body")
        else:
            check_defaults({**self.defaults, **self._constraint})
        return self

    def for_requests(self) -> "Recipe":
        """The recipe for rows that are OpenAI's requests, which say for themselves what to do."""
        for flag, is_set in [
            ("--chat", self.chat),
            ("--schema", self.schema),
            ("--embed", self.embed),
        ]:
            if is_set:
                raise ConfigError(
                    f"{flag} is for plain rows; OpenAI's requests have `url` and `body`"
                )
        return replace(self, is_openai=True)

    @property
    def wanted(self) -> Wanted:
        pictures = () if self.image_column is None else (self.image_column,)
        if self.template is not None:
            return Wanted((), (*self.template.columns, *pictures))
        return Wanted(prompt_names(self.prompt_column), pictures)

    @property
    def max_tokens(self) -> int | None:
        """The limit of a row that brings none."""
        limit: int | None = self.with_defaults({}).get("max_tokens")
        return limit

    def raises_the_limit_of(self, earlier: "Recipe") -> bool:
        """Whether the two have the same fields, but for a higher `max_tokens` here."""
        others = [
            {k: v for k, v in r.defaults.items() if k not in _LIMITS} for r in (self, earlier)
        ]
        now, before = self.max_tokens, earlier.max_tokens
        return others[0] == others[1] and now is not None and before is not None and now > before

    def own_fields(self, row: Row, *, pictures: bool = True) -> JsonObject:
        """What the row itself asks for: `prompt` or `messages`, and perhaps options."""
        if row.problem is not None:
            raise InvalidRequestError(row.problem)
        body = _request_body(row.values) if self.is_openai else self._plain_body(row.values)
        if pictures and (name := self.image_column) is not None:
            given = cell(row.values, name)
            body["messages"] = with_pictures(body["messages"], name, given, self.image_folder)
        if self.system_prompt is not None and self._url(row) not in POOLING_FORMATS:
            _add_system_prompt(body, self._url(row), self.system_prompt)
        return body

    def api(self, row: Row, own: JsonObject) -> ApiFormat | PoolingFormat:
        """The API that a row is for, given its `own_fields`."""
        if (url := self._url(row)) is None:
            return EMBEDDINGS if self.embed else format_of(own)
        return FORMATS[url] if url in FORMATS else POOLING_FORMATS[url]

    def with_defaults(self, own: JsonObject, higher_limit: int | None = None) -> JsonObject:
        """The whole body."""
        usual = {} if self.is_openai else {"max_tokens": PLAIN_MAX_TOKENS}
        given = {name: value for name, value in own.items() if value is not None}
        defaults = {**self.defaults, **self._constraint}
        if "max_completion_tokens" in defaults:  # or it would outrank a row's max_tokens
            defaults["max_tokens"] = defaults.pop("max_completion_tokens")
        if higher_limit is not None:
            defaults["max_tokens"] = higher_limit
        return {**usual, **own, **defaults, **given}

    def pooling_body(self, own: JsonObject) -> JsonObject:
        """The whole body. Among requests, the job's fields for generating are for the others."""
        if self.embed:
            return {**self.defaults, **own}
        shared = {k: v for k, v in self.defaults.items() if k in PooledBody.__struct_fields__}
        return {**shared, **{name: value for name, value in own.items() if value is not None}}

    def describe(self) -> JsonObject:
        """All that decides the replies, under the names that users know."""
        return {
            "prompt_column": self.prompt_column,
            "chat": self.chat,
            "system_prompt": self.system_prompt,
            "prompt_template": self.template and self.template.text,
            "schema": self.schema and self.schema.text,
            "embed": self.embed,
            "image_column": self.image_column,
            "parameters": dict(self.defaults),
        }

    def as_described(self, settings: JsonObject) -> "Recipe":
        """The recipe of a job with these settings, which has this one's folder of pictures."""
        settings = Recipe().describe() | settings  # an earlier release had fewer options
        template, schema = settings["prompt_template"], settings["schema"]
        plain = ("prompt_column", "chat", "system_prompt", "embed", "image_column")
        return replace(
            self,
            **{name: settings[name] for name in plain},
            defaults=settings["parameters"],
            template=None if template is None else PromptTemplate(template),
            schema=None if schema is None else ReplySchema(schema),
        )

    @property
    def _constraint(self) -> JsonObject:
        return {"response_format": self.schema.response_format} if self.schema else {}

    def _url(self, row: Row) -> str | None:
        return row.values.get("url") if self.is_openai else None

    def _plain_body(self, values: JsonObject) -> JsonObject:
        if self.template is not None:
            return self._prompt_body(self.template.render(values))
        wanted = prompt_names(self.prompt_column)
        names = filled(values, wanted)
        if not names:
            raise InvalidRequestError(f"the row has no {' or '.join(wanted)}")
        if len(names) > 1:
            raise InvalidRequestError(f"the row has both {names[0]} and {names[1]}; give one")
        value = values[names[0]]
        if self.embed and (plain_name(names[0]) == "messages" or not _is_one_prompt(value)):
            raise InvalidRequestError(
                f"{names[0]} must be one text, or its token ids, to be embedded"
            )
        if plain_name(names[0]) == "messages" and isinstance(value, str):
            return {"messages": _without_nulls(load_json(value, "messages"))}
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return {"messages": _without_nulls(value)}
        if plain_name(names[0]) == "messages":
            return {"messages": value}
        if not isinstance(value, str | list):
            raise InvalidRequestError(f"{names[0]} must be text, not {type(value).__name__}")
        return self._prompt_body(value)

    def _prompt_body(self, prompt: object) -> JsonObject:
        if self.chat or self.system_prompt is not None or self.image_column is not None:
            return {"messages": [{"role": "user", "content": prompt}]}
        return {"input" if self.embed else "prompt": prompt}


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


def _check_embedding_defaults(fields: Mapping[str, Any]) -> None:
    for name in ("input", "encoding_format"):
        if name in fields:
            raise InvalidRequestError(f"{name} cannot be set for every row at once", name)
    refuse_any(EMBEDDINGS.parse({**fields, "input": "a"}).ignored)


def _is_one_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})


def _request_body(values: JsonObject) -> JsonObject:
    body, url = values.get("body"), values.get("url")
    if not isinstance(body, dict):
        raise InvalidRequestError("body must be a JSON object")
    if str(values.get("method") or "POST").upper() != "POST":
        raise InvalidRequestError("method must be POST")
    if isinstance(url, str) and url in POOLING_FORMATS:
        return dict(body)
    if url is not None and (not isinstance(url, str) or url not in _URLS):
        urls = " or ".join([*_URLS, *POOLING_FORMATS])
        raise InvalidRequestError(f"url must be {urls}, not {url!r:.200}")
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
