"""Which formats a chat template has its model write."""

from typing import NamedTuple

from lockstep.cluster.requests.parsers.calls import ExpectedCalls
from lockstep.cluster.requests.parsers.formats import (
    CALL_FORMATS,
    THOUGHT_FORMATS,
    CallFormat,
    ThoughtFormat,
    call_format_by_signs,
    thought_format_by_signs,
)
from lockstep.cluster.requests.parsers.reply import ReplyFormat, ReplyParser, Thinking
from lockstep.cluster.requests.prompts.forms import SAMPLE_MARK, SAMPLE_NAME, Forms
from lockstep.protos.text.requests import ChoiceDelta


class Formats(NamedTuple):
    """None is a model that writes no such thing, or none that is known."""

    calls: CallFormat | None = None
    thought: ThoughtFormat | None = None


def formats_of(source: str, forms: Forms) -> Formats:
    """Calls have the format that reads back one which the template wrote.

    Several share their markers, so the source is searched only if the template writes no call.
    """
    if turn := forms.sample_call():
        calls = next((form for form in CALL_FORMATS.values() if _reads(form, turn)), None)
    else:
        calls = call_format_by_signs(source)
    return Formats(calls, thought_format_by_signs(source))


def thinking_around(form: CallFormat) -> Thinking | None:
    """The thought that a format's calls cannot be read without, since they share its channels."""
    shared = (each for each in THOUGHT_FORMATS.values() if each.channels is form.channels)
    return form.channels and Thinking(next(shared))


def _reads(form: CallFormat, turn: str) -> bool:
    expected = ExpectedCalls(form, {SAMPLE_NAME: {}})
    parser = ReplyParser(ReplyFormat(thinking_around(form), expected))
    parser.feed(turn, last=True)
    parser.output.move_into(reply := ChoiceDelta(0))
    return any(c.name == SAMPLE_NAME and SAMPLE_MARK in c.arguments for c in reply.tool_calls)
