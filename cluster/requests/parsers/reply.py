"""One choice's parser: the model's thinking first, then its content and tool calls."""

import re
from dataclasses import dataclass
from typing import Literal

from lockstep.cluster.requests.parsers.cursor import Cursor, Reading
from lockstep.cluster.requests.parsers.output import ParsedOutput
from lockstep.cluster.requests.parsers.tools import ToolFormat, no_calls

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
THINK_GAP = "\n\n"  # what these models write between a thought and the answer
# In a thought, an opening marker is only spoken of if this or the second marker comes next. No call
# starts so. The pattern means the same to Python and to llguidance.
MENTION = r" ?[^\x00-\x20A-Za-z0-9_{\[<]| [A-Za-z0-9_]"

# "open": the reply starts inside a thought. "tagged": only if it starts with the opening tag.
Thinking = Literal["open", "tagged", "off"]


def thinking_after(prompt: str, reasoning_parser: str | None) -> Thinking:
    """How a reply to this prompt starts. Templates open or close the thought themselves."""
    tail = prompt[-64:].rstrip()
    if reasoning_parser is None or tail.endswith(THINK_CLOSE):
        return "off"
    return "open" if reasoning_parser == "deepseek_r1" or tail.endswith(THINK_OPEN) else "tagged"


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What to look for in the choices of one request."""

    thinking: Thinking = "off"
    tools: ToolFormat = ToolFormat(no_calls)
    tool_names: tuple[str, ...] = ()
    constrained: bool = False  # a grammar wrote the gap, and the answer must match without it
    calls_enforced: bool = False  # a grammar holds each call that begins
    max_calls: int | None = None
    short_ids: bool = False
    reason_after_calls: str = "tool_calls"

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens that must reach the parser even under `skip_special_tokens`."""
        return self.tools.markers + (() if self.thinking == "off" else (THINK_OPEN, THINK_CLOSE))


class ReplyParser:
    """Feed it text, and take the pieces from `output`."""

    def __init__(self, form: ReplyFormat) -> None:
        self.output = ParsedOutput(form.max_calls, form.short_ids, form.calls_enforced)
        self._cursor = Cursor()
        self._steps = _parse(self._cursor, self.output, form)

    def feed(self, text: str, last: bool = False) -> None:
        self._cursor.feed(text)
        self._cursor.ended = last
        next(self._steps, None)


def _parse(cursor: Cursor, out: ParsedOutput, form: ReplyFormat) -> Reading[None]:
    if form.thinking != "off":
        space = yield from cursor.space()
        tagged = yield from cursor.take(THINK_OPEN)
        if not tagged:
            cursor.put_back(space)
        if tagged or form.thinking == "open":
            yield from _thought(cursor, out, form)
    parse = form.tools.parse
    if form.constrained and form.tools.marks_calls:  # a marker inside the answer is its own text
        if (yield from cursor.take(form.tools.markers[0])):
            cursor.put_back(form.tools.markers[0])
        else:
            parse = no_calls
    yield from parse(cursor, out, form.tool_names)


def _thought(cursor: Cursor, out: ParsedOutput, form: ReplyFormat) -> Reading[None]:
    """Read through the closing tag or, in a thought that never gets one, up to the first call."""
    openings = form.tools.markers[:1] if form.tools.marks_calls else ()
    marker = yield from cursor.until((THINK_CLOSE, *openings), out.reasoning)
    while marker in openings and form.calls_enforced and (yield from _is_mention(cursor, form)):
        out.reasoning(marker)
        marker = yield from cursor.until((THINK_CLOSE, *openings), out.reasoning)
    if marker == THINK_CLOSE and form.constrained:
        yield from cursor.take(THINK_GAP)
    elif marker in openings and form.constrained:  # the grammar allows only a call here
        cursor.put_back(marker)
    elif marker in openings:
        pieces = [marker]
        closed = yield from cursor.until((THINK_CLOSE,), pieces.append)
        text = "".join(pieces)
        if closed or not _has_call(text, form):
            out.reasoning(text)
        else:
            cursor.put_back(text)


def _is_mention(cursor: Cursor, form: ReplyFormat) -> Reading[bool]:
    """Whether the grammar took the marker before this place as a word, and not as a call."""
    if (yield from cursor.take(form.tools.markers[1])):
        cursor.put_back(form.tools.markers[1])
        return True
    space = " " if (yield from cursor.take(" ")) else ""
    following = space + (yield from cursor.peek())
    cursor.put_back(space)
    return re.fullmatch(MENTION, following) is not None


def _has_call(text: str, form: ReplyFormat) -> bool:
    parser = ReplyParser(ReplyFormat(tools=form.tools, tool_names=form.tool_names))
    parser.feed(text, last=True)
    return parser.output.num_calls > 0
