"""Reading a JSON body's fields, with errors that give the path of the one at fault."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import INT32_MAX, reworded

S = TypeVar("S")
Count = Annotated[int, msgspec.Meta(ge=0, le=INT32_MAX)]
JsonObject = dict[str, Any]

_FIELD_PROBLEM = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)


class Strict(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """An object that refuses fields it does not know."""


def take(fields: JsonObject, names: Iterable[str]) -> JsonObject:
    """Remove these fields, and return the ones that were there."""
    return {name: fields.pop(name) for name in names if name in fields}


def convert(value: object, kind: type[S], name: str = "") -> S:
    """`value`, which is the field `name` or the whole body, checked against `kind`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _named_error(str(error), name) from None


def blaming(name: str | None, error: InvalidRequestError) -> InvalidRequestError:
    """`error`, as that of the body's field `name`."""
    return error if name == error.field else reworded(error, f"{name}: {error}", name)


def _named_error(message: str, parent: str) -> InvalidRequestError:
    problem, _, path = message.partition(" - at `$")
    path = parent + path.removesuffix("`")
    if found := _FIELD_PROBLEM.fullmatch(problem):
        field = f"{path}.{found[2]}".lstrip(".")
        verdict = "is required" if found[1] == "missing required" else "is not a known field"
        return InvalidRequestError(f"{field} {verdict}", field)
    field = path.lstrip(".") or "body"
    return InvalidRequestError(f"{field}: {problem}", field)
