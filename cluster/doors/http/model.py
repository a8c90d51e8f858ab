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
from lockstep.cluster.doors.http.body import json_response, read_body
from lockstep.cluster.doors.http.notices import HttpNotices
from lockstep.protos.errors import InvalidRequestError, UnknownModelError
from lockstep.protos.notices import sendable
from lockstep.protos.requests import ChatPrompt, ModelInfo, RequestService, notices_with

T = TypeVar("T")


class ModelRoutes:
    """/v1/models, /tokenize, /detokenize and /tokenizer_info."""

    def __init__(self, service: RequestService, notices: HttpNotices) -> None:
        self._service = service
        self._notices = notices
        self._created = int(time.time())

    async def list_models(self, _: web.Request) -> web.Response:
        """One entry for each name that the model is served under, then one for each adapter."""
        info = await self._service.model_info()
        cards = [self._card(info, name) for name in (*info.names, *info.adapters)]
        return json_response({"object": "list", "data": cards})

    async def retrieve_model(self, request: web.Request) -> web.Response:
        """One of those entries."""
        name = request.match_info["name"]
        return json_response(self._card(await self._model(name), name))

    async def tokenize(self, request: web.Request) -> web.Response:
        """The ids of a prompt, or of a conversation after its template."""
        (body, prompt), notices = await self._read(request, routes.TOKENIZE, _parse_tokenize)
        info = await self._model(body.model)
        tokens = await self._service.tokenize(prompt, body.add_special_tokens)
        document = {
            "count": len(tokens),
            "max_model_len": info.max_model_len,
            "tokens": tokens,
            "token_strs": await self._service.token_strs(tokens)
            if body.return_token_strs
            else None,
        }
        return json_response(document, self._headers(*notices, *notices_with(tokens)))

    async def detokenize(self, request: web.Request) -> web.Response:
        """The text of ids."""
        parse = partial(convert, kind=DetokenizeBody)
        body, notices = await self._read(request, routes.DETOKENIZE, parse)
        headers = self._headers(*notices)
        await self._model(body.model)
        try:
            return json_response({"prompt": await self._service.detokenize(body.tokens)}, headers)
        except InvalidRequestError as error:
            raise blaming("tokens", error) from None

    async def tokenizer_info(self, _: web.Request) -> web.Response:
        """The tokenizer's special tokens and chat template."""
        return json_response(await self._service.tokenizer_info())

    async def _read(
        self, request: web.Request, route: routes.Route, parse: Callable[[JsonObject], T]
    ) -> tuple[T, list[str]]:
        """What `parse` makes of the body's known fields, and the notices that name the others."""

        def sort_and_parse(document: JsonObject) -> tuple[routes.Sorted, T]:
            fields = routes.sort_fields(document, route)
            return fields, parse(fields.used)

        fields, parsed = await read_body(request, sort_and_parse)
        self._notices.check(fields.ignored)
        return parsed, [*fields.notices, *notices_of(fields.ignored)]

    def _headers(self, *notices: str) -> dict[str, str]:
        return self._notices.headers(sendable(notices))

    async def _model(self, name: str | None) -> ModelInfo:
        info = await self._service.model_info()
        check_served(name, info)
        return info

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


def check_served(name: str | None, info: ModelInfo) -> None:
    """Refuse the name of a model that is not served."""
    if name and name not in (*info.names, *info.adapters):
        served = ", ".join(info.names)
        raise UnknownModelError(f"the model {name[:200]!r} is not served; use {served}")


def _parse_tokenize(fields: JsonObject) -> tuple[TokenizeBody, str | ChatPrompt]:
    chat = take_conversation(fields) if "messages" in fields else None
    body = convert(fields, TokenizeBody)
    prompts = [prompt for prompt in (body.prompt, chat) if prompt is not None]
    if len(prompts) != 1:
        raise InvalidRequestError("give either prompt or messages", "prompt")
    return body, prompts[0]
