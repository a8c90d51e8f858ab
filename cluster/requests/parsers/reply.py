"""One choice's parser: the model's thinking first, then its content and tool calls."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.cluster.requests.parsers.calls import CallReader, ExpectedCalls
from lockstep.cluster.requests.parsers.channels import read_messages
from lockstep.cluster.requests.parsers.cursor import Cursor, Reading
from lockstep.cluster.requests.parsers.formats import CallFormat, Channels, ThoughtFormat
from lockstep.cluster.requests.parsers.output import ParsedOutput

# In a thought, an opening marker is only spoken of if this or the closing marker comes next. No
# call starts so. The pattern means the same to Python and to llguidance.
MENTION = r" ?[^\x00-\x20A-Za-z0-9_{\[<]| [A-Za-z0-9_]"


class Thinking(NamedTuple):
    """The thought with which a reply may start."""

    form: ThoughtFormat
    is_open: bool = False  # the reply starts inside it; if not, only its opening begins one


def thinking_after(prompt: str, form: ThoughtFormat | None) -> Thinking | None:
    """How a reply to this prompt starts. Templates open or close the thought themselves."""
    tail = prompt[-64:].rstrip()
    if form is None or (tail.endswith(form.closing) and form.channels is None):
        return None
    return Thinking(form, form.always or tail.endswith("".join(form.opening)))


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What to look for in the choices of one request."""

    thinking: Thinking | None = None
    calls: ExpectedCalls | None = None
    constrained: bool = False  # a grammar wrote the gap, and the answer must match without it
    reason_after_calls: str = "tool_calls"

    @property
    def markers(self) -> frozenset[str]:
        """Special tokens that must reach the parser even under `skip_special_tokens`."""
        return frozenset().union(*(p.form.markers for p in (self.thinking, self.calls) if p))

    @property
    def channels(self) -> Channels | None:
        """Set if the reply is made of messages."""
        return self.thinking.form.channels if self.thinking else None


class ReplyParser:
    """Feed it text, and take the pieces from `output`."""

    def __init__(self, form: ReplyFormat) -> None:
        if (calls := form.calls) is None:
            self.output = ParsedOutput(None, False, ())
        else:
            self.output = ParsedOutput(calls.limit, calls.form.short_ids, calls.custom)
        self._cursor = Cursor()
        self._steps = _parse(self._cursor, self.output, form)

    def feed(self, text: str, last: bool = False, cut_short: bool = False) -> None:
        """`cut_short` says that the last text is not where the model chose to end."""
        self._cursor.feed(text)
        self._cursor.ended, self._cursor.cut_short = last, cut_short
        next(self._steps, None)


def _parse(cursor: Cursor, out: ParsedOutput, form: ReplyFormat) -> Reading[None]:
    calls = form.calls
    if form.channels is not None:
        in_channels = calls if calls and calls.form.channels else None
        yield from read_messages(cursor, out, form.channels, in_channels, form.constrained)
        calls = None if in_channels else calls
    elif form.thinking is not None:
        space = yield from cursor.space()
        if tagged := (yield from cursor.take("".join(form.thinking.form.opening))):
            yield from cursor.take(form.thinking.form.pad or "")
        else:
            cursor.put_back(space)
        if tagged or form.thinking.is_open:
            yield from _thought(cursor, out, form, form.thinking.form)
            if (tags := form.thinking.form.answer_tags) and not (calls or form.constrained):
                yield from _tagged_answer(cursor, out, *tags)
    if calls is not None and form.constrained and calls.form.marks_calls and not calls.forced:
        # A marker inside the answer is its own text.
        calls = calls if (yield from cursor.sees(calls.form.opening)) else None
    yield from cursor.rest(out.content) if calls is None else CallReader(cursor, out, calls).read()


def _thought(
    cursor: Cursor, out: ParsedOutput, form: ReplyFormat, thought: ThoughtFormat
) -> Reading[None]:
    """Read through the closing or, in a thought that never gets one, up to the first call."""
    start, calls = cursor.position, form.calls
    closings = ((thought.pad or "") + thought.closing, thought.closing)
    openings = (calls.form.opening,) if calls and calls.form.marks_calls else ()
    marker = yield from cursor.until((*closings, *openings), out.reasoning)
    while calls and calls.enforced and marker in openings:
        if not (yield from _is_mention(cursor, calls.form)):
            break
        out.reasoning(marker)
        marker = yield from cursor.until((*closings, *openings), out.reasoning)
    if marker in openings and form.constrained:  # the grammar allows only a call here
        cursor.put_back(marker)
        marker = ""
    elif marker in openings:
        pieces = [marker]
        marker = yield from cursor.until(closings, pieces.append)
        text = "".join(pieces)
        if marker or not _has_call(text, calls):
            out.reasoning(text)
        else:
            cursor.put_back(text)
    out.thought_spans.append((start, cursor.position - len(marker and thought.closing)))
    if marker and form.constrained:
        yield from cursor.take(thought.gap)
    elif marker and thought.pad is not None:
        yield from cursor.space()


def _tagged_answer(cursor: Cursor, out: ParsedOutput, opening: str, closing: str) -> Reading[None]:
    """Read an answer that starts with `opening`. Its closing tag counts only at the very end."""
    space = yield from cursor.space()
    if not (yield from cursor.take(opening)):
        out.content(space)
        return
    while (yield from cursor.until((closing,), out.content)):
        space = yield from cursor.space()
        if (yield from cursor.peek()):
            out.content(closing + space)


def _is_mention(cursor: Cursor, form: CallFormat) -> Reading[bool]:
    """Whether the grammar took the marker before this place as a word, and not as a call."""
    if form.closing and (yield from cursor.sees(form.closing)):
        return True
    space = " " if (yield from cursor.take(" ")) else ""
    following = space + (yield from cursor.peek())
    cursor.put_back(space)
    return re.fullmatch(MENTION, following) is not None


def _has_call(text: str, calls: ExpectedCalls | None) -> bool:
    parser = ReplyParser(ReplyFormat(calls=calls))
    parser.feed(text, last=True)
    return parser.output.num_calls > 0
