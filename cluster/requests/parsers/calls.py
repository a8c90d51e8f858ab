"""Reads calls in any `CallFormat`. Text that only looked like the start of one becomes content."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lockstep.cluster.requests.parsers.cursor import Cursor, Reading, drop
from lockstep.cluster.requests.parsers.formats import (
    CallFormat,
    Literals,
    Maybe,
    Parts,
    Slot,
    Spelling,
    Tags,
)
from lockstep.cluster.requests.parsers.literals import read_value
from lockstep.cluster.requests.parsers.output import ParsedOutput
from lockstep.cluster.requests.parsers.tags import read_tags

_NAME = re.compile(r"[\w.:/-]*")


@dataclass(frozen=True)
class ExpectedCalls:
    """The calls that one request's replies may hold."""

    form: CallFormat
    schemas: Mapping[str, Mapping[str, Any]]  # of the tools that may be called, by name
    custom: frozenset[str] = frozenset()  # those whose input is plain text
    enforced: bool = False  # a grammar holds each call that begins, so it can be nothing else
    forced: bool = False  # and the reply can be nothing but calls
    limit: int | None = None
    strict: frozenset[str] = frozenset()  # the tools whose calls a grammar must hold

    @cached_property
    def odd_names(self) -> list[str]:
        """The tools whose names a reader could not tell from what follows, the longest first."""
        return sorted((n for n in self.schemas if not _NAME.fullmatch(n)), key=len, reverse=True)


class CallReader:
    """Parts the text of one answer into content and calls."""

    def __init__(self, cursor: Cursor, out: ParsedOutput, expected: ExpectedCalls) -> None:
        self._cursor = cursor
        self._out = out
        self._expected = expected
        self._form = expected.form
        self._is_named = False  # what has been read of a call so far is just a tool's name
        self._is_bare = False  # the call has no opening, so no grammar holds it
        self._starts = tuple(filter(None, (self._form.opening, self._form.bare_start)))

    def read(self) -> Reading[None]:
        """Read to the end of the text."""
        cursor, out, opening = self._cursor, self._out, self._form.opening
        if self._form.marks_calls:
            while (before := (yield from self._content_until_call())) is not None:
                yield from self._run(before)
            return
        space = yield from cursor.space()
        yield from cursor.take(opening)
        yield from self._run(space)
        space = yield from cursor.space()
        if not out.num_calls or (yield from cursor.peek()):
            out.content(space)
        yield from cursor.rest(out.content)

    def name(self) -> Reading[str]:
        """Read a tool's name."""
        odd = yield from self._cursor.take_any(self._expected.odd_names)
        return odd + (yield from self._cursor.run_of(_NAME))

    def _content_until_call(self) -> Reading[str | None]:
        """The next call's opening, with any whitespace that only sets it apart. None at the end."""
        cursor, out = self._cursor, self._out
        space = yield from cursor.space()
        if not (marker := (yield from cursor.take_any(self._starts))):
            if out.num_calls and not (yield from cursor.peek()):
                return None
            out.content(space)
            # Beside forced calls there can only be a marker that was cut short.
            sink, space = drop if self._expected.forced else out.content, ""
            if not (marker := (yield from cursor.until(self._starts, sink))):
                return None
        self._is_bare = marker == self._form.bare_start
        if self._is_bare:
            cursor.put_back(marker)
            return space
        return space + marker

    def _run(self, before: str) -> Reading[None]:
        """Read the calls after one opening. `before` is what becomes content if there is none."""
        cursor = self._cursor
        cursor.record(before)
        spelling = yield from self._spelling()
        while spelling is not None and (yield from self._call(spelling.call)):
            cursor.record()
            closers = (*spelling.after, self._form.closing)
            if (yield from self._literals(closers)) and any(closers):
                cursor.recorded()
                return
            if not spelling.separator:
                if not any(closers):
                    cursor.recorded()
                    return
                break
            yield from self._literals(spelling.separator)
            yield from cursor.space()
            if not (yield from cursor.peek()):
                cursor.recorded()
                return
        yield from self._give_up(cursor.recorded())

    def _give_up(self, text: str) -> Reading[None]:
        """Under a grammar only a cut can spoil a call, and then its start is no content."""
        expected, out = self._expected, self._out
        # Where nothing marks a call, an answer in JSON starts just as one does.
        begun = self._form.marks_calls or expected.forced or out.num_calls or self._is_named
        if expected.enforced and begun and not self._is_bare:
            yield from self._cursor.rest(drop)
        elif not out.num_calls or text.strip() or (yield from self._goes_on()):
            out.content(text)

    def _goes_on(self) -> Reading[bool]:
        """Whether text comes next, and neither another call nor the end."""
        for start in self._starts if self._form.marks_calls else ():
            if (yield from self._cursor.sees(start)):
                return False
        return bool((yield from self._cursor.peek()))

    def _spelling(self) -> Reading[Spelling | None]:
        for spelling in self._form.spellings:
            if (yield from self._literals(spelling.before)):
                return spelling
        return None

    def _literals(self, parts: Parts) -> Reading[bool]:
        """Read these markers, each after any whitespace. False at the first that is missing."""
        cursor = self._cursor
        for part in parts:
            if isinstance(part, Maybe):
                if (yield from cursor.take(part.marker)) and part.word:
                    yield from cursor.run_of(_NAME)
            elif isinstance(part, str) and part.strip():
                yield from cursor.space()
                if not (yield from cursor.take(part)):
                    return False
        return True

    def _call(self, parts: Parts) -> Reading[bool]:
        """Read one call. If it is False, the cursor's record holds what belongs to no call."""
        cursor = self._cursor
        name = next(iter(self._expected.schemas), "")  # for a call that does not say
        self._is_named = False
        for index, part in enumerate(parts):
            if not isinstance(part, Slot):
                if not (yield from self._literals((part,))):
                    return False
                continue
            yield from cursor.space()
            if part is Slot.OBJECT:
                found = yield from self._object()
            elif part is Slot.ARGUMENTS:
                later = (p for p in parts[index:] if isinstance(p, str) and p.strip())
                found = yield from self._arguments(name, next(later, self._form.closing))
            else:
                name = yield from (self.name() if part is Slot.NAME else self._quoted())
                found = self._is_named = self._may_call(name)
            if not found:
                return False
        return True

    def _may_call(self, name: str) -> bool:
        """Where nothing marks a call, only a tool's own name tells one from an answer."""
        if self._is_bare:
            return name in self._expected.schemas and name not in self._expected.strict
        return bool(name) and (self._form.marks_calls or name in self._expected.schemas)

    def _arguments(self, name: str, closer: str) -> Reading[bool]:
        """Begin the call if its arguments do. From there on, none of it can be content."""
        cursor, out, syntax = self._cursor, self._out, self._form.syntax
        if isinstance(syntax, Tags):
            begins = yield from cursor.sees(syntax.key_opening)
            begins = begins or (yield from cursor.sees(closer))
            schema = self._expected.schemas.get(name, {})
            reading = read_tags(cursor, out.arguments, syntax, schema, closer)
        elif isinstance(syntax, Literals):
            begins = yield from cursor.sees(syntax.brackets[0])
            reading = read_value(cursor, out.arguments, syntax, keyed=True)
        else:
            first = yield from cursor.peek()
            begins = first == "{" or (bool(first) and self._expected.forced)
            reading = cursor.json_value(out.arguments)
        if not begins:
            return False
        cursor.recorded()
        out.begin_call(name)
        whole = yield from reading
        out.end_call(whole)
        cursor.record()
        return whole

    def _object(self) -> Reading[bool]:
        """Arguments stream as they come once the name is known, and wait for it otherwise."""
        cursor, out = self._cursor, self._out
        name, arguments, streamed = "", "", False
        separator = "{"
        while (yield from cursor.take(separator)) and (key := (yield from self._key())) is not None:
            is_arguments = key in ("arguments", "parameters") and not streamed
            self._is_named &= is_arguments
            if is_arguments and name and (yield from cursor.peek()) == "{":
                streamed = True
                yield from self._arguments(name, "")
            elif (value := (yield from self._whole_value())) is None:
                return False
            elif is_arguments:
                arguments = _string(value) if value.startswith('"') else value
            elif key == "name" and not streamed:
                self._is_named = self._may_call(name := _string(value))
                if not self._is_named and not self._form.marks_calls:
                    return False
            yield from cursor.space()
            separator = ","
        if separator == "{" or not (yield from cursor.take("}")):
            cursor.record(rest := cursor.recorded())
            return streamed and not rest.strip()  # a model may forget the last brace
        if name and not streamed:
            out.begin_call(name)
            out.arguments(arguments if arguments and arguments != "null" else "{}")
            out.end_call(whole=True)
        if name:
            cursor.record()
        return bool(name)

    def _key(self) -> Reading[str | None]:
        cursor = self._cursor
        yield from cursor.space()
        if (yield from cursor.peek()) != '"':
            return None
        key = yield from self._whole_value()
        yield from cursor.space()
        if key is None or not (yield from cursor.take(":")):
            return None
        yield from cursor.space()
        return _string(key)

    def _quoted(self) -> Reading[str]:
        return _string((yield from self._whole_value()) or "")

    def _whole_value(self) -> Reading[str | None]:
        pieces: list[str] = []
        return "".join(pieces) if (yield from self._cursor.json_value(pieces.append)) else None


def _string(literal: str) -> str:
    """The value of a JSON string, or "" if it is not one that UTF-8 can encode."""
    if not literal.startswith('"'):
        return ""
    try:
        return str(json.loads(literal, strict=False).encode().decode())
    except ValueError:
        return ""
