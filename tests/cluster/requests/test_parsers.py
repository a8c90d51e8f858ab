"""Tool calls and reasoning, which must come out the same under any chunking."""

import json
import random
import re

import pytest

from lockstep.cluster.requests.collect import ReplyCollector
from lockstep.cluster.requests.options import TOOL_CALL_PARSERS
from lockstep.cluster.requests.parsers.reply import ReplyFormat, ReplyParser
from lockstep.cluster.requests.parsers.tools import TOOL_FORMATS
from lockstep.protos.config import RequestConfig
from lockstep.protos.requests import ChatPrompt, ChoiceDelta, RequestDelta
from tests.support.backends import CHAT_TEMPLATE, collect, scripted_bundle, scripted_layer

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
    for cut in range(len(text) + 1):
        assert parse(form_of(name), [text[:cut], text[cut:]]) == expected


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_any_text_parses_alike_under_any_chunking_and_plain_text_is_kept(name):
    rng = random.Random(0)
    atoms = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", F, G]
    atoms += [*'{}[]":,;\\ \nf', '"name"', '"arguments"', '{"name": "f", ', '"\\ud800"', "<tool"]
    with_calls = 0
    for _ in range(1500):
        text = "".join(rng.choices(atoms, k=rng.randint(1, 10)))
        if rng.random() < 0.5:
            text = (
                rng.choice([case[1] for case in CASES if case[0] == name])[: rng.randrange(200)]
                + text
            )
        form = form_of(name, rng.choice(["off", "off", "tagged", "open"]))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, len(text))))
        chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        _, content, calls = whole = parse(form, [text])
        assert parse(form, chunks) == whole, text
        with_calls += bool(calls)
        if not calls and form.thinking == "off":
            assert content == text.removeprefix("<|python_tag|>")
    assert with_calls > 100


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
    assert await outcome(max_tokens=50) == ("", ["f"], "length")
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
