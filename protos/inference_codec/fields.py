"""Reading and writing single fields of a request, with errors that name them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from lockstep.protos.errors import InvalidRequestError

M = TypeVar("M", bound=Message)


def build(kind: type[M], **fields: Any) -> M:
    """A message with these fields set. None leaves one unset."""
    try:
        return kind(**fields)
    except (TypeError, ValueError):
        # Protobuf does not say which field it refused, so find out.
        for name, value in fields.items():
            try:
                kind(**{name: value})
            except (TypeError, ValueError) as error:
                raise InvalidRequestError(f"{name} cannot be sent: {error}", name) from None
        raise


def given(message: Message) -> dict[str, Any]:
    """The fields that the sender set. One from a newer API is refused, since it would be lost."""
    unknown = UnknownFieldSet(message)
    if len(unknown):
        name = f"{message.DESCRIPTOR.name} field {unknown[0].field_number}"
        raise InvalidRequestError(f"{name} is unknown to this server", name)
    return {field.name: value for field, value in message.ListFields()}


def dump_json(value: object, field: str) -> str:
    """`value` as JSON, with its keys in their order."""
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} cannot be written as JSON: {error}", field) from None


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):  # the OpenAI client's own message objects
        return value.model_dump()
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")
