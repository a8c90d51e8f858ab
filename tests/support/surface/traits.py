"""Types and JSON documents as traits, in words that do not vary with Python's version."""

import types
import typing

import msgspec

from tests.support.surface.pins import REQUIRED

_BOUNDS = ("gt", "ge", "lt", "le", "min_length", "max_length", "pattern")


def alternatives(kind):
    """A trait for each member of a union and each literal, so that one more is an addition."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return list(dict.fromkeys(each for part in parts for each in alternatives(part)))
    if origin is typing.Literal:
        return list(map(repr, parts))
    if origin is typing.Annotated:
        limits = [f"{b}={v}" for b in _BOUNDS if (v := getattr(parts[1], b)) is not None]
        return [f"{each}({', '.join(limits)})" for each in alternatives(parts[0])]
    if isinstance(kind, typing.TypeVar):
        return ["Self"]
    if isinstance(kind, list):  # a callable's arguments
        return [f"[{_inner(kind)}]"]
    if origin is not None:
        return [f"{origin.__name__}[{_inner(parts)}]"]
    return ["None" if kind in (None, type(None)) else getattr(kind, "__name__", "...")]


def _inner(parts):
    return ", ".join(" or ".join(sorted(alternatives(part))) for part in parts)


def struct_fields(owner, struct):
    """The fields of a `msgspec.Struct`, and of those inside it."""
    listing = {}
    for field in msgspec.structs.fields(struct):
        name = f"{owner} {field.encode_name}"
        made = field.default is msgspec.NODEFAULT and not field.required
        default = field.default_factory() if made else field.default
        listing[name] = [REQUIRED if field.required else f"default {default!r}"]
        for part in typing.get_args(field.type) or [field.type]:
            if isinstance(part, type) and issubclass(part, msgspec.Struct):
                listing |= struct_fields(name, part)
                listing[name].append("object")
                break
        else:
            listing[name] += alternatives(field.type)
    return listing


def json_keys(owner, *documents, maps=()):
    """The path of each key, with its values' types. Under a key in `maps`, keys are data."""
    listing = {}

    def walk(path, value, is_map):
        kinds = listing.setdefault(path, [])
        if value is not None and type(value).__name__ not in kinds:
            kinds.append(type(value).__name__)
        if isinstance(value, list):
            for item in value:
                walk(f"{path} []", item, is_map)
        elif isinstance(value, dict):
            for key, item in value.items():
                walk(f"{path} {'*' if is_map else key}", item, key in maps)

    for document in documents:
        walk(owner, document, False)
    return listing
