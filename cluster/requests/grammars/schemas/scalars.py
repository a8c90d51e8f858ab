"""The rules of one string or number, in a form that llguidance takes."""

import math
from collections.abc import Iterator

from lockstep.cluster.requests.grammars.schemas.document import Json, kinds, number
from lockstep.cluster.requests.grammars.schemas.probe import expressible
from lockstep.cluster.requests.grammars.schemas.strings import format_rules, plain_patterns

_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # inwards
_EXACT = 2**53  # llguidance holds every number as a float
_LARGEST = 10**17  # and writes the patterns of a range with 64-bit integers


def lower_string(part: Json, out: Json) -> Iterator[str]:
    """Put the part's pattern and format into `out`, and yield each keyword that is left out."""
    if "string" not in kinds(part):
        out.pop("pattern", None)
        return
    groups = {"format": format_rules(part)}
    if isinstance(pattern := out.get("pattern"), str):
        del out["pattern"]
        if (patterns := plain_patterns(pattern)) is None:
            yield "pattern"
        groups["pattern"] = [{"pattern": each} for each in patterns or ()]
    lengths = {key: part[key] for key in ("minLength", "maxLength") if type(part.get(key)) is int}
    rules: list[Json] = []
    for keyword, group in groups.items():
        # Rules that llguidance takes one by one may be too much for it together.
        alone = len(rules) + len(group) + len(lengths) == 1
        if not group or alone or expressible({"type": "string", **lengths, "allOf": rules + group}):
            rules += group
        else:
            yield keyword
    if rules:
        out |= rules[0]
        add_rules(out, *rules[1:])


def lower_number(part: Json, out: Json) -> Iterator[str]:
    """Bring the bounds in `out` within llguidance's reach, and yield each keyword that is not."""
    keys = [key for key in (*_BOUNDS, "multipleOf") if type(part.get(key)) in (int, float)]
    if not keys or not kinds(part) & {"integer", "fraction"}:
        return
    kind = "number" if "fraction" in kinds(part) else "integer"
    for key, inwards in _BOUNDS.items():
        if _EXACT <= abs(bound := number(part, key, 0)) < 2**1023:
            out[key] = math.nextafter(float(bound), inwards * math.inf)
    if expressible({"type": kind, **{key: out[key] for key in keys}}):
        return
    kept: Json = {"type": kind}
    for key in keys:
        if key in _BOUNDS and out[key] * _BOUNDS[key] < -_LARGEST:
            out[key] = -_BOUNDS[key] * _LARGEST
        if expressible(kept | {key: out[key]}):
            kept[key] = out[key]
        else:
            del out[key]
            yield key


def add_rules(out: Json, *rules: object) -> None:
    """Make `out` demand these schemas too."""
    if rules and isinstance(out.setdefault("allOf", []), list):
        out["allOf"] += rules
