"""Tool calls and reasoning, which must come out the same under any chunking."""

import dataclasses
import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.cluster.requests.parsers.calls import ExpectedCalls
from lockstep.cluster.requests.parsers.cursor import Cursor
from lockstep.cluster.requests.parsers.formats import (
    CALL_FORMATS,
    PLAIN_CALL,
    PLAIN_CALLS,
    THOUGHT_FORMATS,
)
from lockstep.cluster.requests.parsers.reply import ReplyFormat, Thinking
from lockstep.cluster.requests.prompts.detection import thinking_around
from lockstep.protos.config import RequestConfig
from lockstep.protos.text.requests import ChatPrompt
from tests.support.backends import CHAT_TEMPLATE, collect, scripted_bundle, scripted_layer
from tests.support.fuzzing import fuzz
from tests.support.json_values import json_objects
from tests.support.round_trips import parse

TRICKY = json.dumps({"s": '</tool_call> [TOOL_CALLS] "}]; \\', "n": [1, {"é": None}]})
F = f'{{"name": "f", "arguments": {TRICKY}}}'
G = '{"parameters": {}, "name": "g"}'
CALLS = [("f", TRICKY), ("g", "{}")]
S = '{"s": "a"}'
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
    ("hermes", '<tool_call>{"name": "g", "arguments": {}\n</tool_call>', "", CALLS[1:]),
    ("hermes", '<tool_call>{"name": "g", "arguments": {}, "so', ', "so', CALLS[1:]),
    ("qwen3_xml", "<tool_call>\n<function=g>\n</function>\n</tool_call>\n", "", CALLS[1:]),
    ("qwen3_xml", "<tool_call><function=f><parameter=s>a</parameter></function>", "", [("f", S)]),
    ("qwen3_xml", "<tool_call><function=f><parameter=s>\na\n</parameter>", "", [("f", S)]),
    ("qwen3_xml", "<tool_call><function=f><parameter=s>\na", "", [("f", '{"s": "a"')]),
    ("qwen3_xml", "<tool_call><function=f> is how, <tool_call>", None, []),
    ("qwen3_xml", "So\n<function=g>\n</function>\n</tool_call>", "So\n", CALLS[1:]),
    ("qwen3_xml", "<tool_call><function=g></function>\n<function=g></function>", "", CALLS[1:] * 2),
    ("qwen3_xml", " <function=h></function> or <function=f>, <function", None, []),
    ("glm45", "<tool_call>g</tool_call>So", "So", CALLS[1:]),
    ("glm45", "<tool_call> is a tag", None, []),
    ("gemma4", '<|tool_call>call:f{ <|"|>s<|"|>: "a", }<tool_call|>', "", [("f", S)]),
    ("gemma4", "<|tool_call>call:f{s:a}<tool_call|>", "", [("f", S)]),
    ("gemma4", "<|tool_call>call:f{s}!", "}!", [("f", '{"s": ')]),
    ("pythonic", "[f(s='''a'''), g()]", "", [("f", S), CALLS[1]]),
    ("pythonic", "[f(n=(1., +2, 1_0))]", "", [("f", '{"n": [1.0, 2, 10]}')]),
    ("pythonic", r"[f(s='\x41\ud83d\ude00\d\ud800')]", "", [("f", r'{"s": "A😀\\d\\ud800"}')]),
    ("pythonic", "[h(a=1)] or [1, 2]", None, []),
    ("olmo3", "So<function_calls>g()\ng()</function_calls>", "So", CALLS[1:] * 2),
    ("nemotron_json", f"<TOOLCALL>[{F}, 7]</TOOLCALL>", ", 7]</TOOLCALL>", CALLS[:1]),
    ("openai", "<|channel|>final <|constrain|>json<|message|>{}", "{}", []),
    ("openai", "<|channel|>commentary to=functions.g<|message|>{}", "", CALLS[1:]),
    ("openai", "<|channel|>analysis to=python code<|message|>1 + 1", "", [("python", "1 + 1")]),
    ("openai", "No header, to=be sure", None, []),
]
THINKING = {
    "off": None,
    "tagged": Thinking(THOUGHT_FORMATS["qwen3"]),
    "open": Thinking(THOUGHT_FORMATS["qwen3"], is_open=True),
}
FORMATS = {form.name: form for form in (*CALL_FORMATS.values(), PLAIN_CALL, PLAIN_CALLS)}


def form_of(name, thinking="off", constrained=False, schema=None):
    calls = ExpectedCalls(FORMATS[name], {"f": schema or {}, "g": {}})
    return ReplyFormat(thinking_around(calls.form) or THINKING[thinking], calls, constrained)


@pytest.mark.parametrize(("name", "text", "content", "calls"), CASES, ids=range(len(CASES)))
def test_formats_whole_and_split_anywhere(name, text, content, calls):
    expected = ("", text if content is None else content, calls)
    assert parse(form_of(name), list(text)) == expected
    for at in range(len(text) + 1):
        assert parse(form_of(name), [text[:at], text[at:]]) == expected


ATOMS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", "<tool"),
    *(F, G, '"name"', '"arguments"', '{"name": "f", ', '"\\ud800"', "<|python_tag|>", "null"),
    *"{}[]\":,;\\ \nf()='",
]
beginnings = st.builds(lambda case, end: case[1][:end], st.sampled_from(CASES), st.integers(0, 200))
pieces = st.sampled_from(ATOMS) | beginnings | st.text(max_size=3)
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
@fuzz(examples=60)
@given(st.data(), chunk_sizes, st.sampled_from([*THINKING]), st.booleans())
def test_any_text_parses_alike_under_any_chunking_and_plain_text_is_kept(
    name, data, sizes, thinking, constrained
):
    form = form_of(name, thinking, constrained)
    own = st.sampled_from(["", *sorted(form.markers), *(c[1] for c in CASES if c[0] == name)])
    text = "".join(data.draw(st.lists(own | pieces, max_size=10)))
    reasoning, content, calls = whole = parse(form, [text])
    assert parse(form, cut(text, sizes)) == whole
    if form.channels:
        return

    thought, answer = "", text
    tagged = thinking != "off" and text.lstrip().startswith("<think>")
    if tagged or thinking == "open":
        inside = text.lstrip().removeprefix("<think>") if tagged else text
        thought, _, answer = inside.partition("</think>")
        answer = answer.removeprefix("\n\n") if constrained else answer
        opening = FORMATS[name].opening * FORMATS[name].marks_calls
        if opening and opening in thought and (constrained or (calls and "</think>" not in inside)):
            thought, answer = thought[: (at := thought.index(opening))], inside[at:]
    assert reasoning == thought
    if name in ("llama3_json", "pythonic"):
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
    return f"[TOOL_CALLS][{f',{space}'.join(objects)}]"


arguments = st.builds(
    json.dumps, json_objects(pieces), indent=st.none() | st.just(1), ensure_ascii=st.booleans()
)
prose = st.just("") | st.text("ab<{\"' \n", max_size=8).map("x{}".format)


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "mistral", "mistral_args"])
@fuzz(examples=40)
@given(
    st.lists(st.tuples(st.sampled_from("fg"), arguments, st.booleans()), min_size=1, max_size=3),
    st.sampled_from(["", " ", "\n"]),
    prose,
    prose,
    chunk_sizes,
)
def test_any_calls_and_the_text_around_them_arrive_whole(name, calls, space, before, after, sizes):
    if name == "llama3_json":  # whose calls come first
        before = ""
    form = form_of(name.removesuffix("_args"))
    chunks = cut(before + spell(name, calls, space) + after, sizes)
    assert parse(form, chunks) == ("", before + after, [call[:2] for call in calls])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "\n a\n", "\n a\n"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "1", 1),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "true", "true"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 200}, "[1]", [1]),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({}, '"quoted"', '"quoted"'),
        ({"type": 7, "anyOf": 7, "enum": 7}, "[it]", "[it]"),
    ],
    ids=lambda each: f"{each!s:.30}",
)
def test_a_value_between_tags_has_the_type_that_its_schema_gives(schema, written, value):
    root = {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}}
    text = f"<tool_call><function=f><parameter=a>\n{written}\n</parameter></function></tool_call>"
    [(_, arguments)] = parse(form_of("qwen3_xml", schema=root), [text])[2]
    assert json.dumps(json.loads(arguments)) == json.dumps({"a": value})


def test_a_call_that_no_grammar_held_counts_only_for_a_tool_that_is_not_strict():
    form = form_of("qwen3_xml")
    held = dataclasses.replace(form.calls, enforced=True, strict=frozenset("f"))
    f, g = (f"<function={name}></function>" for name in "fg")
    chunks = list(f"{f}{g} So<tool_call>{f}</tool_call>")
    assert parse(ReplyFormat(calls=held), chunks) == ("", f"{f} So", [("g", "{}"), ("f", "{}")])


class CountedText(str):
    """Stands for the text of a cursor, and counts the characters that are copied out of it."""

    __slots__ = ()
    copied = 0

    def __getitem__(self, key):
        CountedText.copied += len(piece := super().__getitem__(key))
        return piece


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_reply_is_copied_a_bounded_number_of_times(name, monkeypatch):
    def set_counted(cursor, key, value):
        object.__setattr__(cursor, key, CountedText(value) if key == "_text" else value)

    monkeypatch.setattr(Cursor, "__setattr__", set_counted)
    form = form_of(name, "open")
    enforced = dataclasses.replace(form, calls=dataclasses.replace(form.calls, enforced=True))
    starts = [*(case[1] for case in CASES if case[0] == name), *sorted(form.markers)]
    for start, each in itertools.product(starts, (form, enforced)):
        text, CountedText.copied = f"{start} a" * 100, 0
        parse(each, [text])
        assert CountedText.copied < 60 * len(text), start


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


GRANITE = "{# between <think></think> and <response></response> #}"
R1 = "{# </think> <\uff5cAssistant\uff5c> #}"


@pytest.mark.parametrize(
    ("signs", "text", "reasoning", "content"),
    [
        (GRANITE, "<think>a</think>\n<response>b</response> c</response>\n", "a", "b</response> c"),
        (GRANITE, "<think>a</think> b</response>", "a", " b</response>"),
        (GRANITE, "<response>b</response>", "", "<response>b</response>"),
        (R1, "<think>a</think>b", "a", "b"),
        (R1, "b", "", "b"),
    ],
)
async def test_the_answer_is_found_under_the_template_s_own_format(signs, text, reasoning, content):
    bundle = scripted_bundle(chat_template=signs + CHAT_TEMPLATE)
    [choice] = (await chat(text, RequestConfig(reasoning_parser="auto"), bundle)).choices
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
    mention = f"I could write {form.calls.form.opening}, or"
    assert parse(form, list(f"<think>{mention}")) == (mention, "", [])
