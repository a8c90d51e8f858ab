"""Each format, from a template that writes it to the calls that a client gets."""

import json
import logging
import random
from dataclasses import replace

import jsonschema
import pytest

from lockstep.cluster.requests.parsers.formats import CALL_FORMATS
from lockstep.cluster.requests.parsers.writing import write_calls
from lockstep.cluster.requests.prompts.fitting import TOOLS_UNSEEN
from lockstep.cluster.requests.prompts.tool_lists import TOOLS_AS_TEXT
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.requests import ChatPrompt, Request, notices_with
from lockstep.protos.text.sampling import SamplingParams, StructuredOutputsParams
from tests.support.backends import collect, read_all, scripted_bundle, scripted_layer
from tests.support.call_templates import TEMPLATES
from tests.support.grammars import Writer
from tests.support.round_trips import ASKED, RoundTrip, calls_of, tokenizer_with

pytestmark = pytest.mark.asyncio(loop_scope="module")

AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": AGE}}]
RICH = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["c", "f", "null", 7]},
        "code": {"type": "string", "pattern": "^[a-c]{2}\\d$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "day": {"type": "string", "format": "date"},
        "size": {"type": "number", "minimum": 2, "maximum": 3},
        "tags": {"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "é"}]},
        "node": {"$ref": "#/$defs/node"},
        "odd: key": {"const": {"b": [1, "x"]}},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "text": {"type": "string"},
    },
    "required": ["unit", "code", "note", "tags", "odd: key"],
    "$defs": {"node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}},
}
PATCH = """\
start: "*** Begin" LF hunk+ "*** End" LF?
hunk: "*** Add: " name LF ("+" /(.{0,3})/ LF)~1..2 -> add
name: /[a"\\\\]{1,3}/
%import common.LF
"""
PATCH_PATTERN = r'\*\*\* Begin\n(\*\*\* Add: [a"\\]{1,3}\n(\+.{0,3}\n){1,2})+\*\*\* End\n?\Z'


def custom(name, syntax=None, definition=""):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": name, **({"format": grammar} if syntax else {})}}


class Model:
    """A server with no flags, for a model that has this template and its markers as tokens."""

    def __init__(self, name, family="new", source=None, **flags):
        self.name, source = name, source or TEMPLATES[name].source
        self.trip = RoundTrip(source)
        self.tokenizer = tokenizer_with(*self.trip.formats)
        bundle = scripted_bundle(self.tokenizer, chat_template=source, max_model_len=8192)
        bundle = replace(bundle, model=replace(bundle.model, hf_config={"model_type": family}))
        self.served = scripted_layer("", RequestConfig(**flags), bundle, tokens_per_update=7)

    async def says(self, script, chat, **options):
        self.served.backend.script = script
        self.reply = await collect(self.served.layer, chat, **options)
        self.task = self.served.backend.submissions[-1].task
        return self.reply.choices[0]

    def text_of(self, message, tools):
        """What the model writes for this message."""
        prompt = self.trip.render(ASKED, tools)
        whole = self.trip.render([*ASKED, {"role": "assistant", **message}], tools, False)
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt).removesuffix("<|im_end|>")

    def calling(self, name, arguments, tools=TOOLS):
        call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
        return self.text_of({"reasoning_content": "Hm", "tool_calls": [call]}, tools)


@pytest.fixture(scope="module")
def checker():
    """One child process checks the grammars of every model."""
    served = scripted_layer()
    yield served.layer._validator._grammars._checker
    served.layer.close()


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, checker):
    model = Model(request.param)
    model.served.layer._validator._grammars._checker = checker
    model.writer = Writer(model.served.bundle)
    return model


def allows(model, text):
    return model.writer.allows(model.task.grammar, model.tokenizer.encode(text).ids)


async def test_every_format_has_a_template():
    assert {each.calls for each in TEMPLATES.values()} == {f.name for f in CALL_FORMATS.values()}


async def test_random_calls_come_back_from_text_that_is_cut_anywhere(model):
    trip, rng = model.trip, random.Random(1)
    assert [each and each.name for each in trip.formats] == [*TEMPLATES[model.name][1:]]
    for _ in range(25):
        turn = trip.turn(rng)
        message = trip.read(turn, rng)
        assert calls_of(message) == calls_of(turn.message), turn.text
        if trip.formats.thought:
            assert message["reasoning_content"].strip() == turn.message["reasoning_content"]
        if trip.formats.calls.marks_calls:
            assert message["content"].strip() == turn.message["content"]
        # The prefix cache needs the reply to render again as it was generated.
        assert trip.next_prompt(turn, message).startswith(turn.prompt + turn.text)


async def test_a_call_is_parsed_with_no_flag_and_held_in_its_own_format(model):
    good, bad = (model.calling("f", {"age": age}) for age in (3, "x"))
    strict = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    for tools, choice in (
        (TOOLS, "auto"),
        (strict, "auto"),
        (TOOLS, "required"),
        (TOOLS, TOOLS[0]),
    ):
        said = await model.says(good, ChatPrompt(ASKED, tools, choice))
        assert [(call.name, call.arguments) for call in said.tool_calls] == [("f", '{"age": 3}')]
        assert (said.text, said.reasoning.strip()) == ("", "Hm" * bool(model.trip.formats.thought))
        if model.task.grammar:
            assert allows(model, good) and not allows(model, bad)
            plain = model.text_of({"reasoning_content": "Hm", "content": "Hello"}, tools)
            assert allows(model, plain) == (choice == "auto")
        assert bool(model.task.grammar) == (tools is strict or choice != "auto")


async def test_a_schema_beside_tools_gives_a_call_or_the_answer(model):
    options = {"structured_outputs": StructuredOutputsParams(regex="yes|no")}

    def joined(text):
        """GLM's grammar has no gap after a thought, as in its later templates."""
        return text.replace("</think>\n", "</think>") if model.name == "glm 4.5" else text

    call = joined(model.calling("f", {"age": 3}))
    said = await model.says(call, ChatPrompt(ASKED, TOOLS), **options)
    assert (said.text, len(said.tool_calls), allows(model, call)) == ("", 1, True)
    for tools in (TOOLS, None):
        yes, maybe = (
            joined(model.text_of({"reasoning_content": "Hm", "content": text}, tools))
            for text in ("yes", "maybe")
        )
        assert (await model.says(yes, ChatPrompt(ASKED, tools), **options)).text == "yes"
        assert allows(model, yes) and not allows(model, maybe)


async def test_a_call_that_is_cut_short_is_never_half_there(model):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}, custom("g")]
    for name, arguments in (("f", {"a": "b", "c": [1]}), ("g", {"input": "b\nc"})):
        text = model.calling(name, arguments, tools)
        whole = (name, arguments.get("input") or json.dumps(arguments))
        seen = set()
        for count in range(1, len(model.tokenizer.encode(text).ids) + 1):
            said = await model.says(text, ChatPrompt(ASKED, tools), max_tokens=count)
            seen.add(tuple((call.name, call.arguments) for call in said.tool_calls))
        assert seen == {(), (whole,)}


async def test_whatever_the_grammar_allows_is_a_call_that_meets_its_tool(model):
    function = {"name": "odd name", "parameters": RICH, "strict": True}
    tools = [{"type": "function", "function": function}, custom("patch", "lark", PATCH)]
    variables = {"reasoning_effort": "none"}
    for tool, seed in ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1)):
        chat = ChatPrompt(ASKED, tools, tools[tool], chat_template_kwargs=variables)
        said = await model.says(model.writer, chat, seed=seed, max_tokens=3000)
        [call] = said.tool_calls
        assert (said.text, said.finish_reason, call.custom) == ("", "stop", bool(tool))
        schema = {"pattern": f"^{PATCH_PATTERN}"} if tool else RICH
        jsonschema.validate(call.arguments if tool else json.loads(call.arguments), schema)


async def test_a_custom_tool_s_input_is_plain_text_both_ways(model):
    tools, text = [custom("run")], 'print("a\\b")\n\t{é}'
    written = model.calling("run", {"input": text}, tools)
    said = await model.says(written, ChatPrompt(ASKED, tools))
    assert [(c.name, c.arguments, c.custom) for c in said.tool_calls] == [("run", text, True)]
    pieces = [piece for delta in model.reply.deltas for piece in delta.choices[0].tool_calls]
    assert len(pieces) > 1 and all(piece.custom for piece in pieces)
    call = {"id": "1", "type": "custom", "custom": {"name": "run", "input": text}}
    assert model.text_of({"reasoning_content": "Hm", "tool_calls": [call]}, tools) == written


async def test_what_is_written_for_a_template_without_calls_reads_back(model):
    if (form := model.trip.formats.calls).channels:
        pytest.skip("a template that has channels writes its calls")
    calls = [("f", {"a": "b", "c": [1, {"d": None}]})] * 2
    text = model.text_of({"reasoning_content": "Hm"}, TOOLS) + write_calls(form, calls)
    said = await model.says(text, ChatPrompt(ASKED, TOOLS))
    assert [(call.name, json.loads(call.arguments)) for call in said.tool_calls] == calls


THOUGHT = "<think>\nHm\n</think>\n\n"


@pytest.mark.parametrize(
    ("family", "flag", "asks", "splits"),
    [
        ("qwen3", None, False, False),
        ("qwen3", None, True, True),
        ("qwen3", "auto", False, True),
        ("qwen3_5", None, False, True),
        ("qwen3_5", "none", True, False),
    ],
)
async def test_the_first_release_s_families_split_reasoning_only_when_asked(
    family, flag, asks, splits
):
    model = Model("hermes", family, reasoning_parser=flag)
    said = await model.says(f"{THOUGHT}Hi", ChatPrompt(ASKED, split_reasoning=asks))
    assert (said.reasoning, said.text.endswith("\n\nHi")) == ("\nHm\n" * splits, True)
    assert ("Hm" in said.text) != splits
    assert model.reply.usage.reasoning_tokens == len(model.tokenizer.encode(said.reasoning).ids)


async def test_the_first_release_s_requests_keep_their_shape():
    schema = {"structured_outputs": StructuredOutputsParams(json=AGE)}
    for flags, calls in (({}, False), ({"enable_auto_tool_choice": True}, True)):
        model = Model("hermes", "qwen2", **flags)
        model.writer, call = Writer(model.served.bundle), model.calling("f", {"age": 3})
        await model.says("", ChatPrompt(ASKED, TOOLS), **schema)
        assert allows(model, call.removeprefix(THOUGHT)) == calls
        await model.says("", ChatPrompt(ASKED, TOOLS, TOOLS[0], parse_output=False))
        assert allows(model, '{"age": 3}')
        model.served.layer.close()


async def test_a_flag_overrides_the_template_and_the_log_names_the_choice(caplog):
    with caplog.at_level(logging.INFO, "lockstep"):
        model = Model("gemma 4", tool_call_parser="hermes", served_model_names=("b",))
        plain = scripted_layer("", bundle=scripted_bundle(model.tokenizer, chat_template="{{ 1 }}"))
        for served in (Model("gemma 4", served_model_names=("a",)).served, model.served, plain):
            served.layer.log_parsers()
    found, flagged = caplog.messages
    assert found.startswith("'a': Tool call parser: gemma4 (from the chat template). Reasoning p")
    assert flagged.startswith("'b': Tool call parser: hermes. ")
    said = await model.says('<tool_call>{"name": "f"}</tool_call>', ChatPrompt(ASKED, TOOLS))
    assert said.finish_reason == "tool_calls"
    with pytest.raises(InvalidRequestError, match="--tool-call-parser"):
        await Model("hermes", tool_call_parser="none").says("", ChatPrompt(ASKED, TOOLS))


async def test_harmony_ends_at_its_own_token_and_unparsed_text_keeps_its_markers():
    model = Model("harmony")
    call = model.calling("f", {"age": 3})
    said = await model.says(f"{call}<|call|>more", ChatPrompt(ASKED, TOOLS))
    assert (said.text, said.finish_reason, said.stop_reason) == ("", "tool_calls", None)
    said = await model.says(f"{call}<|call|>more", ChatPrompt(ASKED, TOOLS, parse_output=False))
    assert said.text == call


async def test_a_template_gets_what_it_cannot_do_without():
    source = TEMPLATES["deepseek v3"].source.replace("{% if tools %}", "{% if false %}")
    layer = Model("", source=source).served.layer
    for messages in (ASKED, [{"role": "system", "content": "Be brief."}, *ASKED]):
        ids = await layer.tokenize(ChatPrompt(messages, TOOLS))
        text = await layer.detokenize(ids)
        assert notices_with(ids) == (TOOLS_AS_TEXT,) and text.count("<|im_start|>system") == 1
        assert json.dumps(TOOLS[0]["function"]) in text and messages[0]["content"] in text
    for flag in ("deepseek_v3", "hermes", "none"):  # it is taught no format that is not read
        layer = Model("", source=source, tool_call_parser=flag).served.layer
        notices = notices_with(await layer.tokenize(ChatPrompt(ASKED, TOOLS)))
        assert notices == (TOOLS_AS_TEXT if flag == "deepseek_v3" else TOOLS_UNSEEN,)
    source = (
        "{{ raise_exception('no') if reasoning_effort not in ('none', 'low', 'xhigh') "
        "and reasoning_effort is defined }}{{ reasoning_effort }}"
        "{% for tool in tools or () %}{{ tool.function.description + '.' }}{% endfor %}"
        "{{ messages[0].content }}"
    )
    layer = Model("", source=source).served.layer
    for asked, given in (("minimal", "low"), ("low", "low"), ("high", "xhigh"), ("none", "none")):
        chat = ChatPrompt(ASKED, TOOLS, chat_template_kwargs={"reasoning_effort": asked})
        assert (await layer.detokenize(await layer.tokenize(chat))).startswith(f"{given}.")


@pytest.fixture(scope="module")
def hermes(checker):
    model = Model("hermes")
    model.served.layer._validator._grammars._checker = checker
    model.writer = Writer(model.served.bundle)
    return model


@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad", "notice"),
    [
        ("regex", r"^\d+$|a\n", ["12", "a\n"], ["", "12a", "a"], ""),
        ("lark", 'start: "a".."c"+ ["!"]\n  | "Z"i // a note', ["ab!", "z"], ["d", "!"], ""),
        (
            "lark",
            'start: INT "+" INT\n%import common (INT, WS)\n%ignore WS',
            ["1 +2"],
            ["1 1+2"],
            "",
        ),
        ("lark", '?start: start "," "x" | "x"', ["x" + ",x" * 40], ["x,"], ""),
        ("lark", 'start: "%import common.WS" // %import common.X', ["%import common.WS"], [""], ""),
        (
            "lark",
            '# a\r\n!start.2: (\r\n  a-b{,2} # |\r\n\r\n  | N ~ 2\r\n)\r\na-b: "a"->x\r\n'
            "%import common.DIGIT -> N",
            ["", "aa", "12"],
            ["aaa", "1"],
            "",
        ),
        ("lark", 'start: "(" start ")" | "x"', ["x", "(((x)))"], ["((x)"], "at most 8 deep"),
    ],
)
async def test_a_custom_tool_is_held_to_its_grammar(hermes, syntax, definition, good, bad, notice):
    tools = [custom("f", syntax, definition)]
    stream = await hermes.served.layer.start(
        Request("r", ChatPrompt(ASKED, tools), SamplingParams())
    )
    await read_all(stream)
    assert [notice in each for each in stream.notices] == [True] * bool(notice)
    hermes.task = hermes.served.backend.submissions[-1].task
    for text in good + bad:
        assert allows(hermes, hermes.calling("f", {"input": text}, tools)) == (text in good)


@pytest.mark.parametrize(
    ("tool", "words"),
    [
        (custom("f", "regex", "("), "the grammar of the tool 'f'"),
        (custom("f", "lark", "start: other"), "other is not defined"),
        (custom("f", "lark", 'start: ("a"'), "not closed"),
        (custom("f", "lark", "start: %json {}"), "not supported"),
        (custom("f", "lark", 'start: "a" start'), "no text"),
        (custom("f", "lark", "start: /(/"), "regex"),
        (custom("f", "lark", 'a: "a"\nstart'), "line 2 is not valid Lark at column 6"),
        (custom("f", "lark", 'start: "a"\nstart: "b"'), "start is defined twice"),
        (custom("f", "lark", 'start[lazy]: "a"'), r"\[lazy\] is not supported"),
        (custom("f", "lark", '%llguidance {}\nstart: "a"'), "%llguidance is not supported"),
        (custom("f", "lark", "start: X\n%import common.X"), "common.X is not defined"),
        (custom("f", "ebnf"), r"tools\[0\].custom.format"),
        ({"type": "custom", "custom": {}}, "needs a custom name"),
    ],
)
async def test_a_bad_custom_tool_is_refused(hermes, tool, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        await hermes.says("", ChatPrompt(ASKED, [tool]))
    assert caught.value.field == "tools"
