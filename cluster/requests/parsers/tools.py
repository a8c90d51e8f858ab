"""The tool-call formats. Text that only looked like the start of a call becomes content."""

import json
import re
from collections.abc import Callable, Container
from typing import NamedTuple

from lockstep.cluster.requests.parsers.cursor import Cursor, Reading
from lockstep.cluster.requests.parsers.output import ParsedOutput

CallParser = Callable[[Cursor, ParsedOutput, tuple[str, ...]], Reading[None]]

_HERMES_OPEN, _HERMES_CLOSE = "<tool_call>", "</tool_call>"
_LLAMA_OPEN = "<|python_tag|>"
_MISTRAL_OPEN, _MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"
_CALL_START = re.compile(r'\s*\{\s*"name"\s*:\s*("[^"]*")\s*(?:,\s*(?:"\w*"?\s*:?\s*)?)?')
_NAME = re.compile(r"[\w.-]*")


def hermes(cursor: Cursor, out: ParsedOutput, _names: tuple[str, ...]) -> Reading[None]:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, anywhere in the text."""
    while opening := (yield from _content_until(cursor, out, _HERMES_OPEN)):
        if (yield from _call_or_content(cursor, out, opening)):
            yield from cursor.space()
            if not (yield from cursor.take(_HERMES_CLOSE)) and out.calls_enforced:
                yield from cursor.rest(_drop)


def llama3_json(cursor: Cursor, out: ParsedOutput, names: tuple[str, ...]) -> Reading[None]:
    """`{"name": ..., "parameters": {...}}` at the start, several parted by semicolons."""
    space = yield from cursor.space()
    yield from cursor.take(_LLAMA_OPEN)
    # Nothing marks a call, so only a tool's own name tells one from an answer in JSON.
    while (yield from _call_or_content(cursor, out, space, names)):
        space = yield from cursor.space()
        if (yield from cursor.take(";")):
            space = yield from cursor.space()
        if not (yield from cursor.peek()):
            return
    yield from cursor.rest(out.content)


def mistral(cursor: Cursor, out: ParsedOutput, _names: tuple[str, ...]) -> Reading[None]:
    """`[TOOL_CALLS]` and a JSON list of calls, or the newer `[TOOL_CALLS]name[ARGS]{...}`."""
    while opening := (yield from _content_until(cursor, out, _MISTRAL_OPEN)):
        opening += yield from cursor.space()
        if (yield from cursor.take("[")):
            yield from _call_list(cursor, out, opening + "[")
            continue
        cursor.record()
        name = yield from cursor.run_of(_NAME)
        yield from cursor.take(_MISTRAL_ARGUMENTS)
        yield from cursor.space()
        opening += cursor.recorded()
        if name and (yield from cursor.peek()) == "{":
            out.begin_call(name)
            yield from cursor.json_value(out.arguments)
        elif out.calls_enforced:
            yield from cursor.rest(_drop)
        else:
            out.content(opening)


def required_calls(cursor: Cursor, out: ParsedOutput, _names: tuple[str, ...]) -> Reading[None]:
    """The JSON list of calls that the grammar of tool_choice="required" forces."""
    if (yield from cursor.take("[")):
        yield from _call_list(cursor, out, "[")
    yield from cursor.rest(out.content)


def named_call(cursor: Cursor, out: ParsedOutput, names: tuple[str, ...]) -> Reading[None]:
    """The bare arguments that the grammar of a named tool forces."""
    if (yield from cursor.peek()):
        out.begin_call(names[0])
        yield from cursor.rest(out.arguments)


def no_calls(cursor: Cursor, out: ParsedOutput, _names: tuple[str, ...]) -> Reading[None]:
    """Everything is content."""
    yield from cursor.rest(out.content)


class ToolFormat(NamedTuple):
    """All that is known of one way to write calls: how to read them, and how to enforce them."""

    parse: CallParser
    markers: tuple[str, ...] = ()  # special tokens that the parser must see; the first opens a call
    marks_calls: bool = False  # whether every call has that opening, and so may come anywhere
    # Lark, for what follows the opening. `call` is a JSON object of a name and arguments, and
    # `bare_call` a name, perhaps the second marker, and arguments. `{1}` is the second marker, and
    # `{more}` is any further `call`s, each after `separator`.
    grammar: str = ""
    separator: str = ""
    arguments_key: str = "arguments"


TOOL_FORMATS = {
    "hermes": ToolFormat(
        hermes, (_HERMES_OPEN, _HERMES_CLOSE), marks_calls=True, grammar="SPACE? call SPACE? {1}"
    ),
    "llama3_json": ToolFormat(
        llama3_json,
        (_LLAMA_OPEN,),
        grammar="call {more}",
        separator='";" " "?',
        arguments_key="parameters",
    ),
    "mistral": ToolFormat(
        mistral,
        (_MISTRAL_OPEN, _MISTRAL_ARGUMENTS),
        marks_calls=True,
        grammar='SPACE? "[" call {more} "]" | bare_call',
        separator='"," " "?',
    ),
}


def _drop(_text: str) -> None:
    """Takes the start of a call that was cut short."""


def _content_until(cursor: Cursor, out: ParsedOutput, marker: str) -> Reading[str]:
    """The next marker, or "". Whitespace that only sets calls apart goes with it, as no content."""
    space = yield from cursor.space()
    if (yield from cursor.take(marker)):
        return space + marker
    if out.num_calls and not (yield from cursor.peek()):
        return ""
    out.content(space)
    return (yield from cursor.until((marker,), out.content))


def _call_list(cursor: Cursor, out: ParsedOutput, opening: str) -> Reading[None]:
    while (yield from _call_or_content(cursor, out, opening)):
        yield from cursor.space()
        if not (yield from cursor.take(",")):
            yield from cursor.take("]")
            return
        opening = ","


def _call_or_content(
    cursor: Cursor, out: ParsedOutput, opening: str, names: Container[str] | None = None
) -> Reading[bool]:
    """Read one call. If it is none, `opening` and what was read become content."""
    cursor.record()
    is_call = yield from _call_object(cursor, out, names)
    text = cursor.recorded()
    if is_call:
        return True
    # Where nothing marks a call, an answer in JSON starts just as one does.
    begun = names is None or out.num_calls or _cut_call(text) in names
    if out.calls_enforced and begun and (names is None or text.lstrip().startswith("{")):
        yield from cursor.rest(_drop)
    else:
        out.content(opening + text)
    return False


def _cut_call(text: str) -> str | None:
    """The name in an object that ends before its second value."""
    found = _CALL_START.fullmatch(text)
    return _string(found[1]) if found else None


def _call_object(cursor: Cursor, out: ParsedOutput, names: Container[str] | None) -> Reading[bool]:
    """Arguments stream as they come once the name is known, and wait for it otherwise."""
    name, arguments, streamed = None, None, False
    yield from cursor.space()
    separator = "{"
    while (yield from cursor.take(separator)) and (key := (yield from _key(cursor))) is not None:
        is_arguments = key in ("arguments", "parameters") and not streamed
        if is_arguments and name and (yield from cursor.peek()) == "{":
            out.begin_call(name)
            streamed = True
            yield from cursor.json_value(out.arguments)
        elif (value := (yield from _whole_value(cursor))) is None:
            return streamed
        elif is_arguments:
            arguments = _string(value) if value.startswith('"') else value
        elif key == "name" and not streamed:
            name = _string(value)
            if names is not None and name not in names:
                return False
        yield from cursor.space()
        separator = ","
    closed = separator == "," and (yield from cursor.take("}"))
    if closed and name and not streamed:
        out.begin_call(name)
        out.arguments(arguments if arguments and arguments != "null" else "{}")
        return True
    return streamed


def _key(cursor: Cursor) -> Reading[str | None]:
    yield from cursor.space()
    if (yield from cursor.peek()) != '"':
        return None
    key = yield from _whole_value(cursor)
    yield from cursor.space()
    if key is None or not (yield from cursor.take(":")):
        return None
    yield from cursor.space()
    return _string(key)


def _whole_value(cursor: Cursor) -> Reading[str | None]:
    pieces: list[str] = []
    return "".join(pieces) if (yield from cursor.json_value(pieces.append)) else None


def _string(literal: str) -> str | None:
    """The value of a JSON string, or None if it is not one that UTF-8 can encode."""
    if not literal.startswith('"'):
        return None
    try:
        return str(json.loads(literal, strict=False).encode().decode())
    except ValueError:
        return None
