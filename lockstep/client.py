"""Clients of a running cluster, over gRPC: the blocking `Client`, and `AsyncClient`."""

import json
import uuid
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from lockstep.cluster.doors.access.tls import client_tls
from lockstep.cluster.doors.rpc.remote import AsyncClient
from lockstep.cluster.doors.rpc.target import DEFAULT_ADDRESS, Call, Target, notices_in
from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.cluster.training.calls import ServerTrainingCalls
from lockstep.inputs import read_prompt
from lockstep.pooling import Batch, batches_of, pairs_of
from lockstep.protos import inference_pb2 as pb
from lockstep.protos import training_pb2
from lockstep.protos.inference_codec import requests as codec
from lockstep.protos.inference_codec.decode_reply import decode_delta
from lockstep.protos.inference_codec.fields import build
from lockstep.protos.inference_codec.pooling import decode_pooled, encode_pooling
from lockstep.protos.inference_codec.training import decode_state, encode_command
from lockstep.protos.text.notices import warn_of
from lockstep.protos.text.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from lockstep.protos.text.pooling import PoolingParams
from lockstep.protos.text.requests import ChatPrompt, ModelInfo, Prompt, Request, RequestDelta
from lockstep.protos.text.sampling import SamplingParams
from lockstep.protos.training import Command, TrainingState
from lockstep.replies import to_output

__all__ = ["AsyncClient", "Client"]

M = TypeVar("M", bound=Message)


class Client:
    """A blocking client, safe to share between threads. Every failure is a `LockstepError`.

    >>> with Client("127.0.0.1:50051") as client:
    ...     for delta in client.stream("Hello", SamplingParams(max_tokens=8)):
    ...         print(delta.choices[0].text, end="")

    `tls=True` trusts the public roots and `ca_certs` a PEM file of your own. `certfile` and
    `keyfile` are this client's certificate, for a server that asks for one. Of several models,
    `model` is the one for the calls that name none.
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
        self._channel = self._target.dial(grpc.insecure_channel, grpc.secure_channel)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stream(
        self,
        prompt: Prompt | Mapping[str, Any],
        params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Any,
    ) -> Generator[RequestDelta, None, None]:
        """A reply as it is generated. Leaving the loop early aborts the request.

        A prompt is a `ChatPrompt`, or has one of the forms that `LLM.generate` takes. With no
        `params` the model's own defaults apply. `options` are further fields of `Request`, such
        as `priority`, `cache_salt`, `timeout_s` and `trace_headers`.
        """
        content, salt = read_prompt(prompt)
        options.setdefault("cache_salt", salt)
        request_id = request_id or uuid.uuid4().hex
        request = Request(request_id, content, params or SamplingParams(), **options)
        message = codec.encode_request(request, model_defaults=params is None)
        return self._receive(self._target.prepare(message, request.trace_headers), request.params)

    def generate(
        self,
        prompt: Prompt | Mapping[str, Any],
        params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Any,
    ) -> RequestOutput:
        """The whole reply to one prompt. The arguments are those of `stream`."""
        request_id = request_id or uuid.uuid4().hex
        collector = ReplyCollector()
        with closing(self.stream(prompt, params, request_id, **options)) as deltas:
            for delta in deltas:
                collector.add(delta)
        return to_output(collector, request_id)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parse_output: bool = False,
        **options: Any,
    ) -> RequestOutput:
        """The whole reply to a conversation. `parse_output` is that of `LLM.chat`."""
        prompt = ChatPrompt(
            messages,
            tools,
            tool_choice,
            chat_template_kwargs=chat_template_kwargs,
            parse_output=parse_output,
            split_reasoning=parse_output,
        )
        return self.generate(prompt, params, request_id, **options)

    def embed(
        self, prompts: Any, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each prompt, as `LLM.embed` gives them.

        `options` are further fields of `PoolingRequest`, such as `model` and `prompt_name`.
        """
        return self._pool_all(batches_of("embed", prompts, pooling_params, **options))

    def classify(
        self, prompts: Any, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """A value for each label of each prompt. The arguments are those of `embed`."""
        return self._pool_all(batches_of("classify", prompts, pooling_params, **options))

    def score(
        self,
        queries: Any,
        documents: Any,
        pooling_params: PoolingParams | None = None,
        **options: Any,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document fits the one query, or its own."""
        pairs = pairs_of(queries, documents)
        return self._pool_all(batches_of("score", pairs, pooling_params, **options))

    def abort(self, request_id: str) -> bool:
        """End a request, whose stream then finishes with "abort". False if none is in flight."""
        message = build(pb.AbortRequest, request_id=request_id)
        return self._call(message, pb.AbortResponse).aborted

    def tokenize(
        self, prompt: str | ChatPrompt, add_special_tokens: bool | None = None
    ) -> list[int]:
        """The ids that the cluster would give this prompt."""
        message = codec.encode_tokenize(prompt, add_special_tokens)
        reply = self._call(message, pb.TokenizeResponse)
        warn_of(reply.notices)
        return reply.token_ids[:]

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""
        message = build(pb.DetokenizeRequest, token_ids=token_ids)
        return self._call(message, pb.DetokenizeResponse).text

    def token_strs(self, token_ids: Sequence[int]) -> list[str]:
        """Each of these ids as the tokenizer's vocabulary spells it."""
        message = build(pb.DetokenizeRequest, token_ids=token_ids, return_token_strs=True)
        return self._call(message, pb.DetokenizeResponse).token_strs[:]

    def tokenizer_info(self) -> dict[str, Any]:
        """The tokenizer's special tokens and chat template, under tokenizer_config.json's keys."""
        message = pb.GetTokenizerInfoRequest()
        reply = self._call(message, pb.GetTokenizerInfoResponse)
        return dict(json.loads(reply.json))

    def model_info(self) -> ModelInfo:
        """Describe the served model."""
        reply = self._call(pb.GetModelInfoRequest(), pb.GetModelInfoResponse)
        return codec.decode_model_info(reply)

    def list_models(self) -> list[ModelInfo]:
        """Describe every model that this client's key may use."""
        reply = self._call(pb.ListModelsRequest(), pb.ListModelsResponse)
        return [*map(codec.decode_model_info, reply.models)]

    def training(self, model: str | None = None) -> ServerTrainingCalls:
        """A trainer's calls. They need the admin key, and a `model` if several are served."""

        def send(command: Command) -> TrainingState:
            message = encode_command(command, model)
            return decode_state(self._call(message, training_pb2.TrainingState))

        return ServerTrainingCalls(send)

    def close(self) -> None:
        """Disconnect, which aborts this client's requests."""
        self._channel.close()

    def _call(self, message: Message, reply: type[M]) -> M:
        call = self._target.prepare(message)
        method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(call.path)
        with self._own_errors():
            return reply.FromString(method(call.data, metadata=call.metadata))

    def _pool_all(self, batches: Sequence[Batch]) -> list[PoolingRequestOutput[Any]]:
        outputs = []
        for batch in batches:
            with batch.blaming(), self._own_errors():
                call = self._target.prepare(
                    encode_pooling(batch.request), batch.request.trace_headers
                )
                method: grpc.UnaryStreamMultiCallable[bytes, bytes]
                method = self._channel.unary_stream(call.path)
                replies = method(call.data, metadata=call.metadata)
                outputs += batch.outputs(decode_pooled(replies))
            warn_of(notices_in(replies.initial_metadata()))
        return outputs

    def _receive(self, call: Call, params: SamplingParams) -> Generator[RequestDelta, None, None]:
        method: grpc.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(call.path)
        replies = method(call.data, metadata=call.metadata)
        pieces: list[pb.GenerateResponse] = []
        try:
            with self._own_errors():
                warn_of(notices_in(replies.initial_metadata()))
                for received in replies:
                    pieces.append(pb.GenerateResponse.FromString(received))
                    if not pieces[-1].continued:
                        yield decode_delta(pieces, params)
                        pieces = []
        finally:
            replies.cancel()

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            raise self._target.translate(failure) from None
