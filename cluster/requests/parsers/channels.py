"""Reads a reply that is made of messages, each of which a header sends to its channel."""

import re

from lockstep.cluster.requests.parsers.calls import CallReader, ExpectedCalls
from lockstep.cluster.requests.parsers.cursor import Cursor, Reading, Sink
from lockstep.cluster.requests.parsers.formats import Channels
from lockstep.cluster.requests.parsers.output import ParsedOutput

_WORD = re.compile(r"[\w.-]*")
_MAX_HEADER_PARTS = 16


def read_messages(
    cursor: Cursor,
    out: ParsedOutput,
    channels: Channels,
    calls: ExpectedCalls | None,
    constrained: bool,
) -> Reading[None]:
    """Read to the end of the text or, if `constrained`, to the start of the answer."""
    ends = (channels.end, channels.start, channels.channel)
    reader = CallReader(cursor, out, calls) if calls else None
    begun: set[str] = set()
    while (yield from cursor.peek()):
        cursor.record()
        header = yield from _header(cursor, channels, reader)
        written = cursor.recorded()
        if header is None:  # a header that is cut short holds no text
            if not cursor.cut_short or (yield from cursor.peek()):
                out.content(written)
            yield from _body(cursor, out.content, ends)
            continue
        channel, recipient = header
        if recipient and reader:
            yield from _call(cursor, out, recipient, ends)
        elif recipient:  # no call is expected, so it stays as it was written
            out.content(written)
            yield from _body(cursor, out.content, ends)
        elif channel == channels.thought_channel:
            out.reasoning("\n" * ("thought" in begun))
            begun.add("thought")
            start = cursor.position
            out.thought_spans.append((start, (yield from _body(cursor, out.reasoning, ends))))
        elif constrained:
            return
        else:
            out.content("\n" * ("text" in begun))
            begun.add("text")
            yield from _body(cursor, out.content, ends)


def _header(
    cursor: Cursor, channels: Channels, reader: CallReader | None
) -> Reading[tuple[str, str] | None]:
    """The channel and the tool, which models give in either order. None if this is no header."""
    channel = recipient = ""
    keywords = (channels.start, channels.channel, channels.constrain, channels.recipient)
    for count in range(_MAX_HEADER_PARTS):
        yield from cursor.space()
        if (yield from cursor.take(channels.message)):
            return channel, "" if recipient == channels.role else recipient
        keyword = yield from cursor.take_any(keywords)
        if not keyword and not count:
            break
        if keyword == channels.recipient:
            yield from cursor.take(channels.namespace)
            recipient = yield from (reader.name() if reader else cursor.run_of(_WORD))
        elif keyword == channels.channel:
            channel = yield from cursor.run_of(_WORD)
        elif not (yield from cursor.run_of(_WORD)) and not keyword:  # a role, or a type of content
            break
    return None


def _body(cursor: Cursor, sink: Sink, ends: tuple[str, ...]) -> Reading[int]:
    """Pass on a message's text, and return where it stops. A new header ends it too."""
    marker = yield from cursor.until(ends, sink)
    stop = cursor.position - len(marker)
    if marker != ends[0]:
        cursor.put_back(marker)
    return stop


def _call(cursor: Cursor, out: ParsedOutput, name: str, ends: tuple[str, ...]) -> Reading[None]:
    """A marker inside the strings of JSON arguments is part of them."""
    out.begin_call(name)
    space = yield from cursor.space()
    if (yield from cursor.peek()) == "{":
        out.end_call((yield from cursor.json_value(out.arguments)))
        yield from cursor.space()
        yield from _body(cursor, out.content, ends)
    else:
        out.arguments(space)
        yield from _body(cursor, out.arguments, ends)
        out.end_call(whole=not cursor.cut_short)
