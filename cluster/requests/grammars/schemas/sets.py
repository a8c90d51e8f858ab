"""A lowered schema as a grammar, in Lark wherever it leads to a set of listed values.

llguidance's JSON schemas cannot keep items distinct, but its Lark rules can, with one bit for each
value. Lowering marks such an array with `SET`. The parts around it are written here as rules too,
and every other part is left to llguidance.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import regex_to_lark

from lockstep.cluster.requests.grammars.schemas.document import Json, listed, mapped, required

SET = "x-set"  # its value has the set's "values", and the "path" at which the sender wrote it
MAX_SET_VALUES = 64
_NEVER = (False, {"allOf": [False]})
_OBJECT = {"type", "properties", "required", "additionalProperties", "patternProperties"}
ARRAY_KEYWORDS = {"type", "items", "prefixItems", "minItems", "maxItems", SET}


def whole_grammar(schema: Json, options: Json) -> str:
    """The serialized grammar. `options` are llguidance's, for JSON."""
    lark = _Rules(schema, options).lark()
    only = {"lark_grammar": lark} if lark else {"json_schema": {**schema, "x-guidance": options}}
    return json.dumps({"grammars": [only]}, ensure_ascii=False)


def inline_grammar(schema: Json, options: Json) -> str:
    """The same, as one symbol of a Lark rule."""
    lark = _Rules(schema, options).lark()
    return f"%lark {{\n{lark}\n}}" if lark else _inline(schema, options)


def sets_out_of_reach(schema: Json) -> list[str]:
    """The paths of the sets that lie inside a part which is left to llguidance."""
    rules = _Rules(schema, {})
    rules.lark()
    return rules.missed


def array_rule(
    name: str,
    part: Json,
    item_rule: Callable[[object], str],
    literal: Callable[[object], str],
    lines: list[str],
) -> str | None:
    """The body of a rule for the array `part`, if Lark can hold it. Further rules go to `lines`."""
    least, most = part.get("minItems", 0), part.get("maxItems")
    if type(least) is not int or type(most) not in (int, type(None)) or most == 0:
        return None
    if fixed := listed(part, "prefixItems") or listed(part, "items"):
        members = ' "," '.join(map(item_rule, fixed)) if most == len(fixed) >= least else ""
        return members and f'"[" {members} "]"'
    if SET in part:
        values = part[SET]["values"]
        room = f"not(is_ones([0:{len(values)}]))"
        if most is not None and most < len(values):
            room = f"bit_count_lt(_, {most})"
        each = (
            f"{literal(value)} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, value in enumerate(values)
        )
        lines += [
            f"{name}_next::_ : " + "\n | ".join(each),
            f'{name}_rest::_ : "," {name}_next::_ %if {room}',
            f' | "]" %if bit_count_ge(_, {least})',
        ]
        filled = f"{name}_next::0x0"
    else:
        item, more = item_rule(part.get("items", True)), "" if most is None else most - 1
        filled = item + f' ("," {item}){{{max(least - 1, 0)},{more}}}' * (most != 1) + ' "]"'
    return f'"[" {filled}' + ' | "[" "]"' * (least == 0)


class _Rules:
    def __init__(self, root: Json, options: Json) -> None:
        self.missed: list[str] = []
        self._root = {key: value for key, value in root.items() if key != "$defs"}
        self._definitions = mapped(root, "$defs")
        self._options = options
        self._lines: list[str] = []
        self._names: dict[int, str] = {}
        self._waiting: list[tuple[str, Any]] = []

    def lark(self) -> str | None:
        """None if the schema has no set."""
        if not any(SET in part for part in self._reached(self._root)[0]):
            return None
        self._waiting.append(("start", self._root))
        while self._waiting:
            name, part = self._waiting.pop()
            self._lines.append(f"{name}: {self._body(name, part)}")
        if space := self._options.get("whitespace_pattern"):
            self._lines += [
                '%llguidance {"ignore_once": true}',
                f"%ignore /{regex_to_lark(space, '')}/",
            ]
        return "\n".join(self._lines)

    def _rule(self, part: object) -> str:
        if id(part) not in self._names:
            self._names[id(part)] = f"part_{len(self._names)}"
            self._waiting.append((self._names[id(part)], part))
        return self._names[id(part)]

    def _body(self, name: str, part: Any) -> str:
        parts, definitions = self._reached(part)
        paths = [each[SET]["path"] for each in parts if SET in each]
        if paths and (body := self._around_sets(name, part)):
            return body
        self.missed += paths
        return _inline({"allOf": [part], "$defs": definitions}, self._options)

    def _around_sets(self, name: str, part: Json) -> str | None:
        if part.keys() == {"$ref"}:
            return self._rule(self._definitions[part["$ref"].rpartition("/")[2]])
        if part.keys() == {"anyOf"} or (part.keys() == {"allOf"} and len(part["allOf"]) == 1):
            [options] = part.values()
            return " | ".join(self._rule(each) for each in options if each not in _NEVER)
        if part.get("type") == "object" and part.keys() <= _OBJECT:
            return self._object(name, part)
        if part.get("type") == "array" and part.keys() <= ARRAY_KEYWORDS:
            return array_rule(name, part, self._rule, _literal, self._lines)
        return None

    def _object(self, name: str, part: Json) -> str | None:
        own = {k: each for k, each in mapped(part, "properties").items() if each not in _NEVER}
        others = [({"pattern": p}, each) for p, each in mapped(part, "patternProperties").items()]
        if part.get("additionalProperties", False) is not False:
            others.append(({}, part["additionalProperties"]))
        if len(others) + bool(own) > 1 or not own.keys() >= set(required(part)):
            return None
        for keys, value in others:
            member = f'{_inline({"type": "string", **keys}, self._options)} ":" {self._rule(value)}'
            self._lines.append(f"{name}_member: {member}")
            return f'"{{" ({name}_member ("," {name}_member)*)? "}}"'
        # Each member has a rule for when it would be the first written, and one for when not.
        for index, (key, value) in enumerate(own.items()):
            later = f"{name}_later_{index + 1}"
            member = f'{_literal(key)} ":" {self._rule(value)} {later}'
            optional = key not in required(part)
            self._lines += [
                f"{name}_first_{index}: {member}" + f" | {name}_first_{index + 1}" * optional,
                f'{name}_later_{index}: "," {member}' + f" | {later}" * optional,
            ]
        self._lines += [f'{name}_{place}_{len(own)}: "}}"' for place in ("first", "later")]
        return f'"{{" {name}_first_0'

    def _reached(self, schema: object) -> tuple[list[Json], Json]:
        """Every part under `schema`, and the definitions that hold some of them."""
        parts, definitions, unseen = [], {}, [schema]
        while unseen:
            if isinstance(part := unseen.pop(), dict):
                parts.append(part)
                unseen += _children(part)
                if (name := part.get("$ref", "").rpartition("/")[2]) and name not in definitions:
                    definitions[name] = self._definitions[name]
                    unseen.append(definitions[name])
        return parts, definitions


def _children(part: Json) -> Iterator[object]:
    for key in ("allOf", "anyOf", "prefixItems", "items"):
        yield from listed(part, key)
    for key in ("properties", "patternProperties"):
        yield from mapped(part, key).values()
    yield from (part.get(key) for key in ("items", "additionalItems", "additionalProperties"))


def _literal(value: object) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False))


def _inline(schema: Json, options: Json) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)
