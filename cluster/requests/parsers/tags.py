"""Arguments that are written between tags, as JSON, with the types of the tool's schema."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from lockstep.cluster.requests.parsers.cursor import Cursor, Reading, Sink, read_whole
from lockstep.cluster.requests.parsers.formats import PYTHON, Tags
from lockstep.cluster.requests.parsers.literals import WORDS, escaping, read_value

_TYPES: dict[type, str] = {type(None): "null", bool: "boolean", int: "integer", float: "number"}
_TYPES |= {str: "string", list: "array", dict: "object"}
_ANY = frozenset(_TYPES.values())
# A schema is read on the event loop, so only so much of it is. The rest allows any type.
_MAX_PARTS, _MAX_DEPTH, _MAX_VALUES = 256, 16, 256


def read_tags(
    cursor: Cursor, sink: Sink, tags: Tags, schema: Mapping[str, Any], closer: str
) -> Reading[bool]:
    """Pass the arguments to `sink`, up to `closer`. False if they are malformed or cut short."""
    sink("{")
    comma = ""
    while (yield from cursor.take(tags.key_opening)):
        pieces: list[str] = []
        closed = yield from cursor.until((tags.key_closing,), pieces.append)
        key = "".join(pieces)
        sink(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        if not closed:
            return False
        if tags.value_opening:
            yield from cursor.space()
            yield from cursor.take(tags.value_opening)
        if not (yield from _value(cursor, sink, tags, _Types(schema).of_member(key), closer)):
            return False
        comma = ", "
    # Where a reply is cut between two arguments, those so far must not pass for a whole call.
    whole = (yield from cursor.sees(closer)) or not cursor.cut_short
    sink("}" * whole)
    return whole


def _value(
    cursor: Cursor, sink: Sink, tags: Tags, types: frozenset[str], closer: str
) -> Reading[bool]:
    """A string streams. Any other value waits for its end, which tells what it is."""
    if types == {"string"}:
        sink('"')
        closed = yield from _text(cursor, escaping(sink), tags, closer)
        sink('"' * closed)
    else:
        pieces: list[str] = []
        closed = yield from _text(cursor, pieces.append, tags, closer)
        sink(_typed("".join(pieces), types))
    return closed


def _text(cursor: Cursor, sink: Sink, tags: Tags, closer: str) -> Reading[bool]:
    """Nothing is escaped, so a closing tag counts only before a key or the end of the call."""
    yield from cursor.take(tags.pad)
    closings = (tags.pad + tags.value_closing, tags.value_closing)
    while closing := (yield from cursor.until(closings, sink)):
        space = yield from cursor.space()
        for following in (tags.key_opening, closer):
            if (yield from cursor.sees(following)):
                return True
        if not (yield from cursor.peek()):
            return True
        sink(closing + space)
    return False


def _typed(text: str, types: frozenset[str]) -> str:
    """The JSON of a value that was written with no quotes around a string."""
    bare, may_be_text = text.strip(), "string" in types
    candidates = [WORDS.get(bare, bare)]
    if not may_be_text:
        candidates += [WORDS.get(bare.lower(), ""), _from_python(bare)]
    for candidate in candidates:
        try:
            kind = _TYPES[type(json.loads(candidate, parse_constant=_refuse))]
        except (ValueError, RecursionError):
            continue
        if not may_be_text or (kind != "string" and kind in types):
            return candidate
    return json.dumps(text, ensure_ascii=False)


def _from_python(text: str) -> str:
    """The JSON of a list or a dict as Python prints it, or "" for any other text."""
    pieces: list[str] = []

    def read(cursor: Cursor) -> Reading[bool]:
        whole = yield from read_value(cursor, pieces.append, PYTHON)
        return whole and not (yield from cursor.peek())

    return "".join(pieces) if text.startswith(("[", "{")) and read_whole(text, read) else ""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


class _Types:
    """One look into a tool's schema, which may be malformed."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._parts_left = _MAX_PARTS

    def of_member(self, key: str) -> frozenset[str]:
        """The types that the argument `key` may have."""
        return self._of(self._root, key, _MAX_DEPTH) or _ANY

    def _of(self, part: object, key: str | None, depth: int) -> frozenset[str]:
        """The types of a value of `part`, or of its member `key`."""
        self._parts_left -= 1
        if not isinstance(part, Mapping) or not depth or self._parts_left < 0:
            return _ANY
        if key is None:
            types = _own_types(part)
        else:
            own = part.get("properties")
            member = own.get(key) if isinstance(own, dict) else None
            types = self._of(member or part.get("additionalProperties"), None, depth - 1)
        for each in (self._target(part.get("$ref")), *_listed(part, "allOf")):
            types &= self._of(each, key, depth - 1)
        for keyword in ("anyOf", "oneOf"):
            options = [self._of(each, key, depth - 1) for each in _listed(part, keyword)]
            if key is not None:  # a branch that does not know the key says nothing of it
                options = [each for each in options if each != _ANY]
            types &= frozenset().union(*options) if options else _ANY
        return types

    def _target(self, reference: object) -> object:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        part: object = self._root
        for step in reference.split("/", _MAX_DEPTH)[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            part = part.get(name) if isinstance(part, Mapping) else None
        return part


def _own_types(part: Mapping[str, Any]) -> frozenset[str]:
    values = [part["const"]] if "const" in part else _listed(part, "enum")
    names = [_TYPES[type(value)] for value in values] or _listed(part, "type") or [part.get("type")]
    types = _ANY.intersection(name for name in names if isinstance(name, str))
    return types | {"integer"} if "number" in types else types or _ANY


def _listed(part: Mapping[str, Any], key: str) -> list[Any]:
    return value[:_MAX_VALUES] if isinstance(value := part.get(key), list) else []
