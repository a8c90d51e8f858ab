"""The routes that describe the model and use its tokenizer."""

import time

from aiohttp import web

from lockstep.cluster.apis.fields import JsonObject, blaming, convert
from lockstep.cluster.apis.openai.schema import (
    DetokenizeBody,
    TokenizeBody,
    meaningful,
    take_conversation,
)
from lockstep.cluster.doors.http.body import json_response, read_body
from lockstep.protos.errors import InvalidRequestError, UnknownModelError
from lockstep.protos.requests import ChatPrompt, ModelInfo, RequestService


class ModelRoutes:
    """/v1/models, /tokenize and /detokenize."""

    def __init__(self, service: RequestService) -> None:
        self._service = service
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
        body, prompt = await read_body(request, _parse_tokenize)
        info = await self._model(body.model)
        tokens = await self._service.tokenize(prompt, body.add_special_tokens)
        limit = info.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def detokenize(self, request: web.Request) -> web.Response:
        """The text of ids."""
        body = await read_body(request, lambda fields: convert(meaningful(fields), DetokenizeBody))
        await self._model(body.model)
        try:
            return json_response({"prompt": await self._service.detokenize(body.tokens)})
        except InvalidRequestError as error:
            raise blaming("tokens", error) from None

    async def _model(self, name: str | None) -> ModelInfo:
        info = await self._service.model_info()
        if name and name not in (*info.names, *info.adapters):
            served = ", ".join(info.names)
            raise UnknownModelError(f"the model {name[:200]!r} is not served; use {served}")
        return info

    def _card(self, info: ModelInfo, name: str) -> JsonObject:
        parent = {"parent": info.names[0]} if name in info.adapters else {}
        return parent | {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "lockstep",
            "max_model_len": info.max_model_len,
        }


def _parse_tokenize(document: JsonObject) -> tuple[TokenizeBody, str | ChatPrompt]:
    fields = meaningful(document)
    chat = take_conversation(fields) if "messages" in fields else None
    body = convert(fields, TokenizeBody)
    prompts = [prompt for prompt in (body.prompt, chat) if prompt is not None]
    if len(prompts) != 1:
        raise InvalidRequestError("give either prompt or messages", "prompt")
    return body, prompts[0]
