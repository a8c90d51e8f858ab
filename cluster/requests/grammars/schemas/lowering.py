"""Rewrites a schema for llguidance, and names each rule that it had to leave out.

A rewrite may allow fewer values than the schema does, as a closed object does. It allows no more,
except where it names the rule.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lockstep.cluster.requests.grammars.schemas import logic, sets
from lockstep.cluster.requests.grammars.schemas.document import (
    Document,
    Json,
    SchemaError,
    Way,
    kinds,
    listed,
    mapped,
    number,
    required,
)
from lockstep.cluster.requests.grammars.schemas.finite import has_finite_instance
from lockstep.cluster.requests.grammars.schemas.probe import problem_with, problem_with_grammar
from lockstep.cluster.requests.grammars.schemas.scalars import add_rules, lower_number, lower_string
from lockstep.cluster.requests.grammars.schemas.strings import key_pattern, plain_patterns

_MAX_LISTED = 256  # the ways to fill one object, when they are written out
_MAX_ITEMS = 4096  # llguidance writes a rule for each item up to `maxItems`
_SAYS_WHAT_ELSE = ("additionalProperties", "unevaluatedProperties", "propertyNames")

# None if a part is the whole description of its value. Otherwise the part is one of several, which
# are closed together, and these are the keys that more than one of them describes.
Shared = frozenset[str] | None


class Gap(NamedTuple):
    """A rule that a reply may break."""

    keyword: str
    path: str
    caveat: str = ""  # set if the rule is enforced but for this, which `strict` lets pass


def lower(schema: Json, closed: bool, prefix: str) -> tuple[Json, list[Gap]]:
    """The schema for llguidance. The names of its "$defs" start with `prefix`."""
    document = Document(schema)
    lowering = _Lowering(document, closed, prefix, spells_out=True)
    lowered = lowering.whole(schema)
    if lowering.spelled_out and problem_with_grammar(sets.whole_grammar(lowered, {})):
        # The cases were too many for llguidance, or they left no value at all.
        lowering = _Lowering(document, closed, prefix, spells_out=False)
        lowered = lowering.whole(schema)
    if not has_finite_instance(lowered):
        raise SchemaError("every value of the schema must contain another, without end")
    missed = [Gap("uniqueItems", path) for path in sets.sets_out_of_reach(lowered)]
    return lowered, list(dict.fromkeys(lowering.gaps + missed))


class _Lowering:
    """One pass. With `spells_out`, it lists the cases of a rule that has no keyword of its own."""

    def __init__(self, document: Document, closed: bool, prefix: str, spells_out: bool) -> None:
        self.gaps: list[Gap] = []
        self.spelled_out = False
        self._document = document
        self._closed = closed
        self._prefix = prefix
        self._spells_out = spells_out
        self._names: dict[tuple[int, Shared], str] = {}
        self._waiting: list[tuple[str, object, str, Shared]] = []
        self._tags = _tags(document)

    def whole(self, root: Json) -> Json:
        lowered, definitions = self._part(root, "#"), {}
        while self._waiting:
            name, schema, path, shared = self._waiting.pop()
            definitions[name] = self._part(schema, path, shared)
        lowered = lowered if isinstance(lowered, dict) else {"allOf": [lowered]}
        return {**lowered, "$defs": definitions} if definitions else lowered

    def _reference(self, schema: object, path: str, shared: Shared = None) -> str:
        if (key := (id(schema), shared)) not in self._names:
            self._names[key] = f"{self._prefix}{len(self._names)}"
            self._waiting.append((self._names[key], schema, path, shared))
        return f"#/$defs/{self._names[key]}"

    def _part(self, part: object, path: str, shared: Shared = None) -> Any:
        if not isinstance(part, dict):
            return part
        closes_group = shared is None and self._is_group(part)
        if closes_group:
            uses = Counter(
                k for p in self._document.in_place(part) for k in mapped(p, "properties")
            )
            shared = frozenset(key for key, count in uses.items() if count > 1)
        out = {key: self._keyword(part, key, path, shared) for key in part if key in logic.ENFORCED}
        if "type" in part and self._implies_type(part):
            del out["type"]  # llguidance cannot join it to a reference that leads back here
        gaps = [*lower_string(part, out), *lower_number(part, out)]
        if "array" in kinds(part):
            gaps += self._array(part, out, path)
        if "object" in kinds(part):
            gaps += self._object(part, out, path, alone=shared is None)
        gaps += self._conditions(part, out, path, shared)
        gaps += [key for key in ("$dynamicRef", "$recursiveRef") if key in part]
        if closes_group and (keys := self._closed_keys(part)) is not None:
            add_rules(out, {"properties": dict.fromkeys(keys, True), "additionalProperties": False})
        self.gaps += [Gap(keyword, path) for keyword in gaps]
        return out

    def _keyword(self, part: Json, key: str, path: str, shared: Shared) -> object:
        """The value of one of llguidance's own keywords, with the schemas in it lowered."""
        value, path = part[key], f"{path}/{key}"
        if key == "$ref":
            reference, target = self._document.target(part)
            return self._reference(target, reference, shared)
        if key in ("allOf", "anyOf", "items", "prefixItems") and isinstance(value, list):
            shared = shared if key.endswith("Of") else None
            return [self._part(each, f"{path}/{i}", shared) for i, each in enumerate(value)]
        if key in ("properties", "patternProperties") and isinstance(value, dict):
            # An object that several parts describe stays open, or each would forbid the others.
            return {
                name: self._part(each, f"{path}/{name}", shared if name in (shared or ()) else None)
                for name, each in value.items()
            }
        is_schema = key in ("items", "additionalItems", "additionalProperties")
        return self._part(value, path) if is_schema else value

    def _implies_type(self, part: Json) -> bool:
        below = {key: part[key] for key in ("$ref", "anyOf", "oneOf") if key in part}
        if not below or part["type"] not in ("object", "array"):
            return False
        return all(way.kinds <= kinds(part) for way in self._document.ways(below))

    def _is_group(self, part: Json) -> bool:
        """Whether several schemas that hold at once each name keys of this object."""
        members: list[object] = [{"allOf": part[key]} for key in ("anyOf", "oneOf") if key in part]
        members += [*listed(part, "allOf"), *(part[key] for key in ("then", "else") if key in part)]
        members += mapped(part, "dependentSchemas").values()
        members += mapped(part, "dependencies").values()
        members += [self._document.target(part)[1]] if "$ref" in part else []
        own = _names_keys(part) or "unevaluatedProperties" in part
        naming = (any(map(_names_keys, self._document.in_place(each))) for each in members)
        return own + len(members) > 1 and own + sum(naming) > 1

    def _closed_keys(self, schema: object) -> list[str] | None:
        """The only keys that an object of this schema gets, if it is ours to close."""
        parts = self._document.in_place(schema)
        asked = bool(parts) and parts[0].get("unevaluatedProperties") is False
        says = [
            p[key] for p in parts for key in (*_SAYS_WHAT_ELSE, "patternProperties") if key in p
        ]
        if any(each is not False for each in says):
            return None
        if not asked and not (self._closed and any("properties" in part for part in parts)):
            return None
        keys = list(dict.fromkeys(key for part in parts for key in _declared(part)))
        return None if any(number(p, "minProperties", 0) > len(keys) for p in parts) else keys

    def _array(self, part: Json, out: Json, path: str) -> Iterable[str]:
        if number(part, "maxItems", 0) > _MAX_ITEMS >= number(part, "minItems", 0):
            out["maxItems"] = _MAX_ITEMS
        if "contains" in part:
            yield "contains"
        if "unevaluatedItems" in part and not isinstance(part.get("items"), dict | bool):
            if len(self._document.in_place(part)) > 1 or "items" in part:
                yield "unevaluatedItems"
            else:
                out["items"] = self._part(part["unevaluatedItems"], f"{path}/unevaluatedItems")
        if part.get("uniqueItems") is True and number(part, "maxItems", 2) > 1:
            values = self._set_values(part) if self._spells_out else None
            if values and number(part, "minItems", 0) <= len(values):
                out[sets.SET], self.spelled_out = {"values": values, "path": path}, True
            else:
                yield "uniqueItems"

    def _set_values(self, array: Json) -> list[Any] | None:
        """Just the values that an item may be, if they are a few scalars."""
        items = array.get("items")
        values = self._document.values(items)
        rules = {key for part in self._document.in_place(items) for key in part}
        if not values or "prefixItems" in array or rules & logic.UNKNOWN_TO_LLGUIDANCE:
            return None
        if any(isinstance(value, list | dict) for value in values):
            return None
        scalar = logic.ENFORCED - {"$ref", "allOf", "anyOf", "enum"}
        ways = [
            (way.values or (), [{k: p[k] for k in p if k in scalar} for p in way.parts])
            for way in self._document.ways(items)
        ]
        values = [
            value
            for value in values[: 2 * sets.MAX_SET_VALUES]
            if any(
                value in own and not problem_with({"const": value, "allOf": parts})
                for own, parts in ways
            )
        ]
        return values if len(values) <= sets.MAX_SET_VALUES else None

    def _object(self, part: Json, out: Json, path: str, alone: bool) -> Iterable[str]:
        if not isinstance(part.get("properties", {}), dict):
            return
        if tags := self._tags.get(id(part)):
            out["required"] = list(dict.fromkeys([*required(part), *tags]))
        if "unevaluatedProperties" in part and "additionalProperties" not in part:
            rest = part["unevaluatedProperties"]
            if len(self._document.in_place(part)) == 1:
                out["additionalProperties"] = self._part(rest, f"{path}/unevaluatedProperties")
            elif rest is not True and (
                self._closed_keys(part) is None or len(self._document.ways(part)) > 1
            ):
                yield "unevaluatedProperties"
        if mapped(out, "patternProperties") and not _plain_key_patterns(out):
            yield "patternProperties"
        if "propertyNames" in part and not self._key_rule(part, out, path):
            yield "propertyNames"
        declares = "properties" in part or "patternProperties" in part
        says_keys = out.keys() & {"additionalProperties", "const", "enum"}
        if self._closed and alone and declares and not says_keys:
            keys = _declared(part)
            if "patternProperties" in part or number(part, "minProperties", 0) <= len(keys):
                out["properties"] = {key: mapped(out, "properties").get(key, True) for key in keys}
                out["additionalProperties"] = False
        yield from self._key_counts(out, path)

    def _key_rule(self, part: Json, out: Json, path: str) -> bool:
        """Turn `propertyNames` into a list of keys or a pattern, if it can be."""
        names, own = part["propertyNames"], mapped(out, "properties")
        ways = self._document.ways(names)
        rules = {key for each in self._document.in_place(names) for key in each}
        if rules & logic.UNKNOWN_TO_LLGUIDANCE:
            return False
        is_plain = not rules & (logic.ENFORCED - {"type", "$ref"} | {"format"})
        if is_plain and any("string" in way.kinds for way in ways):
            return True
        value = out.get("additionalProperties", not (own and self._closed))
        if patterns := mapped(part, "patternProperties"):  # as pydantic writes a key's pattern
            if len(patterns) > 1 or own or part.get("additionalProperties", False) is not False:
                return False
            ways = self._document.ways({"allOf": [names, {"pattern": next(iter(patterns))}]})
            value = next(iter(mapped(out, "patternProperties").values()), True)
        keys = [key for way in ways for key in way.values or ()]
        open_ways = [way for way in ways if way.values is None and "string" in way.kinds]
        shapes = [key_pattern(way) for way in open_ways]
        if (
            None in shapes
            or (own and shapes)
            or (keys and rules & {"pattern", "minLength", "maxLength"})
        ):
            return False
        if any(type(key) is int for key in keys):  # as pydantic writes an IntEnum
            self.gaps.append(Gap("propertyNames", path, "its numbers are written as strings"))
        out["properties"] = {str(k): own.get(k, value) for k in keys if type(k) in (str, int)}
        out["patternProperties"] = {"|".join(f"(?:{s})" for s in shapes): value} if shapes else {}
        out["additionalProperties"] = False
        return True

    def _key_counts(self, out: Json, path: str) -> Iterable[str]:
        """llguidance counts an object's keys only where none of them is optional, or up to one."""
        needed = set(required(out))
        least = number(out, "minProperties", 0) - len(needed)
        most = number(out, "maxProperties", math.inf) - len(needed)
        optional = [key for key in mapped(out, "properties") if key not in needed]
        is_open = out.get("additionalProperties") is not False or out.get("patternProperties")
        if not optional and is_open and least > 1:
            self.gaps.append(Gap("minProperties", path, "a key that repeats counts each time"))
        if not optional or (least <= 0 and most == math.inf):
            return
        if not is_open and least <= 1 and most in (1, math.inf):
            return
        counts = [key for key in ("minProperties", "maxProperties") if out.pop(key, None)]
        sizes = [size for size in range(len(optional) + 1) if least <= size <= most]
        if not is_open and len(sizes) > len(optional):
            return
        every = (keys for size in sizes for keys in itertools.combinations(optional, size))
        cases = [
            {"required": list(keys), "properties": {k: False for k in optional if k not in keys}}
            for keys in itertools.islice(every, _MAX_LISTED + 1)
        ]
        few = not is_open and 0 < len(cases) <= _MAX_LISTED
        if not few or not self._spell_out(out, lambda: {"anyOf": cases}):
            yield from counts

    def _conditions(self, part: Json, out: Json, path: str, shared: Shared) -> Iterable[str]:
        def lowered(key: str) -> object:
            return self._part(part.get(key, True), f"{path}/{key}", shared)

        def branches() -> Json:
            otherwise = {"allOf": [lowered("else"), logic.opposite(self._document, part["if"])]}
            condition = self._part(part["if"], f"{path}/if", frozenset())
            return {"anyOf": [{"allOf": [lowered("then"), condition]}, otherwise]}

        if "oneOf" in part and not self._one_of(part, out, path, shared):
            yield "oneOf"
        if "not" in part:
            if _allows_anything(self._document, part["not"]):  # as zod writes `undefined`
                add_rules(out, False)
            elif not self._spell_out(out, lambda: logic.opposite(self._document, part["not"])):
                yield "not"
        if "if" in part and not self._spell_out(out, branches):
            yield "if"
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, needs in mapped(part, keyword).items():
                if keyword == "dependentRequired" and not isinstance(needs, list):
                    raise SchemaError(f"the dependentRequired at {path} must map keys to arrays")
                rule = {"required": needs} if isinstance(needs, list) else needs
                present = self._part(rule, f"{path}/{keyword}/{key}", shared)
                either = {"anyOf": [{"properties": {key: False}}, present]}
                if not self._spell_out(out, either.copy):
                    yield keyword

    def _one_of(self, part: Json, out: Json, path: str, shared: Shared) -> bool:
        """Make it an `anyOf` of branches that share no value. False if they may."""
        if not isinstance(branches := part["oneOf"], list):
            raise SchemaError(f"the oneOf at {path} must be a list")
        beside = {key: value for key, value in part.items() if key != "oneOf"}
        ways = [self._document.ways({"allOf": [beside, branch]}) for branch in branches]
        options, exclusive = [], True
        for index, branch in enumerate(branches):
            option = self._part(branch, f"{path}/oneOf/{index}", shared)
            keys = self._closed_keys(branch) if shared is None else None
            written = [self._as_written(way) for way in ways[index]]
            for other, theirs in enumerate(ways):
                pairs = itertools.product(written, theirs)
                if other == index or all(logic.apart(a, b, _keys_of(a, keys)) for a, b in pairs):
                    continue
                option = {"allOf": [option]}
                exclusive = exclusive and self._exclude(option, written, branches[other])
            options.append(option)
        if "anyOf" in out:
            add_rules(out, {"anyOf": options})
        else:
            out["anyOf"] = options
        return exclusive

    def _as_written(self, way: Way) -> Way:
        """`way` with the tags that a reply always has."""
        tags = [tag for part in way.parts for tag in self._tags.get(id(part), ())]
        return Way(self._document, [{"required": tags}, *way.parts])

    def _exclude(self, option: Json, ways: list[Way], other: object) -> bool:
        whole_only = any("fraction" not in way.kinds for way in self._document.ways(other))
        if whole_only and any(
            "fraction" in way.kinds and "string" not in way.kinds for way in ways
        ):
            return False  # nothing says "a number that is not an integer"
        return self._spell_out(option, lambda: logic.opposite(self._document, other))

    def _spell_out(self, out: Json, rule: Callable[[], object]) -> bool:
        if not self._spells_out:
            return False
        try:
            add_rules(out, rule())
        except logic.NoOppositeError:
            return False
        self.spelled_out = True
        return True


def _tags(document: Document) -> dict[int, list[str]]:
    """By the id of a union's member: the keys that tell it from the others.

    pydantic leaves a tag that has a default out of `required`, and yet cannot parse without it.
    """
    tags: dict[int, list[str]] = {}
    for union in document.parts:
        if "oneOf" not in union and "discriminator" not in union:
            continue
        named = mapped(union, "discriminator").get("propertyName")
        found = [
            (part, key)
            for part in document.in_place(union)
            for key, schema in mapped(part, "properties").items()
            if key == named or (isinstance(schema, dict) and "const" in schema)
        ]
        uses = Counter(key for _, key in found)
        for part, key in found:
            if uses[key] > 1:
                tags.setdefault(id(part), []).append(key)
    return tags


def _names_keys(part: Json) -> bool:
    return "properties" in part or "patternProperties" in part or bool(required(part))


def _declared(part: Json) -> list[str]:
    needs = [*mapped(part, "dependentRequired").values(), *mapped(part, "dependencies").values()]
    implied = [key for each in needs for key in required({"required": each})]
    return list(dict.fromkeys([*mapped(part, "properties"), *required(part), *implied]))


def _keys_of(way: Way, closed_keys: list[str] | None) -> list[str] | None:
    """An alternative that declares no properties is not closed, whatever the others do."""
    return closed_keys if any("properties" in part for part in way.parts) else None


def _allows_anything(document: Document, schema: object) -> bool:
    """Also true of zod-to-json-schema's stand-in for "any", whose `type` lists all but objects."""
    ways = document.ways(schema)
    rules = {key for part in document.in_place(schema) for key in part}
    harmless = not rules & (logic.ENFORCED | logic.UNKNOWN_TO_LLGUIDANCE) - {
        "$ref",
        "type",
        "items",
    }
    return harmless and len(ways) == 1 and len(ways[0].kinds) >= (6 if "items" in rules else 7)


def _plain_key_patterns(out: Json) -> bool:
    """Rewrite the patterns of `patternProperties`. If they cannot be, any key is allowed."""
    plain = {}
    for pattern, schema in out["patternProperties"].items():
        patterns = plain_patterns(pattern) or ()
        whole = Way(Document({}), [{"pattern": pattern}])
        plain[patterns[0] if len(patterns) == 1 else key_pattern(whole)] = schema
    if None not in plain and not problem_with({"patternProperties": dict.fromkeys(plain, True)}):
        out["patternProperties"] = plain
        return True
    values = [*out.pop("patternProperties").values(), out.get("additionalProperties", False)]
    out["additionalProperties"] = {"anyOf": values}
    return False
