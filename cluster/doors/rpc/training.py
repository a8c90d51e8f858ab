"""The calls of `lockstep.v1.Training`."""

from functools import partial

import grpc
from google.protobuf.message import Message

from lockstep.cluster.doors.rpc.inference import unary_handler
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.inference_codec.requests import parse
from lockstep.protos.inference_codec.training import (
    REQUESTS,
    TRAINING_SERVICE,
    decode_command,
    encode_state,
)
from lockstep.protos.training import TrainingService


def training_handler(service: TrainingService, enabled: bool) -> grpc.GenericRpcHandler:
    """A server that was not started for training refuses each call, and says why."""

    async def answer(kind: type[Message], data: bytes) -> Message:
        if not enabled:
            raise InvalidRequestError("this call needs a server with --enable-training-routes")
        return encode_state(await service.train(*decode_command(parse(kind, data))))

    handlers = {name: unary_handler(partial(answer, kind)) for name, kind in REQUESTS.items()}
    return grpc.method_handlers_generic_handler(TRAINING_SERVICE, handlers)
