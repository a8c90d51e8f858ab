"""Requests and model facts on the wire."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError, Message

from lockstep.protos import inference_pb2 as pb
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.inference_codec import MAX_MESSAGE_BYTES
from lockstep.protos.inference_codec.chat import decode_conversation, encode_conversation
from lockstep.protos.inference_codec.fields import build, given
from lockstep.protos.inference_codec.images import image_bytes, join_images, split_images
from lockstep.protos.inference_codec.params import decode_sampling, encode_sampling
from lockstep.protos.media import MAX_REQUEST_BYTES
from lockstep.protos.text.requests import ChatPrompt, ModelInfo, Request

M = TypeVar("M", bound=Message)

# These fields of `Request` travel in `RequestOptions`, under their own names.
_PLAIN_OPTIONS = [n for n in pb.RequestOptions.DESCRIPTOR.fields_by_name if hasattr(Request, n)]


def check_size(size_bytes: int, what: str = "the request") -> None:
    """gRPC's own refusal is RESOURCE_EXHAUSTED, which clients would take for a full queue."""
    if size_bytes > MAX_MESSAGE_BYTES:
        limit = f"the limit over gRPC is {MAX_MESSAGE_BYTES}"
        raise InvalidRequestError(f"{what} takes {size_bytes} bytes; {limit}")


def check_request_size(kind: type[Message], data: bytes) -> None:
    """A request's images have a limit of their own, and the rest of it has the usual one."""
    may_be_images = len(data) > MAX_MESSAGE_BYTES and "images" in kind.DESCRIPTOR.fields_by_name
    images = image_bytes(data) if may_be_images else 0
    if images > MAX_REQUEST_BYTES:
        problem = f"take {images} bytes; the limit is {MAX_REQUEST_BYTES}"
        raise InvalidRequestError(f"images {problem}", "images")
    check_size(len(data) - images)


def parse(kind: type[M], data: bytes) -> M:
    """A client's message, if it is within the limit and well formed."""
    check_request_size(kind, data)
    try:
        message = kind.FromString(data)
    except DecodeError:
        problem = f"is not a valid {kind.DESCRIPTOR.name}, or holds text that is not UTF-8"
        raise InvalidRequestError(f"the request {problem}") from None
    given(message)
    return message


def encode_request(
    request: Request, *, model_defaults: bool = False
) -> pb.GenerateRequest | pb.ChatRequest:
    """With `model_defaults` no sampling option is sent, so the model's own apply."""
    options = {name: getattr(request, name) for name in _PLAIN_OPTIONS}
    strict = not request.clamp_max_tokens
    prompt, images = split_images(request.prompt)
    shared = {
        "images": images,
        "request_id": request.request_id,
        "sampling": None if model_defaults else encode_sampling(request.params),
        "options": build(pb.RequestOptions, echo_prompt=True, strict_max_tokens=strict, **options),
    }
    if isinstance(prompt, ChatPrompt):
        return build(pb.ChatRequest, conversation=encode_conversation(prompt), **shared)
    if isinstance(prompt, str):
        return build(pb.GenerateRequest, prompt=prompt, **shared)
    return build(pb.GenerateRequest, prompt_token_ids=_encode_ids(prompt), **shared)


def decode_request(
    message: pb.GenerateRequest | pb.ChatRequest, defaults: Mapping[str, float]
) -> Request:
    """`defaults` are the model's sampling options."""
    options = given(message.options)
    options.pop("echo_prompt", None)  # the door's own business
    return Request(
        request_id=message.request_id or uuid.uuid4().hex,
        prompt=join_images(_decode_prompt(message), message.images),
        params=decode_sampling(message.sampling, defaults),
        clamp_max_tokens=not options.pop("strict_max_tokens", False),
        **options,
    )


def encode_tokenize(
    prompt: str | ChatPrompt, add_special_tokens: bool | None
) -> pb.TokenizeRequest:
    """A Tokenize call's message."""
    bare, images = split_images(prompt)
    return build(
        pb.TokenizeRequest,
        prompt=None if isinstance(bare, ChatPrompt) else bare,
        conversation=encode_conversation(bare) if isinstance(bare, ChatPrompt) else None,
        images=images,
        add_special_tokens=add_special_tokens,
    )


def decode_tokenize(message: pb.TokenizeRequest) -> tuple[str | ChatPrompt, bool | None]:
    """The arguments of `RequestService.tokenize`."""
    add_special_tokens = given(message).get("add_special_tokens")
    if message.HasField("conversation"):
        chat = join_images(decode_conversation(message.conversation), message.images)
        assert isinstance(chat, ChatPrompt)
        return chat, add_special_tokens
    if message.images:
        raise InvalidRequestError("images need a conversation to be tokenized", "images")
    if message.HasField("prompt"):
        return message.prompt, add_special_tokens
    raise InvalidRequestError("prompt or conversation is required", "prompt")


def encode_model_info(info: ModelInfo) -> pb.GetModelInfoResponse:
    """GetModelInfo's reply."""
    return pb.GetModelInfoResponse(**dataclasses.asdict(info))


def decode_model_info(message: pb.GetModelInfoResponse) -> ModelInfo:
    """Whole numbers come back as ints, which options such as `top_k` must be."""
    fields = MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    defaults = {k: int(v) if v.is_integer() else v for k, v in message.default_sampling.items()}
    return dataclasses.replace(msgspec.convert(fields, ModelInfo), default_sampling=defaults)


def _encode_ids(token_ids: Sequence[int]) -> pb.TokenIds:
    try:
        return pb.TokenIds(ids=token_ids)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"prompt must be text or token ids: {error}", "prompt") from None


def _decode_prompt(message: pb.GenerateRequest | pb.ChatRequest) -> str | list[int] | ChatPrompt:
    if isinstance(message, pb.ChatRequest):
        return decode_conversation(message.conversation)
    if message.HasField("prompt_token_ids"):
        given(message.prompt_token_ids)
        return message.prompt_token_ids.ids[:]
    if message.HasField("prompt"):
        return message.prompt
    raise InvalidRequestError("prompt or prompt_token_ids is required", "prompt")
