"""The calls of `lockstep.v1.Inference`.

They take and give bytes, so that a request is measured before it is parsed, and one that does
not parse is refused like any other bad input.
"""

import asyncio
import dataclasses
import json
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from lockstep.cluster.doors.desk import Desk
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.errors import LockstepError
from lockstep.protos.inference_codec import ADMITTED_KEY, NOTICE_KEY, SERVICE
from lockstep.protos.inference_codec import requests as codec
from lockstep.protos.inference_codec.encode_reply import encode_delta
from lockstep.protos.inference_codec.errors import encode_error
from lockstep.protos.inference_codec.pooling import decode_pooling, encode_pooled
from lockstep.protos.text.requests import ModelInfo, RequestService, notices_with

logger = logging.getLogger(__name__)

T = TypeVar("T")
Context = grpc.aio.ServicerContext[bytes, bytes]

_INLINE_BYTES = 2**14  # a larger request is decoded off the event loop


class Inference:
    """The caller's `RequestService`s as gRPC calls. Each call needs an entry in `RPCS` too."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def handler(self) -> grpc.GenericRpcHandler:
        """What a server needs to route calls here."""
        streams = {"Generate": pb.GenerateRequest, "Chat": pb.ChatRequest}
        unary = {
            "Abort": self._abort,
            "Tokenize": self._tokenize,
            "Detokenize": self._detokenize,
            "GetTokenizerInfo": self._tokenizer_info,
            "GetModelInfo": self._model_info,
            "ListModels": self._list_models,
        }
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for name, kind in streams.items():
            call = _with_statuses(partial(self._stream, kind))
            handlers[name] = grpc.unary_stream_rpc_method_handler(call)
        handlers["Pool"] = grpc.unary_stream_rpc_method_handler(_with_statuses(self._pool))
        for name, method in unary.items():
            handlers[name] = unary_handler(method)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    async def _stream(
        self, kind: type[pb.GenerateRequest | pb.ChatRequest], data: bytes, context: Context
    ) -> None:
        message = codec.parse(kind, data)
        options = message.options
        visit = self._desk.visit(message.request_id, len(data), options.timeout_s)
        async with self._desk.serving(options.model, visit) as service:
            defaults = (await service.model_info()).default_sampling
            request = await _decode(data, codec.decode_request, message, defaults)
            echo = options.echo_prompt or request.params.prompt_logprobs is not None
            stream = await service.start(request)
            # A client's cancel or deadline cancels this task, wherever it waits.
            try:
                notices = ((NOTICE_KEY, notice) for notice in stream.notices)
                await context.send_initial_metadata(((ADMITTED_KEY, "1"), *notices))
                async for delta in stream:
                    for piece in encode_delta(delta, echo):
                        await context.write(piece)
            finally:
                stream.close()

    async def _pool(self, data: bytes, context: Context) -> None:
        request = await _decode(data, decode_pooling, codec.parse(pb.PoolRequest, data))
        visit = self._desk.visit(request.request_id, len(data), request.timeout_s)
        async with self._desk.serving(request.model, visit) as service:
            reply = await service.pool(request)
        if reply.notices:
            await context.send_initial_metadata(tuple((NOTICE_KEY, n) for n in reply.notices))
        for piece in encode_pooled(reply):
            await context.write(piece)

    async def _abort(self, data: bytes) -> Message:
        request_id = codec.parse(pb.AbortRequest, data).request_id
        return pb.AbortResponse(aborted=await self._desk.abort(request_id))

    async def _tokenize(self, data: bytes) -> Message:
        message = codec.parse(pb.TokenizeRequest, data)
        prompt, add_special_tokens = await _decode(data, codec.decode_tokenize, message)
        async with self._describing(message) as service:
            token_ids = await service.tokenize(prompt, add_special_tokens)
        return pb.TokenizeResponse(token_ids=token_ids, notices=notices_with(token_ids))

    async def _detokenize(self, data: bytes) -> Message:
        message = codec.parse(pb.DetokenizeRequest, data)
        token_ids = message.token_ids[:]
        async with self._describing(message) as service:
            if message.return_token_strs:
                return pb.DetokenizeResponse(token_strs=await service.token_strs(token_ids))
            return pb.DetokenizeResponse(text=await service.detokenize(token_ids))

    async def _tokenizer_info(self, data: bytes) -> Message:
        async with self._describing(codec.parse(pb.GetTokenizerInfoRequest, data)) as service:
            return pb.GetTokenizerInfoResponse(json=json.dumps(await service.tokenizer_info()))

    async def _model_info(self, data: bytes) -> Message:
        async with self._describing(codec.parse(pb.GetModelInfoRequest, data)) as service:
            info = await service.model_info()
            names = (*info.names, *self._desk.names_in(info))
            return codec.encode_model_info(_narrowed(info, names))

    async def _list_models(self, data: bytes) -> Message:
        codec.parse(pb.ListModelsRequest, data)
        infos = [_narrowed(info, names) for info, names in await self._desk.catalog()]
        return pb.ListModelsResponse(models=[*map(codec.encode_model_info, infos)])

    def _describing(self, message: Message) -> AbstractAsyncContextManager[RequestService]:
        """The service of the model that a message names, for a call that computes nothing."""
        return self._desk.describing(getattr(message, "model", None))


def _narrowed(info: ModelInfo, names: Collection[str]) -> ModelInfo:
    """Without the names and the adapters that its caller may not use."""

    def kept(by_name: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in by_name.items() if name in names}

    return dataclasses.replace(
        info,
        names=tuple(name for name in info.names if name in names),
        adapters=tuple(name for name in info.adapters if name in names),
        roots=kept(info.roots),
        adapter_versions=kept(info.adapter_versions),
        adapter_fingerprints=kept(info.adapter_fingerprints),
    )


async def _decode(data: bytes, decode: Callable[..., T], *arguments: object) -> T:
    if len(data) <= _INLINE_BYTES:
        return decode(*arguments)
    return await asyncio.to_thread(decode, *arguments)


def unary_handler(
    method: Callable[[bytes], Awaitable[Message]],
) -> "grpc.RpcMethodHandler[Any, Any]":
    """A call with one reply, whose errors become statuses."""
    return grpc.unary_unary_rpc_method_handler(_with_statuses(partial(_answer, method)))


async def _answer(method: Callable[[bytes], Awaitable[Message]], data: bytes, _: Context) -> bytes:
    reply = (await method(data)).SerializeToString()
    codec.check_size(len(reply), "the reply")
    return reply


def _with_statuses(
    call: Callable[[bytes, Context], Awaitable[object]],
) -> Callable[[bytes, Context], Awaitable[object]]:
    async def run(data: bytes, context: Context) -> object:
        try:
            return await call(data, context)
        except LockstepError as error:
            status = encode_error(error)
        except grpc.aio.BaseError:
            return None  # a write failed, so the client has gone
        except Exception:
            logger.exception("A gRPC call failed")
            status = encode_error(LockstepError("internal error; the server's log has the cause"))
        del data  # gRPC keeps the abort's traceback in a cycle, and pictures make `data` large.
        await context.abort(*status)

    return run
