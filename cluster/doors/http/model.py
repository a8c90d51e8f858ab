"""The routes that describe the model and use its tokenizer."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiohttp import web

from lockstep.cluster.apis.core.fields import JsonObject, blaming, convert
from lockstep.cluster.apis.core.unknown import notices_of
from lockstep.cluster.apis.openai import routes
from lockstep.cluster.apis.openai.schema import DetokenizeBody, TokenizeBody, take_conversation
from lockstep.cluster.doors.desk import Desk
from lockstep.cluster.doors.http.body import Document, json_response, read_document
from lockstep.cluster.doors.http.notices import HttpNotices
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.notices import sendable
from lockstep.protos.text.requests import ChatPrompt, ModelInfo, notices_with

T = TypeVar("T")


class ModelRoutes:
    """/v1/models, /tokenize, /detokenize and /tokenizer_info."""

    def __init__(self, desk: Desk, notices: HttpNotices) -> None:
        self._desk = desk
        self._notices = notices
        self._created = int(time.time())

    async def list_models(self, _: web.Request) -> web.Response:
        """For each of the caller's models, one entry for each of its names and its adapters."""
        cards = [self._card(info, n) for info, names in await self._desk.catalog() for n in names]
        return json_response({"object": "list", "data": cards})

    async def retrieve_model(self, request: web.Request) -> web.Response:
        """One of those entries."""
        name = request.match_info["name"]
        async with self._desk.describing(name) as service:
            return json_response(self._card(await service.model_info(), name))

    async def tokenize(self, request: web.Request) -> web.Response:
        """The ids of a prompt, or of a conversation after its template."""
        given = await read_document(request)
        (body, prompt), notices = await self._parse(given, routes.TOKENIZE, _parse_tokenize)
        async with self._desk.describing(body.model) as service:
            tokens = await service.tokenize(prompt, body.add_special_tokens)
            document = {
                "count": len(tokens),
                "max_model_len": (await service.model_info()).max_model_len,
                "tokens": tokens,
                "token_strs": await service.token_strs(tokens) if body.return_token_strs else None,
            }
        return json_response(document, self._headers(*notices, *notices_with(tokens)))

    async def detokenize(self, request: web.Request) -> web.Response:
        """The text of ids."""
        parse = partial(convert, kind=DetokenizeBody)
        body, notices = await self._parse(await read_document(request), routes.DETOKENIZE, parse)
        headers = self._headers(*notices)
        async with self._desk.describing(body.model) as service:
            try:
                return json_response({"prompt": await service.detokenize(body.tokens)}, headers)
            except InvalidRequestError as error:
                raise blaming("tokens", error) from None

    async def tokenizer_info(self, request: web.Request) -> web.Response:
        """The special tokens and the chat template of the first model, or that of `?model=`."""
        async with self._desk.describing(request.query.get("model")) as service:
            return json_response(await service.tokenizer_info())

    async def _parse(
        self, given: Document, route: routes.Route, parse: Callable[[JsonObject], T]
    ) -> tuple[T, list[str]]:
        """What `parse` makes of the body's known fields, and the notices that name the others."""

        def sort_and_parse(document: JsonObject) -> tuple[routes.Sorted, T]:
            fields = routes.sort_fields(document, route)
            return fields, parse(fields.used)

        fields, parsed = await given.parsed(sort_and_parse)
        self._notices.check(fields.ignored)
        return parsed, [*fields.notices, *notices_of(fields.ignored)]

    def _headers(self, *notices: str) -> dict[str, str]:
        return self._notices.headers(sendable(notices))

    def _card(self, info: ModelInfo, name: str) -> JsonObject:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "lockstep",
            "max_model_len": info.max_model_len,
            "root": info.roots.get(name),
            "parent": info.names[0] if name in info.adapters else None,
            "permission": [],
            "fingerprint": info.adapter_fingerprints.get(name, info.fingerprint) or None,
        }


def _parse_tokenize(fields: JsonObject) -> tuple[TokenizeBody, str | ChatPrompt]:
    chat = take_conversation(fields) if "messages" in fields else None
    body = convert(fields, TokenizeBody)
    prompts = [prompt for prompt in (body.prompt, chat) if prompt is not None]
    if len(prompts) != 1:
        raise InvalidRequestError("give either prompt or messages", "prompt")
    return body, prompts[0]
