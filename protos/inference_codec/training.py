"""Between the commands of `protos/training.py` and the messages of `training.proto`.

The command `X` is the call `X` and the message `XRequest`, which has its fields and a `model`.
"""

from dataclasses import asdict, fields
from typing import Any, get_args

from google.protobuf.message import Message

from lockstep.protos import training_pb2 as pb
from lockstep.protos.inference_codec.fields import build, given
from lockstep.protos.training import Command, TensorPiece, TrainingState

TRAINING_SERVICE = "lockstep.v1.Training"
_COMMANDS: dict[str, type[Command]] = {kind.__name__: kind for kind in get_args(Command)}
REQUESTS: dict[str, type[Message]] = {name: getattr(pb, f"{name}Request") for name in _COMMANDS}


def encode_command(command: Command, model: str | None) -> Message:
    return build(REQUESTS[type(command).__name__], model=model, **asdict(command))


def decode_command(message: Message) -> tuple[Command, str | None]:
    """The command, and the name of its model."""
    values = _given_fields(message)
    model = values.pop("model", None)
    if "pieces" in values:
        values["pieces"] = tuple(TensorPiece(**_given_fields(piece)) for piece in values["pieces"])
    return _COMMANDS[message.DESCRIPTOR.name.removesuffix("Request")](**values), model


def encode_state(state: TrainingState) -> Message:
    return pb.TrainingState(**asdict(state))


def decode_state(message: pb.TrainingState) -> TrainingState:
    return TrainingState(**{f.name: getattr(message, f.name) for f in fields(TrainingState)})


def _given_fields(message: Message) -> dict[str, Any]:
    return {
        name: value if isinstance(value, str | bytes | int) else tuple(value)
        for name, value in given(message).items()
    }
