"""Tool calls and reasoning, which must come out the same under any chunking."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.cluster.requests.parsers.reply import ReplyFormat, ReplyParser
from lockstep.cluster.requests.parsers.tools import (
    TOOL_FORMATS,
    ToolFormat,
    named_call,
    required_calls,
)
from lockstep.cluster.requests.prompts.options import TOOL_CALL_PARSERS
from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.protos.config import RequestConfig
from lockstep.protos.requests import ChatPrompt, ChoiceDelta, RequestDelta
from tests.support.backends import CHAT_TEMPLATE, collect, scripted_bundle, scripted_layer
from tests.support.fuzzing import fuzz
from tests.support.json_values import json_objects

TRICKY = json.dumps({"s": '</tool_call> [TOOL_CALLS] "}]; \\', "n": [1, {"é": None}]})
F = f'{{"name": "f", "arguments": {TRICKY}}}'
G = '{"parameters": {}, "name": "g"}'
CALLS = [("f", TRICKY), ("g", "{}")]
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
MESSAGES = [{"role": "user", "content": "Hi"}]

CASES = [
    ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "", CALLS),
    ("hermes", f"Sure. <tool_call>{F}</tool_call> Done", "Sure.  Done", CALLS[:1]),
    ("hermes", f"\n<tool_call>{F}", "", CALLS[:1]),
    ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", CALLS[1:]),
    ("hermes", '<tool_call>{"name":"g","arguments":"{}"}</tool_call>', "", CALLS[1:]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
    ("hermes", "<tool_call> is a tag, a < b <tool_", None, []),
    ("hermes", '<tool_call>{"name": 7, "arguments": {}}</tool_call>', None, []),
    ("hermes", " \n", None, []),
    ("llama3_json", f"<|python_tag|>{F}; {G}\n", "", CALLS),
    ("llama3_json", f" {F} and so", " and so", CALLS[:1]),
    ("llama3_json", '{"name": "Ann", "parameters": {}}', None, []),
    ("llama3_json", f" Say {F}", None, []),
    ("mistral", f"Sure[TOOL_CALLS] [{F}, {G}]", "Sure", CALLS),
    ("mistral", f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g{{}}", "", CALLS),
    ("mistral", "[TOOL_CALLS] [1] or [TOOL_CALLS]f x [TOOL", None, []),
]


def parse(form, chunks):
    parser, reply = ReplyParser(form), ReplyCollector()
    for index, chunk in enumerate(chunks, 1):
        parser.feed(chunk, last=index == len(chunks))
        parser.output.move_into(delta := ChoiceDelta(0))
        reply.add(RequestDelta("", [delta]))
    [choice] = reply.choices
    return choice.reasoning, choice.text, [(c.name, c.arguments) for c in choice.tool_calls]


def form_of(name, thinking="off"):
    return ReplyFormat(thinking, TOOL_FORMATS[name], ("f", "g"))


def test_the_flag_lists_every_format():
    assert set(TOOL_CALL_PARSERS) == set(TOOL_FORMATS)


@pytest.mark.parametrize(("name", "text", "content", "calls"), CASES, ids=range(len(CASES)))
def test_formats_whole_and_split_anywhere(name, text, content, calls):
    expected = ("", text if content is None else content, calls)
    assert parse(form_of(name), list(text)) == expected
    for at in range(len(text) + 1):
        assert parse(form_of(name), [text[:at], text[at:]]) == expected


FORMATS = {**TOOL_FORMATS, "required": ToolFormat(required_calls), "named": ToolFormat(named_call)}
ATOMS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", "<tool"),
    *(F, G, '"name"', '"arguments"', '{"name": "f", ', '"\\ud800"', "<|python_tag|>", "null"),
    *'{}[]":,;\\ \nf',
]
beginnings = st.builds(lambda case, end: case[1][:end], st.sampled_from(CASES), st.integers(0, 200))
pieces = st.sampled_from(ATOMS) | beginnings | st.text(max_size=3)
outputs = st.lists(pieces, max_size=10).map("".join)
chunk_sizes = st.lists(st.integers(0, 12), max_size=6).map(lambda sizes: [*sizes, 1])


def cut(text, sizes):
    """Chunks of these sizes, over and over. Some may be empty."""
    chunks = []
    while text or not chunks:
        size = sizes[len(chunks) % len(sizes)]
        chunks.append(text[:size])
        text = text[size:]
    return chunks


@pytest.mark.parametrize("name", FORMATS)
@fuzz(examples=200)
@given(outputs, chunk_sizes, st.sampled_from(["off", "tagged", "open"]), st.booleans())
def test_any_text_parses_alike_under_any_chunking_and_plain_text_is_kept(
    name, text, sizes, thinking, constrained
):
    form = ReplyFormat(thinking, FORMATS[name], ("f", "g"), constrained)
    reasoning, content, calls = whole = parse(form, [text])
    assert parse(form, cut(text, sizes)) == whole

    thought, answer = "", text
    tagged = thinking != "off" and text.lstrip().startswith("<think>")
    if tagged or thinking == "open":
        inside = text.lstrip().removeprefix("<think>") if tagged else text
        thought, _, answer = inside.partition("</think>")
        answer = answer.removeprefix("\n\n") if constrained else answer
        opening = "".join(form.tools.markers[:1]) if form.tools.marks_calls else ""
        if opening and opening in thought and (constrained or (calls and "</think>" not in inside)):
            thought, answer = thought[: (at := thought.index(opening))], inside[at:]
    assert reasoning == thought
    if name == "llama3_json":
        answer = re.sub(r"\A(\s*)<\|python_tag\|>", r"\1", answer)
    if not calls:
        assert content == answer


def spell(name, calls, space):
    """These calls as a model of this format writes them."""
    if name == "mistral_args":
        return "".join(f"[TOOL_CALLS]{tool}[ARGS]{arguments}" for tool, arguments, _ in calls)
    objects = []
    for tool, arguments, name_first in calls:
        members = [f'"name":{space}"{tool}"', f'"arguments":{space}{arguments}']
        objects.append(f"{{{space}{f',{space}'.join(members[:: 1 if name_first else -1])}{space}}}")
    if name == "hermes":
        return space.join(f"<tool_call>{space}{call}{space}</tool_call>" for call in objects)
    if name == "llama3_json":
        return f";{space}".join(objects)
    return ("[TOOL_CALLS]" if name == "mistral" else "") + f"[{f',{space}'.join(objects)}]"


arguments = st.builds(
    json.dumps, json_objects(pieces), indent=st.none() | st.just(1), ensure_ascii=st.booleans()
)
prose = st.just("") | st.text("ab<{\"' \n", max_size=8).map("x{}".format)


@pytest.mark.parametrize("name", [*TOOL_FORMATS, "mistral_args", "required"])
@fuzz(examples=40)
@given(
    st.lists(st.tuples(st.sampled_from("fg"), arguments, st.booleans()), min_size=1, max_size=3),
    st.sampled_from(["", " ", "\n"]),
    prose,
    prose,
    chunk_sizes,
)
def test_any_calls_and_the_text_around_them_arrive_whole(name, calls, space, before, after, sizes):
    if name in ("llama3_json", "required"):  # whose calls come first
        before = ""
    form = ReplyFormat("off", FORMATS[name.removesuffix("_args")], ("f", "g"))
    chunks = cut(before + spell(name, calls, space) + after, sizes)
    assert parse(form, chunks) == ("", before + after, [call[:2] for call in calls])


async def chat(script, config, bundle=None, max_tokens=None, **options):
    layer = scripted_layer(script, config, bundle).layer
    try:
        return await collect(layer, ChatPrompt(MESSAGES, **options), max_tokens=max_tokens)
    finally:
        layer.close()


def auto(parser, **options):
    return RequestConfig(tool_call_parser=parser, enable_auto_tool_choice=True, **options)


async def test_calls_stream_though_their_marker_is_a_special_token():
    reply = await chat(f"[TOOL_CALLS][{F}, {G}]", auto("mistral"), tools=TOOLS)
    [choice] = reply.choices
    assert [(call.name, call.arguments) for call in choice.tool_calls] == CALLS
    assert choice.finish_reason == "tool_calls"
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call.id) for call in choice.tool_calls)
    pieces = [piece for delta in reply.deltas for piece in delta.choices[0].tool_calls]
    assert len(pieces) > 10
    assert [piece.index for piece in pieces if piece.id or piece.name] == [0, 1]


async def test_tool_options():
    text = f"<tool_call>{F}</tool_call><tool_call>{G}</tool_call>".replace("[TOOL_CALLS]", "")

    async def outcome(**options):
        [choice] = (await chat(text, auto("hermes"), tools=TOOLS, **options)).choices
        return choice.text, [call.name for call in choice.tool_calls], choice.finish_reason

    assert await outcome() == ("", ["f", "g"], "tool_calls")
    assert await outcome(parallel_tool_calls=False) == ("", ["f"], "tool_calls")
    assert await outcome(max_tokens=50) == ("", [], "length")
    assert await outcome(tool_choice="none") == (text, [], "stop")
    assert await outcome(parse_output=False) == (text, [], "stop")


@pytest.mark.parametrize(
    ("parser", "prompt_tail", "text", "reasoning", "content"),
    [
        ("qwen3", "", "<think>a < b</think>c", "a < b", "c"),
        ("qwen3", "", " c <think>", "", " c <think>"),
        ("qwen3", "<think>\n", "a</think>c", "a", "c"),
        ("deepseek_r1", "", "a</think>c", "a", "c"),
        ("deepseek_r1", "", "<think>a</thi", "a</thi", ""),
        ("deepseek_r1", "<think></think>\n\n", "c", "", "c"),
    ],
)
async def test_reasoning(parser, prompt_tail, text, reasoning, content):
    bundle = scripted_bundle(chat_template=CHAT_TEMPLATE + prompt_tail)
    [choice] = (await chat(text, RequestConfig(reasoning_parser=parser), bundle)).choices
    assert (choice.reasoning, choice.text) == (reasoning, content)


async def test_a_call_inside_a_thought_is_only_thought():
    call = f"<tool_call>{G}</tool_call>"
    config = auto("hermes", reasoning_parser="qwen3")
    [choice] = (await chat(f"<think>{call}</think>\n{call}", config, tools=TOOLS)).choices
    assert (choice.reasoning, choice.text, len(choice.tool_calls)) == (call, "", 1)


@pytest.mark.parametrize("thinking", ["tagged", "open"])
@pytest.mark.parametrize(
    ("name", "call"),
    [("hermes", f"<tool_call>\n{G}\n</tool_call>"), ("mistral", "[TOOL_CALLS]g[ARGS]{}")],
)
def test_a_call_ends_a_thought_that_is_never_closed(name, call, thinking):
    form = form_of(name, thinking)
    assert parse(form, list(f"<think>Hm. {call}")) == ("Hm. ", "", [("g", "{}")])
    mention = f"I could write {form.tools.markers[0]}, or"
    assert parse(form, list(f"<think>{mention}")) == (mention, "", [])
