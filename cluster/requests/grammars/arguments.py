"""Lark rules for a tool's arguments, in a syntax other than JSON. This runs in the child process.

Whatever a syntax writes as JSON is left to llguidance. The rest follows the lowered schema's
alternatives, and may allow fewer values than it does. Any rule that it leaves out is named.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from llguidance import regex_to_lark

from lockstep.cluster.requests.grammars.lark import symbol, text_through
from lockstep.cluster.requests.grammars.schemas import sets
from lockstep.cluster.requests.grammars.schemas.document import (
    Document,
    Json,
    SchemaError,
    Way,
    kind_of,
    listed,
    mapped,
)
from lockstep.cluster.requests.grammars.schemas.lowering import Gap
from lockstep.cluster.requests.grammars.schemas.probe import problem_with, problem_with_grammar
from lockstep.cluster.requests.grammars.schemas.strings import whole_patterns
from lockstep.cluster.requests.parsers.formats import Literals, Tags
from lockstep.cluster.requests.parsers.literals import BARE_KEY, WORDS
from lockstep.cluster.requests.parsers.writing import key_pieces, value_pieces

_JOINING = ("$ref", "$defs", "allOf", "anyOf")
_SCALARS = {"string", "boolean", "null"}
_ANY_TEXT = "/(?s:.*)/"


class ArgumentRules:
    """The rules of one tool. Their names begin with `name`, which is the name of the first."""

    def __init__(
        self, name: str, syntax: Tags | Literals, token_ids: Mapping[str, int], options: Json
    ) -> None:
        self.lines: list[str] = []
        self.gaps: list[Gap] = []
        self._name = name
        self._syntax = syntax
        self._ids = token_ids
        self._options = options
        self._definitions: Json = {}
        self._numbers = itertools.count()
        self._values: dict[str, str | None] = {}  # the rule of each schema, by its text
        self._is_raw = isinstance(syntax, Literals) and syntax.raw
        self._ending = syntax.value_closing if isinstance(syntax, Tags) else syntax.quotes[-1]

    def write(self, schema: Json) -> None:
        """Fill `lines` and `gaps`, or raise `SchemaError`."""
        self._definitions = mapped(schema, "$defs")
        ways = [way for way in self._ways(schema) if "object" in way.kinds]
        objects = [found for way in ways if (found := self._object(way, "#"))]
        if not objects:
            raise SchemaError("the model's format can write no arguments that meet the schema")
        self.lines.append(f"{self._name}: {' | '.join(objects)}")

    def _ways(self, schema: object) -> list[Way]:
        return [Way(Document({}), parts) for parts in self._alternatives(schema, ())]

    def _alternatives(self, schema: Any, inside: tuple[str, ...]) -> list[list[Json]]:
        """Each is a list of parts that all hold, and that join no others."""
        if not isinstance(schema, dict):
            return [[]] if schema else []
        own = {key: value for key, value in schema.items() if key not in _JOINING}
        groups = [self._alternatives(each, inside) for each in listed(schema, "allOf")]
        if name := schema.get("$ref", "").rpartition("/")[2]:
            target = name not in inside and self._definitions[name]
            groups.append(self._alternatives(target, (*inside, name)))
        if "anyOf" in schema:
            groups.append([w for each in schema["anyOf"] for w in self._alternatives(each, inside)])
        first = [own] if own else []
        return [[*first, *itertools.chain(*chosen)] for chosen in itertools.product(*groups)]

    def _rule(self, body: str) -> str:
        self.lines.append(f"{(name := self._new_name())}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        self.lines.append(f"{(name := self._new_name().upper())}: {body}")
        return name

    def _new_name(self) -> str:
        return f"{self._name}_{next(self._numbers)}"

    def _symbols(self, pieces: Iterable[str]) -> str:
        return " ".join(symbol(piece, self._ids) for piece in pieces if piece)

    def _object(self, way: Way, path: str) -> str | None:
        """Its declared keys in their order or, if it declares none, any that it allows."""
        if way.values is not None:
            shapes = (self._ways(_closed_to(value)) for value in _met(way, "object"))
            return " | ".join(filter(None, (self._object(w, path) for [w] in shapes))) or None
        for keyword in ("minProperties", "maxProperties"):
            self.gaps += [Gap(keyword, path) for part in way.parts if keyword in part]
        syntax = self._syntax
        opening, closing, comma = '""', '""', ""
        if isinstance(syntax, Literals):
            opening, closing = map(json.dumps, syntax.brackets)
            comma = '","' + ' " "?' * (" " in syntax.comma)
        keys = [
            *dict.fromkeys(k for p in way.parts for k in mapped(p, "properties")) | way.required
        ]
        if not keys:
            one = " | ".join(self._open_members(way, path))
            return f"{opening} " + f"(({one}) ({comma} ({one}))*)? " * bool(one) + closing
        if any("patternProperties" in part for part in way.parts):
            self.gaps.append(Gap("patternProperties", path))
        # From the last key back: what may follow once a member is written, and before any is.
        later = first = closing
        for key in reversed(sorted(keys, key=str.lower) if self._is_raw else keys):
            if (member := self._member(way, key, f"{path}/properties/{key}")) is None:
                if key in way.required:
                    return None
                continue
            optional = key not in way.required
            first = self._rule(f"{member} {later}" + f" | {first}" * optional)
            later = self._rule(f"{comma} {member} {later}" + f" | {later}" * optional)
        return f"{opening} {first}"

    def _member(self, way: Way, key: str, path: str) -> str | None:
        schemas = [
            mapped(part, "properties").get(key, part.get("additionalProperties", True))
            for part in way.parts
        ]
        if isinstance(syntax := self._syntax, Literals):
            written = self._symbols(key_pieces(syntax, key))
        elif syntax.key_closing in key:
            return None
        else:
            written = json.dumps(key)
        return self._joined(written, self._value({"allOf": schemas}, path))

    def _open_members(self, way: Way, path: str) -> Iterator[str]:
        others = [part.get("additionalProperties", True) for part in way.parts]
        patterned = [
            (i, pattern, schema)
            for i, part in enumerate(way.parts)
            for pattern, schema in mapped(part, "patternProperties").items()
        ]
        if len(patterned) > 1:  # a key may match several
            self.gaps.append(Gap("patternProperties", path))
        choices = [
            (self._patterns([{"pattern": pattern}], path), [*others[:i], schema, *others[i + 1 :]])
            for i, pattern, schema in patterned
        ]
        for patterns, schemas in choices or [([], others)]:
            key = self._terminal(" & ".join([_regex(BARE_KEY), r"/[^>]*[^\s>]/", *patterns]))
            value = self._value({"allOf": schemas}, f"{path}/additionalProperties")
            if member := self._joined(key, value):
                yield member

    def _joined(self, key: str, value: str | None) -> str | None:
        if value is None:
            return None
        if isinstance(syntax := self._syntax, Literals):
            return self._rule(f"{key} {json.dumps(syntax.assign)} {value}")
        between = [self._symbols([syntax.key_closing])]
        between += ["SPACE?", self._symbols([syntax.value_opening])] if syntax.value_opening else []
        opening, pad = self._symbols([syntax.key_opening]), self._symbols([syntax.pad])
        return self._rule(f"{opening} {key} {' '.join(between)} {pad} {value} SPACE?")

    def _value(self, schema: object, path: str) -> str | None:
        """A rule for one value, through its closing tag if it has one. None if there is none."""
        if (text := json.dumps(schema)) in self._values:
            return self._values[text]
        self._values[text] = name = self._new_name()
        ways = self._ways(schema)
        if isinstance(self._syntax, Tags):
            options = self._untyped(self._syntax, ways, path)
        else:
            options = [option for way in ways for option in self._typed(self._syntax, way, path)]
        if not options:
            self._values[text] = None
            return None
        self.lines.append(f"{name}: {' | '.join(dict.fromkeys(options))}")
        return name

    def _untyped(self, tags: Tags, ways: list[Way], path: str) -> list[str]:
        """A string has no quotes here, so any text is one, unless the schema says otherwise."""
        strings = [way for way in ways if "string" in way.kinds]
        others = [way for way in ways if way.kinds - _SCALARS]
        has_rules = any(part.keys() != {"type"} for way in others for part in way.parts)
        if has_rules and any(way.values is None for way in strings):
            self.gaps.append(Gap("anyOf", path, "a string may read as a value of another type"))
        options = [found for way in strings if (found := self._raw_string(way, tags.pad, path))]
        if self._free_text_name() in options:
            return [self._free_text_name()]
        ending = self._symbols([tags.pad, tags.value_closing])
        for way in ways:
            options += (f"{each} {ending}" for each in self._as_json(way, {"string"}))
        return options

    def _typed(self, syntax: Literals, way: Way, path: str) -> Iterator[str]:
        if not syntax.raw:
            yield from self._as_json(way, set())
            return
        yield from self._as_json(way, {"string", "array", "object"})
        if "string" in way.kinds and (text := self._raw_string(way, "", path)):
            yield f"{self._symbols([self._ending])} {text}"
        if "object" in way.kinds and (members := self._object(way, path)):
            yield members
        if "array" in way.kinds and way.values is not None:
            yield from (self._symbols(value_pieces(syntax, each)) for each in _met(way, "array"))
        elif "array" in way.kinds and (items := self._array(syntax, way, path)):
            yield items

    def _as_json(self, way: Way, skipped: set[str]) -> Iterator[str]:
        """The values of `way`, but for those of the `skipped` kinds."""
        for value in (*_met(way, "boolean"), *_met(way, "null")):
            yield from (json.dumps(w) for w, meant in WORDS.items() if meant == json.dumps(value))
        kinds = way.kinds - skipped - {"boolean", "null"}
        for kind in sorted(kinds - {"integer"} if "fraction" in kinds else kinds):
            schema = _narrowed(way, "number" if kind == "fraction" else kind)
            if '"$ref"' in json.dumps(schema):
                schema["$defs"] = self._definitions
            if "Unsatisfiable" not in problem_with_grammar(sets.whole_grammar(schema, {})):
                self.gaps += [Gap("uniqueItems", each) for each in sets.sets_out_of_reach(schema)]
                yield sets.inline_grammar(schema, self._options)

    def _array(self, syntax: Literals, way: Way, path: str) -> str | None:
        part: Json = {}
        for each in way.parts:
            for keyword in sets.ARRAY_KEYWORDS & each.keys() - {"type"}:
                if part.setdefault(keyword, each[keyword]) != each[keyword]:
                    self.gaps.append(Gap(keyword, path))
        leading = listed(part, "prefixItems") or listed(part, "items")
        if leading and part.get("minItems", 0) <= len(leading):  # it is held to just these
            part["maxItems"] = min(len(leading), part.get("maxItems", len(leading)))
            part["prefixItems"] = leading[: part["maxItems"]]
        elif leading:
            self.gaps.append(Gap("prefixItems", path))
            part = {"minItems": part["minItems"]}
        found: list[str | None] = []

        def item(schema: object) -> str:
            found.append(self._value(schema, f"{path}/items"))
            return found[-1] or ""

        def literal(value: object) -> str:
            return self._symbols(value_pieces(syntax, value))

        body = sets.array_rule(self._new_name(), part, item, literal, self.lines)
        if body is None or None in found:
            return None if part.get("minItems") else '"[" "]"'
        return body

    def _raw_string(self, way: Way, pad: str, path: str) -> str | None:
        """A string that has no escapes, through the marker that ends it."""
        ending = json.dumps(self._ending)
        if way.values is not None:
            texts = [json.dumps(each) for each in _met(way, "string") if self._ending not in each]
            if not texts:
                return None
            body = " | ".join(texts)
        elif patterns := self._patterns(way.parts, path):
            body = " & ".join([*patterns, f"~({_ANY_TEXT} {ending} {_ANY_TEXT})"])
        else:
            lines = text_through(self._free_text_name(), self._ending, self._ids)
            self.lines += [] if lines[0] in self.lines else lines
            return self._free_text_name()
        # The lexer never steps back, so what ends the text must be part of its terminal.
        if self._ending in self._ids:
            text = self._terminal(f"({body}) {json.dumps(pad) if pad else ''}")
            return f"{text} {self._symbols([self._ending])}"
        return self._terminal(f"({body}) {json.dumps(pad + self._ending)}")

    def _free_text_name(self) -> str:
        return f"{self._name}_text"

    def _patterns(self, parts: list[Json], path: str) -> list[str]:
        """The terminals that a string of these parts must all match."""
        found = []
        for keyword, pattern in whole_patterns(parts):
            if problem_with_grammar(f"start: {(terminal := _regex(pattern))}"):
                self.gaps.append(Gap(keyword, path))
            else:
                found.append(terminal)
        return found


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _met(way: Way, kind: str) -> list[Any]:
    """The listed values of one kind that meet all of the rules beside their list."""
    values = [None, False, True] if way.values is None else way.values
    values = [value for value in values if kind_of(value) == kind and kind in way.kinds]
    has_rules = any(part.keys() - {"type", "enum", "const"} for part in way.parts)
    if not has_rules or kind in ("boolean", "null"):
        return values
    return [value for value in values if not problem_with({"const": value, "allOf": way.parts})]


def _narrowed(way: Way, kind: str) -> Json:
    parts = [{key: value for key, value in p.items() if key != "type"} for p in way.parts]
    first, *others = [part for part in parts if part] or [{}]
    return {**first, "type": kind, **({"allOf": others} if others else {})}


def _closed_to(value: Json) -> Json:
    members = {key: {"const": each} for key, each in value.items()}
    return {"properties": members, "required": [*value], "additionalProperties": False}
