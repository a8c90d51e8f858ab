"""What `oneOf`, `not` and `if` need: that two schemas share no value, or a schema's opposite."""

import re
from collections.abc import Collection
from typing import Any

from lockstep.cluster.requests.grammars.schemas.document import (
    KINDS,
    Document,
    Json,
    Way,
    kind_of,
    kinds,
    listed,
    mapped,
    required,
)
from lockstep.cluster.requests.grammars.schemas.strings import format_rules, plain_patterns

# Every keyword that rules a value out. Any other is a note.
ENFORCED = frozenset((
    "$ref", "allOf", "anyOf", "type", "const", "enum",
    "properties", "patternProperties", "additionalProperties", "required",
    "minProperties", "maxProperties",
    "items", "prefixItems", "additionalItems", "minItems", "maxItems",
    "minLength", "maxLength", "pattern",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
))  # fmt: skip
UNKNOWN_TO_LLGUIDANCE = frozenset((
    "oneOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas",
    "propertyNames", "unevaluatedProperties", "uniqueItems", "contains", "unevaluatedItems",
    "$dynamicRef", "$recursiveRef",
))  # fmt: skip

# For each bound: the type that it applies to, the opposite bound, and what that one adds.
_OPPOSITE_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}
_MAX_DEPTH = 6


class NoOppositeError(Exception):
    """llguidance has no way to say that a value does not meet this schema."""


def apart(one: Way, other: Way, keys: Collection[str] | None = None, depth: int = 3) -> bool:
    """Whether no value is provably of both. `keys`, if given, are all that `one` may have."""
    common = one.kinds & other.kinds
    if one.values is not None and other.values is not None:
        return not common or not any(value in other.values for value in one.values)
    if common != {"object"} or not depth:
        return not common
    if keys is not None and any(key not in keys for key in other.required):
        return True
    return any(
        all(apart(a, b, None, depth - 1) for a in one.member(key) for b in other.member(key))
        for key in one.required | other.required
    )


def opposite(document: Document, schema: object, depth: int = _MAX_DEPTH) -> Json | bool:
    """The values that do not meet `schema`. That of "integer" leaves the other numbers out too."""
    if isinstance(schema, bool):
        return not schema
    if not isinstance(schema, dict) or not depth or format_rules(schema):
        raise NoOppositeError
    ways = [
        way
        for key in schema
        if key in ENFORCED or key in UNKNOWN_TO_LLGUIDANCE
        for way in _ways_to_break(document, schema, key, depth - 1)
    ]
    return {"anyOf": ways} if ways else False


def _ways_to_break(document: Document, schema: Json, key: str, depth: int) -> list[Any]:
    value = schema[key]
    match key:
        case "$ref":
            return [opposite(document, document.target(schema)[1], depth)]
        case "allOf" | "anyOf":
            members = [opposite(document, member, depth) for member in listed(schema, key)]
            return members if key == "allOf" else [{"allOf": members}]
        case "type":
            return _of_other_kinds(kinds(schema))
        case "const" | "enum":
            return _other_values([value] if key == "const" else listed(schema, key))
        case "pattern":
            return [_not_matching(rf"[\s\S]*(?:{value})")]
        case "required":
            return [{"type": "object", "properties": {name: False}} for name in required(schema)]
        case "properties":
            broken = {name: opposite(document, s, depth) for name, s in mapped(schema, key).items()}
            return [
                {"type": "object", "properties": {name: member}, "required": [name]}
                for name, member in broken.items()
            ]
    if key not in _OPPOSITE_BOUNDS or type(value) not in (int, float):
        raise NoOppositeError
    kind, bound, step = _OPPOSITE_BOUNDS[key]
    return [{"type": kind, bound: value + step}] if not step or value + step >= 0 else []


def _of_other_kinds(taken: Collection[str]) -> list[Json]:
    numbers = () if "integer" in taken or "fraction" in taken else ("number",)
    names = [*sorted(KINDS.difference(taken, ("integer", "fraction"))), *numbers]
    return [{"type": names}] if names else []


def _other_values(values: list[Any]) -> list[Json]:
    taken = set(map(kind_of, values))
    if taken & {"array", "object"}:
        raise NoOppositeError
    ways = _of_other_kinds(taken)
    if flags := [value for value in values if isinstance(value, bool)]:
        ways += [{"const": flag} for flag in (False, True) if flag not in flags]
    if texts := [re.escape(value) for value in values if isinstance(value, str)]:
        ways.append(_not_matching(f"(?:{'|'.join(texts)})$"))
    if numbers := sorted({value for value in values if type(value) in (int, float)}):
        above = [{}, *({"exclusiveMinimum": each} for each in numbers)]
        below = [*({"exclusiveMaximum": each} for each in numbers), {}]
        ways += [{"type": "number", **low, **high} for low, high in zip(above, below, strict=True)]
    return ways


def _not_matching(pattern: str) -> Json:
    if (patterns := plain_patterns(f"^(?!{pattern})")) is None:
        raise NoOppositeError
    return {"type": "string", "allOf": [{"pattern": each} for each in patterns]}
