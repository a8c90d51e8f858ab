"""A JSON schema for every reply, and the typed columns that its fields become."""

import contextlib
import json
from typing import Any, TypeAlias

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.batch.readers.jsonl import load_json
from lockstep.cluster.batch.readers.rows import MAX_COLUMNS, to_json
from lockstep.cluster.requests.grammars.schemas.document import listed, mapped
from lockstep.protos.errors import ConfigError, InvalidRequestError
from lockstep.protos.reading.bounded_json import JsonGauge

# A column's type: a scalar's, a list of one type, named fields, or `object` for any JSON at all.
Kind: TypeAlias = "type | list[Kind] | dict[str, Kind]"

WHOLE_VALUE = "value"  # the column of a reply that is no object with named fields

_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool}
_NULL = type(None)
_MAX_DEPTH = 24  # of parts within parts; those below it are kept as JSON
_MAX_PARTS = 16 * MAX_COLUMNS  # a few references can stand for any number of them


class ReplySchema:
    """Takes a schema's JSON, or that of OpenAI's `json_schema` or `response_format` around one."""

    def __init__(self, text: str, name: str = "the schema") -> None:
        try:
            given = JsonGauge().load_object(text, name)
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from None
        self.text = json.dumps(given)  # a job keeps text, since the order of keys matters
        named = mapped(given, "json_schema") or given
        named = named if mapped(named, "schema") else {"schema": given}
        self.response_format: JsonObject = {"type": "json_schema", "json_schema": named}
        kind = _Typer(named["schema"], name).kind_of(named["schema"], ())
        self._is_object = isinstance(kind, dict)
        self.kinds: dict[str, Kind] = kind if isinstance(kind, dict) else {WHOLE_VALUE: kind}
        if len(self.kinds) > MAX_COLUMNS:
            raise ConfigError(f"{name} has over {MAX_COLUMNS} fields")

    def fields(self, reply: str) -> JsonObject:
        """A value for each of `kinds`. One that its column cannot hold is the row's error."""
        value = load_json(reply, "the reply")
        fields: JsonObject = _fitted(value if self._is_object else {WHOLE_VALUE: value}, self.kinds)
        return fields or {}


def flattened(value: Any, kind: Kind) -> Any:
    """The value for a typed column, in which a part that may be any JSON is that JSON's text."""
    if value is None or kind in (str, int, float, bool):
        return value
    if isinstance(kind, list):
        return [flattened(item, kind[0]) for item in value]
    if isinstance(kind, dict):
        return {name: flattened(value[name], inner) for name, inner in kind.items()}
    return to_json(value).decode()


def _fitted(value: Any, kind: Kind, path: str = "") -> Any:
    if value is None or kind is object:
        return value
    if isinstance(kind, list) and isinstance(value, list):
        return [_fitted(item, kind[0], f"{path}[{place}]") for place, item in enumerate(value)]
    if isinstance(kind, dict) and isinstance(value, dict):
        return {name: _fitted(value.get(name), k, f"{path}.{name}") for name, k in kind.items()}
    if type(value) in (int, float):
        if kind is float and abs(value) < 1.797e308:
            return float(value)
        if kind is int and -(2**63) <= value < 2**63 and value % 1 == 0:
            return int(value)
    elif type(value) is kind:
        return value
    where = f"the reply's {path[1:]}" if path else "the reply"
    raise InvalidRequestError(f"{where:.200} does not fit its column: {value!r:.100}")


class _Typer:
    """Finds the narrowest `Kind` that holds every value of a part of one schema."""

    def __init__(self, schema: JsonObject, name: str) -> None:
        self._name = name
        self._resolver = (
            Registry().with_resource("", DRAFT202012.create_resource(schema)).resolver()
        )
        self._targets: dict[str, object] = {}
        self._parts = 0

    def kind_of(self, part: object, within: tuple[int, ...]) -> Kind:
        kind = self._kind_or_null(part, within)
        return object if kind is _NULL else kind

    def _kind_or_null(self, part: object, within: tuple[int, ...]) -> Kind:
        if not isinstance(part, dict) or id(part) in within or len(within) > _MAX_DEPTH:
            return object
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise ConfigError(
                f"{self._name} has over {_MAX_PARTS} parts, with its $ref written out"
            )
        within += (id(part),)
        kind = self._own_kind(part, within)
        if options := listed(part, "anyOf") or listed(part, "oneOf"):
            kind = _both(kind, _either([self._kind_or_null(each, within) for each in options]))
        for each in (*listed(part, "allOf"), self._referred_to(part)):
            kind = _both(kind, self._kind_or_null(each, within))
        return kind

    def _own_kind(self, part: JsonObject, within: tuple[int, ...]) -> Kind:
        if values := [part["const"]] if "const" in part else listed(part, "enum"):
            return _either([object if isinstance(v, list | dict) else type(v) for v in values])
        names = listed(part, "type") or [part.get("type", "object")]
        return _either([self._named_kind(str(name), part, within) for name in names])

    def _named_kind(self, name: str, part: JsonObject, within: tuple[int, ...]) -> Kind:
        if name == "object" and (properties := mapped(part, "properties")):
            return {key: self.kind_of(inner, within) for key, inner in properties.items()}
        if name == "array" and "prefixItems" not in part:
            return [self.kind_of(part.get("items"), within)]
        return _NULL if name == "null" else _SCALARS.get(name, object)

    def _referred_to(self, part: JsonObject) -> object:
        if not isinstance(reference := part.get("$ref"), str):
            return None
        if reference not in self._targets:
            # The request layer follows more references, and refuses one that leads nowhere.
            self._targets[reference] = None
            with contextlib.suppress(Unresolvable, ValueError, TypeError, AttributeError):
                self._targets[reference] = self._resolver.lookup(reference).contents
        return self._targets[reference]


def _both(one: Kind, other: Kind) -> Kind:
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: _both(one.get(key, object), other.get(key, object)) for key in one | other}
    return other if one is object else one


def _either(kinds: list[Kind]) -> Kind:
    """Any column can hold a null."""
    kinds = [kind for kind in kinds if kind is not _NULL] or [_NULL]
    if all(kind == kinds[0] for kind in kinds):
        return kinds[0]
    return float if all(kind in (int, float) for kind in kinds) else object
