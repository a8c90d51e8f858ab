"""A `RequestService` whose requests are served by a cluster, over gRPC."""

import asyncio
import json
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from lockstep.cluster.doors.access.tls import client_tls
from lockstep.cluster.doors.rpc.client_loop import GRPC_LOOP
from lockstep.cluster.doors.rpc.target import DEFAULT_ADDRESS, Call, Target, notices_in
from lockstep.cluster.training.calls import AsyncTrainingCalls
from lockstep.protos import inference_pb2 as pb
from lockstep.protos import training_pb2
from lockstep.protos.errors import UnavailableError
from lockstep.protos.inference_codec import ADMITTED_KEY
from lockstep.protos.inference_codec import requests as codec
from lockstep.protos.inference_codec.decode_reply import decode_delta
from lockstep.protos.inference_codec.fields import build
from lockstep.protos.inference_codec.pooling import decode_pooled, encode_pooling
from lockstep.protos.inference_codec.training import decode_state, encode_command
from lockstep.protos.media.parts import has_pictures
from lockstep.protos.text.pooling import PoolingReply, PoolingRequest
from lockstep.protos.text.requests import (
    ChatPrompt,
    ModelInfo,
    Request,
    RequestDelta,
    RequestStream,
    Tokenized,
)
from lockstep.protos.text.sampling import SamplingParams
from lockstep.protos.training import Command, TrainingState

M = TypeVar("M", bound=Message)

_CLOSED = "the client is closed"


class AsyncClient:
    """The request layer of a running cluster. Errors come back as the classes it raised.

    The arguments are those of `lockstep.Client`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        api_key: str | None = None,
        *,
        tls: bool = False,
        ca_certs: str | None = None,
        certfile: str | None = None,
        keyfile: str | None = None,
        model: str | None = None,
    ) -> None:
        self._target = Target(address, api_key, client_tls(tls, ca_certs, certfile, keyfile), model)
        self._channel: grpc.aio.Channel | None = None
        self._callers: set[asyncio.Task[Any]] = set()
        self._closed = False

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, request: Request) -> RequestStream:
        """Send a request, and return once the cluster has admitted it."""
        if has_pictures(request.prompt):  # a PIL image is compressed for the journey
            message = await asyncio.to_thread(codec.encode_request, request)
        else:
            message = codec.encode_request(request)
        call = self._target.prepare(message, request.trace_headers)
        stream = _RemoteStream(request.params)
        stream.follow(GRPC_LOOP.submit(self._receive(call, stream)))
        try:
            await stream.admission()
        except BaseException:
            stream.close()
            raise
        return stream

    async def pool(self, request: PoolingRequest) -> PoolingReply:
        """Answer every input. To cancel the call aborts the request."""
        call = self._target.prepare(encode_pooling(request), request.trace_headers)
        return await asyncio.wrap_future(GRPC_LOOP.submit(self._pool(call)))

    async def abort(self, request_id: str) -> bool:
        """End a request, whose stream then finishes with "abort". False if none is in flight."""
        message = build(pb.AbortRequest, request_id=request_id)
        return (await self._call(message, pb.AbortResponse)).aborted

    async def tokenize(
        self, prompt: str | ChatPrompt, add_special_tokens: bool | None = None
    ) -> list[int]:
        """The ids that `start` would give this prompt. The list has `notices`, as a stream does."""
        message = codec.encode_tokenize(prompt, add_special_tokens)
        reply = await self._call(message, pb.TokenizeResponse)
        return Tokenized(reply.token_ids, reply.notices)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""
        message = build(pb.DetokenizeRequest, token_ids=token_ids)
        return (await self._call(message, pb.DetokenizeResponse)).text

    async def token_strs(self, token_ids: Sequence[int]) -> list[str]:
        """Each of these ids as the tokenizer's vocabulary spells it."""
        message = build(pb.DetokenizeRequest, token_ids=token_ids, return_token_strs=True)
        return (await self._call(message, pb.DetokenizeResponse)).token_strs[:]

    async def tokenizer_info(self) -> dict[str, Any]:
        """The tokenizer's special tokens and chat template, under tokenizer_config.json's keys."""
        message = pb.GetTokenizerInfoRequest()
        reply = await self._call(message, pb.GetTokenizerInfoResponse)
        return dict(json.loads(reply.json))

    async def model_info(self) -> ModelInfo:
        """Describe the served model."""
        reply = await self._call(pb.GetModelInfoRequest(), pb.GetModelInfoResponse)
        return codec.decode_model_info(reply)

    async def list_models(self) -> list[ModelInfo]:
        """Describe every model that this client's key may use."""
        reply = await self._call(pb.ListModelsRequest(), pb.ListModelsResponse)
        return [*map(codec.decode_model_info, reply.models)]

    def training(self, model: str | None = None) -> AsyncTrainingCalls:
        """A trainer's calls. They need the admin key, and a `model` if several are served."""
        return AsyncTrainingCalls(partial(self._train, model=model))

    async def _train(self, command: Command, model: str | None = None) -> TrainingState:
        message = encode_command(command, model)
        return decode_state(await self._call(message, training_pb2.TrainingState))

    async def close(self) -> None:
        """Disconnect. Requests in flight are aborted, and raise `UnavailableError`."""
        await asyncio.wrap_future(GRPC_LOOP.submit(self._disconnect()))

    async def _call(self, message: Message, reply: type[M]) -> M:
        work = self._ask(self._target.prepare(message))
        return reply.FromString(await asyncio.wrap_future(GRPC_LOOP.submit(work)))

    # The rest runs on the gRPC loop.

    def _connect(self) -> grpc.aio.Channel:
        """The channel, for a task that closing the client will cancel."""
        if self._closed:
            raise UnavailableError(_CLOSED)
        task = asyncio.current_task()
        assert task is not None
        self._callers.add(task)
        task.add_done_callback(self._callers.discard)
        if self._channel is None:
            self._channel = self._target.dial(grpc.aio.insecure_channel, grpc.aio.secure_channel)
        return self._channel

    async def _disconnect(self) -> None:
        self._closed = True
        channel, self._channel = self._channel, None
        for task in self._callers:  # older channels do not find all of their calls
            task.cancel()
        if channel is not None:
            await channel.close()

    async def _ask(self, call: Call) -> bytes:
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        method = self._connect().unary_unary(call.path)
        with self._own_errors():
            return await method(call.data, metadata=call.metadata)

    async def _pool(self, call: Call) -> PoolingReply:
        method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        method = self._connect().unary_stream(call.path)
        replies = method(call.data, metadata=call.metadata)
        try:
            with self._own_errors():
                pieces = [piece async for piece in replies]
                return decode_pooled(pieces, notices_in(await replies.initial_metadata()))
        finally:
            replies.cancel()

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            raise self._target.translate(failure) from None
        except asyncio.CancelledError:
            if self._closed:
                raise UnavailableError(_CLOSED) from None
            raise

    async def _receive(self, call: Call, stream: "_RemoteStream") -> None:
        method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        method = self._connect().unary_stream(call.path)
        replies = method(call.data, metadata=call.metadata)
        try:
            if (initial := await replies.initial_metadata()).get(ADMITTED_KEY):
                stream.notices = notices_in(initial)
                stream.post([])
            pieces: list[pb.GenerateResponse] = []
            async for received in replies:
                pieces.append(pb.GenerateResponse.FromString(received))
                if not pieces[-1].continued:
                    stream.post(pieces)
                    pieces = []
        except grpc.RpcError as failure:
            raise self._target.translate(failure) from None
        finally:
            replies.cancel()


class _RemoteStream:
    """Holds what the gRPC loop has received until the reader's loop asks for it."""

    def __init__(self, params: SamplingParams) -> None:
        self.notices: Sequence[str] = ()
        self._params = params
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[list[pb.GenerateResponse]] = deque()
        self._news = asyncio.Event()
        self._closed = False
        self._receiver: Future[None]

    def follow(self, receiver: "Future[None]") -> None:
        """The stream ends when `receiver` does, and with its error."""
        self._receiver = receiver
        receiver.add_done_callback(lambda _: self._wake())

    def post(self, messages: list[pb.GenerateResponse]) -> None:
        """Called on the gRPC loop with one whole delta, or with none on admission."""
        self._inbox.append(messages)
        self._wake()

    async def admission(self) -> None:
        """Wait until the request is admitted, or raise its refusal."""
        if await self._wait() and not self._inbox[0]:
            self._inbox.popleft()

    def __aiter__(self) -> "_RemoteStream":
        return self

    async def __anext__(self) -> RequestDelta:
        if not await self._wait():
            raise StopAsyncIteration
        deltas = [self._inbox.popleft() for _ in range(len(self._inbox))]
        return decode_delta([message for delta in deltas for message in delta], self._params)

    def close(self) -> None:
        """Abort the request if it still runs."""
        self._closed = True
        self._receiver.cancel()

    def _wake(self) -> None:
        try:
            self._loop.call_soon_threadsafe(self._news.set)
        except RuntimeError:  # the reader's loop has closed, so nobody will read
            self._receiver.cancel()

    async def _wait(self) -> bool:
        """True once there is something to read, and False at the end."""
        while not self._closed:
            self._news.clear()
            # In this order, since the receiver may post and then finish between the two.
            done = self._receiver.done()
            if self._inbox:
                return True
            if done:
                if self._receiver.cancelled():
                    raise UnavailableError(_CLOSED)
                self._receiver.result()
                break
            await self._news.wait()
        return False


class OwnClusterClient(AsyncClient):
    """A client of a cluster that this process launched, so its address and TLS are not in doubt."""

    def __init__(self, address: str, api_key: str | None) -> None:
        super().__init__(address, api_key)
        self._target.advice = "The router of this program's own cluster has died."
        self.train = self._train
