"""Whether a JSON schema has a value that ends."""

from collections import deque
from typing import Any

from lockstep.cluster.requests.grammars.schemas.document import listed, mapped

_MAX_VISITS = 200_000  # past this a schema gets the benefit of the doubt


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
        alternatives = listed(part, "anyOf") or listed(part, "oneOf") or [True]
        needed = [ends(member, owner) for member in _required_parts(part)]
        return all(needed) and any(ends(member, owner) for member in alternatives)

    while unsettled and visits < _MAX_VISITS:
        reference = unsettled.popleft()
        if reference not in finite and ends(_target(schema, reference), reference):
            finite.add(reference)
            unsettled.extend(users[reference])
    return "#" in finite or bool(unsettled)


def _required_parts(part: dict[str, Any]) -> list[object]:
    required = list(listed(part, "allOf"))
    if part.get("type") == "object":
        properties = mapped(part, "properties")
        required += [properties.get(key) for key in listed(part, "required") if type(key) is str]
    if part.get("type") == "array" and part.get("minItems"):
        required += listed(part, "prefixItems")[:1] or [part.get("items")]
    return required


def _target(schema: object, reference: str) -> object:
    root, *path = reference.split("/")
    for key in path:
        key = key.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if root == "#" else None
