"""Every format of thought beside every format of calls, on text that is nearly right."""

import json

from hypothesis import given
from hypothesis import strategies as st

from lockstep.cluster.requests.parsers.calls import ExpectedCalls
from lockstep.cluster.requests.parsers.formats import CALL_FORMATS, THOUGHT_FORMATS
from lockstep.cluster.requests.parsers.reply import ReplyFormat, Thinking
from lockstep.cluster.requests.parsers.writing import write_calls
from lockstep.cluster.requests.prompts.detection import thinking_around
from tests.support.fuzzing import fuzz
from tests.support.json_values import json_values
from tests.support.round_trips import cut_anywhere, parse
from tests.support.spoiling import damaged

TYPES = ["string", "integer", "number", "boolean", "null", "array", "object", ["string", "null"]]
PUNCTUATION = [*"{}[]()<>\"',:=;\\ \n", "1e999", "NaN", "\\ud800", "é", "[" * 70]


def _written(form, calls):
    if not form.channels:
        return write_calls(form, calls)
    head = "<|start|>assistant<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
    return "<|end|>".join(head.format(name) + json.dumps(arguments) for name, arguments in calls)


@st.composite
def replies(draw):
    """A format, and a thought and calls in it that a few edits have spoiled."""
    calls = CALL_FORMATS[draw(st.sampled_from(sorted(CALL_FORMATS)))]
    thought = THOUGHT_FORMATS[draw(st.sampled_from(sorted(THOUGHT_FORMATS)))]
    thinking = thinking_around(calls) or Thinking(thought, is_open=draw(st.booleans()))
    schema = {"properties": {key: {"type": draw(st.sampled_from(TYPES))} for key in "ab"}}
    custom = frozenset(draw(st.sampled_from(["", "", "g"])))
    limit, enforced = draw(st.sampled_from([None, None, 1])), draw(st.booleans())
    expected = ExpectedCalls(calls, {"f": schema, "g": {}}, custom, enforced, limit=limit)

    arguments = st.dictionaries(st.sampled_from("abc"), json_values(), max_size=2)
    made = draw(st.lists(st.tuples(st.sampled_from("fg"), arguments), min_size=1, max_size=2))
    form = thinking.form
    text = f"{''.join(form.opening)}Hm{form.closing}{form.gap}{_written(calls, made)}"
    pieces = st.sampled_from([*PUNCTUATION, *sorted(calls.markers | form.markers)]).map(str.encode)
    spoiled = draw(damaged(text.encode(), pieces)).decode(errors="replace")
    return ReplyFormat(thinking, expected, draw(st.booleans())), spoiled


@fuzz(examples=50)
@given(replies(), st.randoms(use_true_random=True))
def test_a_spoiled_reply_parses_alike_under_any_chunking_and_can_be_sent(reply, rng):
    form, text = reply
    whole = parse(form, [text])
    assert parse(form, list(text) or [""]) == parse(form, cut_anywhere(text, rng)) == whole
    assert json.dumps(whole, ensure_ascii=False).encode()
