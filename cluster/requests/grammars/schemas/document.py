"""Reading a schema: where its references lead, and what its values can be.

A keyword whose value has the wrong shape reads as absent here. llguidance reports it later.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

Json = dict[str, Any]

# A "fraction" is a number that is not an integer, so that no two of these overlap.
KINDS = frozenset(("null", "boolean", "integer", "fraction", "string", "array", "object"))
_KIND_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}

_IN_PLACE = ("allOf", "anyOf", "oneOf", "then", "else")
_IN_PLACE_MAPS = ("dependentSchemas", "dependencies")
_INNER = (
    *("if", "not", "items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_INNER_MAPS = ("properties", "patternProperties")
# Past these limits a part counts as allowing anything, which proves nothing false.
_MAX_WAYS, _MAX_DEPTH, _MAX_RANGE = 1024, 8, 256


class SchemaError(ValueError):
    """The schema is malformed."""


def listed(part: Json, key: str) -> list[Any]:
    """The list under `key`, or an empty one."""
    return value if isinstance(value := part.get(key), list) else []


def mapped(part: Json, key: str) -> Json:
    """The object under `key`, or an empty one."""
    return value if isinstance(value := part.get(key), dict) else {}


def required(part: Json) -> list[str]:
    """The keys that this part requires."""
    return [key for key in listed(part, "required") if isinstance(key, str)]


def number(part: Json, key: str, default: float) -> Any:
    """The number under `key`, or `default`."""
    return value if type(value := part.get(key)) in (int, float) else default


def kind_of(value: Any) -> str:
    """The member of `KINDS` that a JSON value belongs to."""
    return _KIND_OF.get(type(value)) or ("fraction" if value % 1 else "integer")


def kinds(part: Json) -> frozenset[str]:
    """What this part's `type` allows."""
    given = part.get("type")
    names = {name for name in listed(part, "type") or [given] if isinstance(name, str)}
    return KINDS & (names | {"integer", "fraction"} if "number" in names else names or KINDS)


class Document:
    """A schema and all that it refers to. It takes over `root`, and numbers each "$ref" there."""

    def __init__(self, root: Json) -> None:
        self.parts: list[Json] = []  # every part that the root reaches
        self._targets: list[tuple[str, object]] = []
        # Older drafts name a part with "$id": "#name". They do not look for names under "$defs".
        dialect = "" if "$defs" in root else str(root.get("$schema"))
        draft = specification_with(dialect, default=DRAFT202012)
        registry = Registry[Any]().with_resource("", draft.create_resource(root))
        unseen: list[tuple[object, Any]] = [(root, registry.resolver())]
        seen: set[int] = set()
        while unseen:
            part, resolver = unseen.pop()
            if not isinstance(part, dict) or id(part) in seen:
                continue
            seen.add(id(part))
            self.parts.append(part)
            if isinstance(name := part.get("$id"), str):
                resolver = _within(resolver, name, part)
            if "$ref" in part:
                found = _look_up(resolver, part["$ref"])
                self._targets.append((part["$ref"], found.contents))
                part["$ref"] = len(self._targets) - 1
                unseen.append((found.contents, found.resolver))
            children = _children(part, _IN_PLACE + _INNER, _IN_PLACE_MAPS + _INNER_MAPS)
            unseen += [(child, resolver) for child in children]

    def target(self, part: Json) -> tuple[str, object]:
        """This part's "$ref" as it was written, and the schema that it names."""
        index: int = part["$ref"]
        return self._targets[index]

    def in_place(self, schema: object) -> list[Json]:
        """`schema` and every part under it that describes the same value."""
        found: dict[int, Json] = {}
        unseen = [schema]
        while unseen:
            if isinstance(part := unseen.pop(), dict) and id(part) not in found:
                found[id(part)] = part
                below = [self.target(part)[1]] if "$ref" in part else []
                unseen += reversed([*below, *_children(part, _IN_PLACE, _IN_PLACE_MAPS)])
        return list(found.values())

    def ways(self, schema: object) -> list["Way"]:
        """The schema's alternatives. Each of its values is of at least one."""
        return [Way(self, parts) for parts in self._alternatives(schema, _MAX_DEPTH)]

    def values(self, schema: object) -> list[Any] | None:
        """A list that holds every value of the schema, or None if there are too many."""
        found: dict[tuple[str, str], Any] = {}
        for way in self.ways(schema):
            if way.values is None:
                return None
            for value in way.values:
                kind = kind_of(value)
                found[kind, repr(int(value) if kind == "integer" else value)] = value
        return list(found.values())

    def _alternatives(self, schema: object, depth: int) -> list[list[Json]]:
        if not isinstance(schema, dict) or not depth:
            return [] if schema is False else [[]]
        groups = [[member] for member in listed(schema, "allOf")]
        groups += [[self.target(schema)[1]]] if "$ref" in schema else []
        groups += [listed(schema, key) for key in ("anyOf", "oneOf") if listed(schema, key)]
        ways = [[schema]]
        for group in groups:
            options = [way for member in group for way in self._alternatives(member, depth - 1)]
            if len(ways) * len(options) <= _MAX_WAYS:
                ways = [one + other for one, other in itertools.product(ways, options)]
        return ways


class Way:
    """One alternative of a schema: parts that all hold of the same value."""

    def __init__(self, document: Document, parts: list[Json]) -> None:
        self.parts = parts
        self.required = {key: None for part in parts for key in required(part)}
        self._document = document
        self._members: dict[str, list[Way]] = {}
        self._typed = KINDS.intersection(*map(kinds, parts))

    @cached_property
    def kinds(self) -> frozenset[str]:
        return self._typed if self.values is None else frozenset(map(kind_of, self.values))

    @cached_property
    def values(self) -> list[Any] | None:
        """A list that holds every value, or None if there are too many."""
        lists = [[part["const"]] for part in self.parts if "const" in part]
        lists += [listed(part, "enum") for part in self.parts if "enum" in part]
        if not lists and self._typed <= {"null", "boolean", "integer"}:
            low = max(self._bounds("minimum", "exclusiveMinimum", -math.inf))
            high = min(self._bounds("maximum", "exclusiveMaximum", math.inf))
            if "integer" not in self._typed:
                lists = [[None, False, True]]
            elif -(2**53) < low <= high < min(low + _MAX_RANGE, 2**53):
                lists = [[None, False, True, *range(math.ceil(low), math.floor(high) + 1)]]
        if not lists:
            return None
        first, *others = lists
        return [v for v in first if kind_of(v) in self._typed and all(v in o for o in others)]

    def member(self, key: str) -> list["Way"]:
        """The alternatives of an object's value under `key`."""
        if key not in self._members:
            schemas = [
                mapped(part, "properties").get(
                    key, "patternProperties" in part or part.get("additionalProperties", True)
                )
                for part in self.parts
            ]
            self._members[key] = self._document.ways({"allOf": schemas})
        return self._members[key]

    def _bounds(self, inclusive: str, exclusive: str, default: float) -> list[Any]:
        bounds = (
            number(part, key, default) for part in self.parts for key in (inclusive, exclusive)
        )
        return [default, *bounds]


def _children(part: Json, keys: tuple[str, ...], map_keys: tuple[str, ...]) -> Iterator[object]:
    for key in keys:
        if key in part:
            yield from listed(part, key) or [part[key]]
    for key in map_keys:
        yield from mapped(part, key).values()


def _within(resolver: Any, name: str, part: Json) -> Any:
    """The resolver for a part whose "$id" makes it a document of its own."""
    if name.startswith("#"):
        return resolver
    try:
        found = resolver.lookup(name)
    except (Unresolvable, AttributeError, TypeError, ValueError):
        return resolver
    return found.resolver if found.contents is part else resolver


def _look_up(resolver: Any, reference: object) -> Any:
    try:
        return resolver.lookup(reference)
    except (Unresolvable, AttributeError, TypeError, ValueError):  # the rest mean a malformed part
        raise SchemaError(f"the $ref {reference!r} names nothing in the schema") from None
