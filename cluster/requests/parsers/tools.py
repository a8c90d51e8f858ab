"""The tool-call formats. Text that only looked like the start of a call becomes content."""

import json
import re
from collections.abc import Callable, Container
from typing import NamedTuple

from lockstep.cluster.requests.parsers.output import ParsedOutput
from lockstep.cluster.requests.parsers.reader import Reader, Reading

CallParser = Callable[[Reader, ParsedOutput, tuple[str, ...]], Reading[None]]

_HERMES_OPEN, _HERMES_CLOSE = "<tool_call>", "</tool_call>"
_LLAMA_OPEN = "<|python_tag|>"
_MISTRAL_OPEN, _MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"
_NAME = re.compile(r"[\w.-]*")


def hermes(reader: Reader, out: ParsedOutput, _names: tuple[str, ...]) -> Reading[None]:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, anywhere in the text."""
    while opening := (yield from _content_until(reader, out, _HERMES_OPEN)):
        if (yield from _call_or_content(reader, out, opening)):
            yield from reader.space()
            yield from reader.take(_HERMES_CLOSE)


def llama3_json(reader: Reader, out: ParsedOutput, names: tuple[str, ...]) -> Reading[None]:
    """`{"name": ..., "parameters": {...}}` at the start, several parted by semicolons."""
    space = yield from reader.space()
    yield from reader.take(_LLAMA_OPEN)
    # Nothing marks a call, so only a tool's own name tells one from an answer in JSON.
    while (yield from _call_or_content(reader, out, space, names)):
        space = yield from reader.space()
        if (yield from reader.take(";")):
            space = yield from reader.space()
        if not (yield from reader.peek()):
            return
    yield from reader.rest(out.content)


def mistral(reader: Reader, out: ParsedOutput, _names: tuple[str, ...]) -> Reading[None]:
    """`[TOOL_CALLS]` and a JSON list of calls, or the newer `[TOOL_CALLS]name[ARGS]{...}`."""
    while opening := (yield from _content_until(reader, out, _MISTRAL_OPEN)):
        opening += yield from reader.space()
        if (yield from reader.take("[")):
            yield from _call_list(reader, out, opening + "[")
            continue
        reader.record()
        name = yield from reader.run_of(_NAME)
        yield from reader.take(_MISTRAL_ARGUMENTS)
        yield from reader.space()
        opening += reader.recorded()
        if name and (yield from reader.peek()) == "{":
            out.begin_call(name)
            yield from reader.json_value(out.arguments)
        else:
            out.content(opening)


def required_calls(reader: Reader, out: ParsedOutput, _names: tuple[str, ...]) -> Reading[None]:
    """The JSON list of calls that the grammar of tool_choice="required" forces."""
    if (yield from reader.take("[")):
        yield from _call_list(reader, out, "[")
    yield from reader.rest(out.content)


def named_call(reader: Reader, out: ParsedOutput, names: tuple[str, ...]) -> Reading[None]:
    """The bare arguments that the grammar of a named tool forces."""
    if (yield from reader.peek()):
        out.begin_call(names[0])
        yield from reader.rest(out.arguments)


def no_calls(reader: Reader, out: ParsedOutput, _names: tuple[str, ...]) -> Reading[None]:
    """Everything is content."""
    yield from reader.rest(out.content)


class ToolFormat(NamedTuple):
    """A parser, and the special tokens that it must be shown."""

    parse: CallParser
    markers: tuple[str, ...] = ()


TOOL_FORMATS = {
    "hermes": ToolFormat(hermes, (_HERMES_OPEN, _HERMES_CLOSE)),
    "llama3_json": ToolFormat(llama3_json, (_LLAMA_OPEN,)),
    "mistral": ToolFormat(mistral, (_MISTRAL_OPEN, _MISTRAL_ARGUMENTS)),
}


def _content_until(reader: Reader, out: ParsedOutput, marker: str) -> Reading[str]:
    """The next marker, or "". Whitespace that only sets calls apart goes with it, as no content."""
    space = yield from reader.space()
    if (yield from reader.take(marker)):
        return space + marker
    if out.num_calls and not (yield from reader.peek()):
        return ""
    out.content(space)
    return marker if (yield from reader.until(marker, out.content)) else ""


def _call_list(reader: Reader, out: ParsedOutput, opening: str) -> Reading[None]:
    while (yield from _call_or_content(reader, out, opening)):
        yield from reader.space()
        if not (yield from reader.take(",")):
            yield from reader.take("]")
            return
        opening = ","


def _call_or_content(
    reader: Reader, out: ParsedOutput, opening: str, names: Container[str] | None = None
) -> Reading[bool]:
    """Read one call. If it is none, `opening` and what was read become content."""
    reader.record()
    is_call = yield from _call_object(reader, out, names)
    text = reader.recorded()
    if not is_call:
        out.content(opening + text)
    return is_call


def _call_object(reader: Reader, out: ParsedOutput, names: Container[str] | None) -> Reading[bool]:
    """Arguments stream as they come once the name is known, and wait for it otherwise."""
    name, arguments, streamed = None, None, False
    yield from reader.space()
    separator = "{"
    while (yield from reader.take(separator)) and (key := (yield from _key(reader))) is not None:
        is_arguments = key in ("arguments", "parameters") and not streamed
        if is_arguments and name and (yield from reader.peek()) == "{":
            out.begin_call(name)
            streamed = True
            yield from reader.json_value(out.arguments)
        elif (value := (yield from _whole_value(reader))) is None:
            return streamed
        elif is_arguments:
            arguments = _string(value) if value.startswith('"') else value
        elif key == "name" and not streamed:
            name = _string(value)
            if names is not None and name not in names:
                return False
        yield from reader.space()
        separator = ","
    closed = separator == "," and (yield from reader.take("}"))
    if closed and name and not streamed:
        out.begin_call(name)
        out.arguments(arguments if arguments and arguments != "null" else "{}")
        return True
    return streamed


def _key(reader: Reader) -> Reading[str | None]:
    yield from reader.space()
    if (yield from reader.peek()) != '"':
        return None
    key = yield from _whole_value(reader)
    yield from reader.space()
    if key is None or not (yield from reader.take(":")):
        return None
    yield from reader.space()
    return _string(key)


def _whole_value(reader: Reader) -> Reading[str | None]:
    pieces: list[str] = []
    return "".join(pieces) if (yield from reader.json_value(pieces.append)) else None


def _string(literal: str) -> str | None:
    """The value of a JSON string, or None if it is not one that UTF-8 can encode."""
    if not literal.startswith('"'):
        return None
    try:
        return str(json.loads(literal, strict=False).encode().decode())
    except ValueError:
        return None
