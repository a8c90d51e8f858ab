"""Pooling requests and their replies on the wire."""

import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from lockstep.protos import inference_pb2 as pb
from lockstep.protos.inference_codec import MAX_MESSAGE_BYTES
from lockstep.protos.inference_codec.fields import build, given
from lockstep.protos.reading.checks import invalid
from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.pooling import PoolingInput, PoolingReply, PoolingRequest, TextPair

_PIECE_BYTES = MAX_MESSAGE_BYTES // 4
_ID_BYTES = 5  # at most
# These fields of `PoolingRequest` travel under their own names.
_PLAIN = [name for name in pb.PoolRequest.DESCRIPTOR.fields_by_name if name != "inputs"]
_METRICS = tuple(pb.RequestMetrics.DESCRIPTOR.fields_by_name)


def encode_pooling(request: PoolingRequest) -> pb.PoolRequest:
    inputs = [_encode_input(number, each) for number, each in enumerate(request.inputs)]
    return build(pb.PoolRequest, inputs=inputs, **{n: getattr(request, n) for n in _PLAIN})


def decode_pooling(message: pb.PoolRequest) -> PoolingRequest:
    fields: dict[str, Any] = {"request_id": uuid.uuid4().hex, "task": "embed", **given(message)}
    fields["inputs"] = [_decode_input(number, each) for number, each in enumerate(message.inputs)]
    return PoolingRequest(**fields)


def encode_pooled(reply: PoolingReply) -> Iterator[bytes]:
    """Messages that each fit gRPC's limit. The last has the usage."""
    message, size = pb.PoolResponse(), 0
    for values, token_ids in zip(reply.values, reply.token_ids, strict=True):
        if size >= _PIECE_BYTES:
            yield message.SerializeToString()
            message, size = pb.PoolResponse(), 0
        message.outputs.add(values=values, token_ids=token_ids)
        size += len(values) + _ID_BYTES * len(token_ids)
    message.usage.prompt_tokens = reply.prompt_tokens
    message.usage.cached_tokens = reply.cached_tokens
    message.system_fingerprint = reply.system_fingerprint
    if reply.metrics is not None:
        message.metrics.CopyFrom(pb.RequestMetrics(**dataclasses.asdict(reply.metrics)))
    yield message.SerializeToString()


def decode_pooled(pieces: Iterable[bytes], notices: Sequence[str] = ()) -> PoolingReply:
    """The inverse of `encode_pooled`."""
    message = pb.PoolResponse.FromString(b"".join(pieces))  # protobuf joins their lists
    times = {name: getattr(message.metrics, name) for name in _METRICS}
    return PoolingReply(
        [output.values for output in message.outputs],
        [tuple(output.token_ids) for output in message.outputs],
        message.usage.prompt_tokens,
        message.usage.cached_tokens,
        message.system_fingerprint,
        RequestMetrics(**times) if message.HasField("metrics") else None,
        notices,
    )


def _encode_input(number: int, each: PoolingInput) -> pb.PoolInput:
    try:
        if isinstance(each, TextPair):
            return pb.PoolInput(pair=pb.TextPair(query=each.query, document=each.document))
        if isinstance(each, str):
            return pb.PoolInput(text=each)
        return pb.PoolInput(token_ids=pb.TokenIds(ids=each))
    except (TypeError, ValueError) as error:
        raise invalid(f"inputs[{number}]", f"cannot be sent: {error}") from None


def _decode_input(number: int, message: pb.PoolInput) -> PoolingInput:
    fields = given(message)
    if "pair" in fields:
        given(message.pair)
        return TextPair(message.pair.query, message.pair.document)
    if "token_ids" in fields:
        given(message.token_ids)
        return message.token_ids.ids[:]
    if "text" not in fields:
        raise invalid(f"inputs[{number}]", "needs text, token_ids or pair")
    return cast(str, fields["text"])
