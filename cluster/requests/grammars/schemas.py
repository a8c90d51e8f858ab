"""What we do to a JSON schema before llguidance reads it. Malformed parts are left for it."""

from collections import deque
from collections.abc import Iterator
from typing import Any

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMAS = ("items", "additionalProperties")
_MAX_VISITS = 200_000  # past this a schema gets the benefit of the doubt


def close_objects(schema: dict[str, Any]) -> None:
    """Forbid undeclared keys in every object that declares some and does not say otherwise."""
    for part in _parts(schema):
        if "properties" in part or "patternProperties" in part:
            part.setdefault("additionalProperties", False)


def has_finite_instance(schema: dict[str, Any]) -> bool:
    """False if "$ref"s make every value infinite. llguidance would write one for ever."""
    finite: set[str] = set()
    users: dict[str, set[str]] = {"#": set()}
    unsettled = deque(["#"])
    visits = 0

    def ends(part: object, owner: str) -> bool:
        nonlocal visits
        visits += 1
        if not isinstance(part, dict):
            return True
        if isinstance(reference := part.get("$ref"), str) and reference not in finite:
            if reference not in users:
                unsettled.append(reference)
            users.setdefault(reference, set()).add(owner)
            return False
        alternatives = _listed(part, "anyOf") or _listed(part, "oneOf") or [True]
        needed = [ends(member, owner) for member in _required_parts(part)]
        return all(needed) and any(ends(member, owner) for member in alternatives)

    while unsettled and visits < _MAX_VISITS:
        reference = unsettled.popleft()
        if reference not in finite and ends(_target(schema, reference), reference):
            finite.add(reference)
            unsettled.extend(users[reference])
    return "#" in finite or bool(unsettled)


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    children = [schema.get(key) for key in _SCHEMAS]
    children += [child for key in _SCHEMA_LISTS for child in _listed(schema, key)]
    children += [child for key in _SCHEMA_MAPS for child in _mapped(schema, key).values()]
    yield schema
    for child in children:
        yield from _parts(child)


def _required_parts(part: dict[str, Any]) -> list[object]:
    required = list(_listed(part, "allOf"))
    if part.get("type") == "object":
        properties = _mapped(part, "properties")
        required += [properties.get(key) for key in _listed(part, "required") if type(key) is str]
    if part.get("type") == "array" and part.get("minItems"):
        required += _listed(part, "prefixItems")[:1] or [part.get("items")]
    return required


def _target(schema: object, reference: str) -> object:
    root, *path = reference.split("/")
    for key in path:
        key = key.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if root == "#" else None


def _listed(part: dict[str, Any], key: str) -> list[object]:
    return value if isinstance(value := part.get(key), list) else []


def _mapped(part: dict[str, Any], key: str) -> dict[str, object]:
    return value if isinstance(value := part.get(key), dict) else {}
