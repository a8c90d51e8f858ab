"""Bounded handling of the JSON-like values that requests carry."""

import math
from collections.abc import Mapping
from typing import Any

from lockstep.cluster.requests.bounds.limits import MAX_JSON_VALUES
from lockstep.protos.reading.bounded_json import MAX_DEPTH
from lockstep.protos.reading.checks import check_text, invalid

_CHARS_PER_VALUE = 16
# The test for a `dict` is much quicker than that for any other `Mapping`, so it comes first.
_ARRAYS, _OBJECTS = (list, tuple), (dict, Mapping)


def plain_copy(name: str, value: object) -> Any:
    """A copy made of JSON's own types, so that a template can reach no method of the caller's."""
    remaining = MAX_JSON_VALUES

    def copy(item: object, depth: int) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0:
            raise invalid(name, f"holds more than {MAX_JSON_VALUES} values")
        if isinstance(item, str):
            return str.__str__(check_text(name, item))
        if isinstance(item, float) and not math.isfinite(item):
            raise invalid(name, f"holds {item}, which JSON cannot")
        if item is None or type(item) in (bool, int, float):
            return item
        if depth == MAX_DEPTH:
            raise invalid(name, f"is nested more than {MAX_DEPTH} deep")
        if isinstance(item, _ARRAYS):
            return [copy(member, depth + 1) for member in item]
        if isinstance(item, _OBJECTS):
            return {check_text(name, key): copy(member, depth + 1) for key, member in item.items()}
        if hasattr(item, "model_dump"):  # the OpenAI client's own message objects
            return copy(item.model_dump(), depth + 1)
        raise invalid(name, f"holds a {type(item).__name__}, which is not JSON")

    return copy(value, 0)


def rough_chars(value: object, enough: int) -> int:
    """About how long `value` is as text. Counting stops once it passes `enough`."""
    chars = 0
    unseen = [value]
    while unseen and chars <= enough:
        item = unseen.pop()
        if isinstance(item, str):
            chars += len(item)
        elif isinstance(item, _ARRAYS):
            chars += _CHARS_PER_VALUE * len(item)
            unseen += item if chars <= enough else ()
        elif isinstance(item, _OBJECTS):
            chars += _CHARS_PER_VALUE * len(item)
            unseen += [*item, *item.values()] if chars <= enough else ()
        elif hasattr(item, "model_dump"):
            unseen.append(vars(item))
    return chars
