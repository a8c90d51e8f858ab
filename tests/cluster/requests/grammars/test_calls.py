"""Tools beside constraints, strict tools, and replies that are cut short or meet a stop."""

import json
import os
import signal

import pytest
from tokenizers import AddedToken, Tokenizer

from lockstep.cluster.requests.bounds.limits import MAX_GRAMMAR_CHARS
from lockstep.cluster.requests.grammars import checker as checker_module
from lockstep.cluster.requests.grammars.checker import GrammarChecker
from lockstep.cluster.requests.parsers.formats import CALL_FORMATS
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import InvalidRequestError, UnavailableError
from lockstep.protos.text.requests import ChatPrompt, Request
from lockstep.protos.text.sampling import SamplingParams, StructuredOutputsParams
from tests.support.backends import (
    byte_level_tokenizer,
    collect,
    read_all,
    scripted_bundle,
    scripted_layer,
)
from tests.support.grammars import Writer

HI = [{"role": "user", "content": "Hi"}]
AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
NAME = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
SPELLINGS = {
    "hermes": '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>',
    "llama3_json": '{{"name": "{}", "parameters": {}}}',
    "llama3_json tagged": '<|python_tag|>{{"name": "{}", "parameters": {}}}',
    "mistral": '[TOOL_CALLS] [{{"name": "{}", "arguments": {}}}]',
    "mistral bare": "[TOOL_CALLS]{}[ARGS]{}",
}
GOOD, BAD = '{"age": 3}', '{"age": "3"}'


def tool(name, parameters=AGE, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


class Model:
    """A server whose model tries to say a text, and is held to the request's grammar."""

    def __init__(self, spelling, markers_are_tokens=True, **config):
        self.tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
        if markers_are_tokens:
            self.tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>", "<b>"])
            self.tokenizer.add_special_tokens([AddedToken("[ARGS]", special=True)])
        parser = self.parser = spelling.split()[0]
        config = RequestConfig(tool_call_parser=parser, enable_auto_tool_choice=True, **config)
        self.served = scripted_layer("", config, scripted_bundle(self.tokenizer))
        self.writer = Writer(self.served.bundle)
        self.call = SPELLINGS[spelling].format

    async def says(self, text, chat, **options):
        """The reasoning, content and calls. None if the grammar forbids the text."""
        self.served.backend.script = text
        [self.choice] = (await collect(self.served.layer, chat, **options)).choices
        grammar = self.served.backend.submissions[-1].task.grammar
        if grammar and not self.writer.allows(grammar, self.tokenizer.encode(text).ids):
            return None
        calls = [(call.name, call.arguments) for call in self.choice.tool_calls]
        return self.choice.reasoning, self.choice.text, calls


@pytest.fixture(scope="module", params=[*SPELLINGS, "hermes spelled"])
def model(request):
    spelling = request.param.removesuffix(" spelled")
    model = Model(spelling, spelling == request.param, reasoning_parser="qwen3")
    yield model
    model.served.layer.close()


pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("parallel", [True, False])
async def test_tools_beside_a_schema_give_a_call_or_the_schema(model, parallel):
    chat = ChatPrompt(HI, [tool("f"), tool("g")], parallel_tool_calls=parallel)
    wanted = StructuredOutputsParams(json=NAME, disable_additional_properties=True)
    schema = {"structured_outputs": wanted}
    for thought, tagged in (("", ""), ("Hm", "<think>Hm</think>\n\n")):
        said = await model.says(tagged + model.call("g", GOOD), chat, **schema)
        assert said == (thought, "", [("g", GOOD)])
        assert model.choice.finish_reason == "tool_calls"
        answer = '{"name": "Ann"}'
        assert await model.says(tagged + answer, chat, **schema) == (thought, answer, [])
        for wrong in ("Hello", "{}", model.call("h", GOOD), model.call("f", BAD)):
            assert await model.says(tagged + wrong, chat, **schema) is None


async def test_a_strict_tool_is_enforced_once_a_call_begins(model):
    chat = ChatPrompt(HI, [tool("f", strict=True), tool("odd", {"properties": {"a": 7}})])
    assert await model.says("A < b, <b> {}", chat) == ("", "A < b, <b> {}", [])
    assert await model.says(model.call("f", GOOD), chat) == ("", "", [("f", GOOD)])
    assert await model.says(model.call("odd", BAD), chat) == ("", "", [("odd", BAD)])
    said = await model.says("<think>Hm</think>\n\n" + model.call("f", GOOD), chat)
    assert (said[0], said[2]) == ("Hm", [("f", GOOD)])
    for before in ("", " ", "<think>Hm</think>\n\n"):
        for wrong in (model.call("f", BAD), model.call("f", '{"age": 3, "x": 1}')):
            assert await model.says(before + wrong, chat) is None
    assert await model.says(model.call("f", BAD), ChatPrompt(HI, [tool("f")])) is not None


async def test_sets_are_enforced_in_a_call_and_in_the_answer_beside_it(model):
    schema = {
        "type": "object",
        "properties": {"s": {"type": "array", "uniqueItems": True, "items": {"enum": [1, 2]}}},
    }
    chat, good, bad = (
        ChatPrompt(HI, [tool("f", schema), tool("g")]),
        '{"s": [2, 1]}',
        '{"s": [1, 1]}',
    )
    for wanted, answer in ((schema, good), (NAME, '{"name": "Ann"}')):
        options = {
            "structured_outputs": StructuredOutputsParams(
                json=wanted, disable_additional_properties=True
            )
        }
        for name, arguments in (("f", good), ("g", GOOD)):
            assert await model.says(model.call(name, arguments), chat, **options) == (
                "",
                "",
                [(name, arguments)],
            )
        assert await model.says(answer, chat, **options) == ("", answer, [])
        for wrong in (
            model.call("f", bad),
            bad,
            " " + answer,
            answer + " ",
            answer.replace(" ", "  "),
        ):
            assert await model.says(wrong, chat, **options) is None


async def test_allowed_tools_are_all_that_may_be_called(model):
    tools = [tool("f"), tool("g")]
    chat = ChatPrompt(HI, tools, allowed("auto", "g"))
    assert await model.says("Hello", chat) == ("", "Hello", [])
    assert await model.says(model.call("g", GOOD), chat) == ("", "", [("g", GOOD)])
    assert await model.says(model.call("f", GOOD), chat) is None
    chat = ChatPrompt(HI, tools, allowed("required", "g"))
    assert await model.says(model.call("g", GOOD), chat) == ("", "", [("g", GOOD)])
    for wrong in ("Hello", model.call("f", GOOD)):
        assert await model.says(wrong, chat) is None


async def test_an_enforced_call_that_is_cut_leaves_no_text_and_no_half(model):
    chat, text = ChatPrompt(HI, [tool("f", strict=True)]), model.call("f", GOOD)
    ids = model.tokenizer.encode(text).ids
    for count in range(1, len(ids)):
        _, content, calls = await model.says(text, chat, max_tokens=count)
        assert calls in ([], [("f", GOOD)])
        # Until its marker or its name is whole, the text may be an answer.
        assert not content or not has_begun(model.tokenizer.decode(ids[:count], False))


def has_begun(text):
    return any(sign in text for sign in ("<tool_call>", "[TOOL_CALLS]", '"f"'))


@pytest.fixture(scope="module")
def hermes():
    model = Model("hermes", reasoning_parser="qwen3")
    yield model
    model.served.layer.close()


async def test_a_forced_call_outranks_a_schema_and_is_never_half_there(hermes):
    call, schema = hermes.call("f", GOOD), StructuredOutputsParams(json=NAME)
    for choice, text in (("required", f"{call}\n{call}"), (tool("f"), call)):
        chat, counts = ChatPrompt(HI, [tool("f")], choice), set()
        for max_tokens in range(1, len(hermes.tokenizer.encode(text).ids) + 1):
            said = await hermes.says(text, chat, max_tokens=max_tokens, structured_outputs=schema)
            assert said[1] == "" and set(said[2]) <= {("f", GOOD)}
            counts.add(len(said[2]))
        assert counts == ({0, 1, 2} if choice == "required" else {0, 1})


async def test_text_and_calls_beside_a_grammar(hermes):
    chat, call = ChatPrompt(HI, [tool("f", strict=True)]), hermes.call("f", GOOD)
    said = await hermes.says(f"Sure. {call}\n{call} Done", chat)
    assert said == ("", "Sure.  Done", [("f", GOOD)] * 2)
    schema = {"structured_outputs": StructuredOutputsParams(json=NAME)}
    for options in ({}, schema):
        assert await hermes.says(f"<think>Hm{call}", chat, **options) == ("Hm", "", [("f", GOOD)])
    quoted = json.dumps({"name": "<tool_call>{}"})
    await hermes.says(quoted, chat, **schema)
    assert (hermes.choice.text, hermes.choice.tool_calls) == (quoted, [])


@pytest.mark.parametrize("constraint", [None, StructuredOutputsParams(json=NAME)])
@pytest.mark.parametrize("following", [" tags", "`", ", or", " (é)", "é", "SECOND"])
async def test_a_thought_may_speak_of_a_marker_without_making_a_call(model, following, constraint):
    chat, options = ChatPrompt(HI, [tool("f", strict=True)]), {"structured_outputs": constraint}
    if not (form := CALL_FORMATS[model.parser]).marks_calls:
        pytest.skip("only the start of the answer can begin a call in this format")
    thought = f"I use {form.opening}{following.replace('SECOND', form.closing)} here. " * 2
    good, bad, answer = model.call("f", GOOD), model.call("f", BAD), '{"name": "Ann"}'
    for ending in ("</think>\n\n", ""):
        said = await model.says(f"<think>{thought}{ending}{good}", chat, **options)
        assert said == (thought, "", [("f", GOOD)])
        assert await model.says(f"<think>{thought}{ending}{bad}", chat, **options) is None
    said = await model.says(f"<think>{thought}</think>\n\n{answer}", chat, **options)
    assert (said[0], said[1].strip(), said[2]) == (thought, answer, [])
    for before in ("", "<think>Hm</think>\n\n", "So <think>"):
        assert await model.says(before + thought, chat, **options) is None


@pytest.mark.parametrize(
    ("option", "rule", "served"),
    [
        ("lenient", {"type": "array", "uniqueItems": True}, True),
        ("lenient", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, True),
        ("coerce_one_of", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, True),
        ("coerce_one_of", {"type": "array", "uniqueItems": True}, False),
    ],
)
async def test_a_schema_s_own_waiver_outranks_strict(hermes, option, rule, served):
    schema = {"properties": {"a": rule}, "x-guidance": {option: True}}
    for chat, constraint in (
        ("Hi", StructuredOutputsParams(json=schema, strict=True)),
        (ChatPrompt(HI, [tool("f", schema, strict=True)], "required"), None),
    ):
        if served:
            assert "not enforced" in await notices_of(hermes, chat, structured_outputs=constraint)
        else:
            with pytest.raises(InvalidRequestError, match="is strict"):
                await notices_of(hermes, chat, structured_outputs=constraint)


async def test_a_grammar_that_is_too_slow_for_the_router_fails_only_its_request(hermes):
    ambiguous = StructuredOutputsParams(grammar='start: e\ne: e e | "~"')
    with pytest.raises(InvalidRequestError, match="probably ambiguous"):
        await hermes.says("~" * 1000, "Hi", structured_outputs=ambiguous, stop="x")
    said = await hermes.says("~~x", "Hi", stop="x")
    assert said == ("", "~~", [])


async def test_a_rule_that_is_not_enforced_is_named_or_under_strict_refused(hermes):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}

    def requests(strict):
        constraint = StructuredOutputsParams(json=schema, strict=strict)
        yield Request("r", "Hi", SamplingParams(structured_outputs=constraint))
        chat = ChatPrompt(HI, [tool("f", schema, strict=strict)], "required")
        yield Request("r", chat, SamplingParams())

    for request in requests(False):
        stream = await hermes.served.layer.start(request)
        await read_all(stream)
        [notice] = stream.notices
        assert "uniqueItems at #/properties/a" in notice and "not enforced" in notice
    for request in requests(True):
        with pytest.raises(InvalidRequestError, match="uniqueItems at #/properties/a"):
            await hermes.served.layer.start(request)


async def notices_of(model, chat, **options):
    stream = await model.served.layer.start(Request("r", chat, SamplingParams(**options)))
    await read_all(stream)
    return " ".join(stream.notices)


@pytest.mark.parametrize("constraint", [None, StructuredOutputsParams(json=NAME)])
@pytest.mark.parametrize(
    ("schema", "notice"),
    [
        ({"properties": {"a": {"uniqueItems": True}}}, "uniqueItems at #/properties/a"),
        ({"properties": {"a": {"$ref": "#/nowhere"}}}, "no tool's schema is enforced"),
        ({"properties": {"a": 7}}, "no tool's schema is enforced"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "without end"),
        ({"title": "a" * MAX_GRAMMAR_CHARS}, "no tool's schema is enforced"),
    ],
)
async def test_auto_serves_any_strict_tool_with_a_notice(hermes, schema, notice, constraint):
    chat = ChatPrompt(HI, [tool("f", schema, strict=True)])
    options = {"structured_outputs": constraint, "truncate_prompt_tokens": 9}
    assert notice in await notices_of(hermes, chat, **options)
    assert await hermes.says(hermes.call("f", "{}"), chat, **options) == ("", "", [("f", "{}")])
    assert await hermes.says(hermes.call("g", "{}"), chat, **options) is None


async def test_a_constraint_that_cannot_go_with_calls_gives_the_answer(hermes):
    chat, wanted = (
        ChatPrompt(HI, [tool("f")]),
        StructuredOutputsParams(regex="a", whitespace_pattern="("),
    )
    assert "no tool can be called" in await notices_of(hermes, chat, structured_outputs=wanted)
    assert await hermes.says("a", chat, structured_outputs=wanted) == ("", "a", [])


async def test_ignore_eos_outranks_a_strict_tool(hermes):
    chat = ChatPrompt(HI, [tool("f", strict=True)])
    assert "not enforced under ignore_eos" in await notices_of(hermes, chat, ignore_eos=True)
    assert not hermes.served.backend.submissions[-1].task.grammar


@pytest.mark.parametrize(
    "choice",
    [allowed("auto", "h"), allowed("required"), allowed("any", "f"), {"type": "allowed_tools"}],
)
async def test_bad_allowed_tools_are_refused(hermes, choice):
    with pytest.raises(InvalidRequestError) as caught:
        await hermes.says("", ChatPrompt(HI, [tool("f")], choice))
    assert caught.value.field == "tool_choice"


@pytest.mark.parametrize("by_id", [True, False])
@pytest.mark.parametrize(
    ("constraint", "text", "include", "expected", "cut"),
    [
        ({"regex": r"a\.b"}, "a.b", False, "a.b", False),
        ({"regex": r"a\.b(\.c)?"}, "a.b.c", False, "a.b", True),
        ({"regex": r"(a\.a\.)+"}, "a.a.a.a.", True, "a.a.", True),
        ({"choice": ["a.b"]}, "a.b", True, "a.b", False),
        ({"json": NAME}, '{"name": "A. B"}', False, '{"name": "A. B"}', False),
    ],
)
async def test_stop_means_that_the_reply_matches(
    hermes, by_id, constraint, text, include, expected, cut
):
    stop = hermes.tokenizer.token_to_id(".") if by_id else "."
    options = {"stop_token_ids" if by_id else "stop": [stop], "include_stop_str_in_output": include}
    for chat, thought in (("Hi", ""), (ChatPrompt(HI), "<think>So.</think>\n\n")):
        wanted = StructuredOutputsParams(**constraint)
        said = await hermes.says(thought + text, chat, structured_outputs=wanted, **options)
        assert said[1] == expected
        assert (hermes.choice.finish_reason, hermes.choice.stop_reason) == (
            "stop",
            stop if cut else None,
        )


async def test_a_stop_ends_text_but_not_a_strict_call(hermes):
    chat, call = ChatPrompt(HI, [tool("f", strict=True)]), hermes.call("f", GOOD)
    assert await hermes.says(f"{call}So\nmore", chat, stop="\n") == ("", "So", [("f", GOOD)])


@pytest.mark.parametrize(
    ("stop", "include", "expected"),
    [
        ("<|im_start|>", False, "a\n"),
        ("<|im_start|>", True, "a\n<|im_start|>"),
        ("\n<|im_start|>b", False, "a"),
        ("<|im_start|>c", False, "a\nb"),
        ("<|im_start|>x", False, None),
        ("start", False, None),
    ],
)
async def test_a_stop_string_may_hold_a_hidden_token(hermes, stop, include, expected):
    options = {"stop": stop, "include_stop_str_in_output": include}
    _, text, _ = await hermes.says("a\n<|im_start|>b<|im_start|>c<|im_start|>", "Hi", **options)
    assert (text, hermes.choice.stop_reason) == (expected or "a\nbc", expected and stop)


@pytest.mark.parametrize(
    ("signals", "served"),
    [([signal.SIGKILL] * 3, True), ([signal.SIGABRT], True), ([signal.SIGTERM] * 5, False)],
)
async def test_a_checker_that_is_killed_blames_no_grammar(monkeypatch, signals, served):
    checker, take, signals = (
        GrammarChecker(scripted_bundle().tokenizer),
        GrammarChecker._take,
        [*signals],
    )

    def take_and_kill(self):
        child = take(self)
        if signals:
            os.kill(child.pid, signals.pop())
            child.wait()
        return child

    monkeypatch.setattr(GrammarChecker, "_take", take_and_kill)
    if not served:
        with pytest.raises(UnavailableError):
            checker.check('start: "a"', True)
    assert checker.check('start: "a"', True)[1] == ""
    checker.close()


async def test_a_checker_that_is_stopped_is_replaced(monkeypatch):
    checker, take, taken = GrammarChecker(scripted_bundle().tokenizer), GrammarChecker._take, []

    def take_and_stop_the_first(self):
        monkeypatch.setattr(checker_module, "_SILENCE_S", 600)
        taken.append(take(self))
        if len(taken) == 1:
            os.kill(taken[0].pid, signal.SIGSTOP)
            os.waitpid(taken[0].pid, os.WUNTRACED)
            monkeypatch.setattr(checker_module, "_SILENCE_S", 0.01)
        return taken[-1]

    monkeypatch.setattr(GrammarChecker, "_take", take_and_stop_the_first)
    assert checker.check('start: "a"', True)[1] == ""
    assert [child.poll() for child in taken] == [-signal.SIGKILL, None]
    checker.close()
