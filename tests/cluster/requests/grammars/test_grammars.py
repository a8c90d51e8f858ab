"""The grammars that the engine is given, tried with llguidance's own matcher."""

import json
from unittest import mock

import psutil
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from lockstep.cluster.requests.bounds import limits
from lockstep.cluster.requests.grammars import trial
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.requests import ChatPrompt
from lockstep.protos.text.sampling import StructuredOutputsParams
from tests.support.backends import byte_level_tokenizer, collect, scripted_bundle, scripted_layer
from tests.support.grammars import Compiler

PERSON = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
NODE = {"type": "object", "properties": {"next": {"$ref": "#"}}}
LINK = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}


@pytest.fixture(scope="module")
def compiler():
    compiler = Compiler()
    yield compiler
    compiler.close()


def matches(grammar, text, tokenizer=None):
    tokenizer = tokenizer or byte_level_tokenizer()
    matcher = LLMatcher(LLTokenizer(tokenizer.to_str(), eos_token=0), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()


def nested_objects(depth):
    return {**PERSON, "properties": {"age": nested_objects(depth - 1)}} if depth else {}


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"json": PERSON}, json.dumps({"age": 3, "x": [1]}, indent=4), '{"age": "3"}'),
        ({"json": json.dumps(PERSON)}, '{"age":3}', "{}"),
        ({"json": PERSON, "disable_additional_properties": True}, '{"age":3}', '{"age":3,"x":1}'),
        ({"json": PERSON, "disable_any_whitespace": True}, '{"age":3}', '{"age": 3}'),
        ({"json": PERSON, "whitespace_pattern": r"\t"}, '{"age":\t3}', '{"age": 3}'),
        ({"json": NODE}, '{"next": {}}', '{"next": 1}'),
        ({"json": {**PERSON, "properties": {"age": LINK}}}, '{"age":{"age":null}}', '{"age":{}}'),
        ({"json": nested_objects(31)}, '{"age":' * 31 + "1" + "}" * 31, '{"age":1}'),
        ({"json_object": True}, '{"a": [1]}', "[1]"),
        ({"regex": r"\d{2}/[a-z]+"}, "12/ab", "12/"),
        ({"choice": ["a.b", 'é"\x7f\n😀']}, 'é"\x7f\n😀', "axb"),
        ({"grammar": 'start: "(" start? ")"'}, "(())", "(()"),
        ({"grammar": '?start: a\n?a: "a"'}, "a", "b"),
        ({"grammar": 'start[capture]: "a"'}, "a", "b"),
        ({"grammar": 'root ::= item ("," item)*\nitem ::= [a-c]'}, "a,c", "a,d"),
        ({"grammar": 'start: "a" <|im_start|>'}, "a<|im_start|>", "a"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_constraints(compiler, options, good, bad):
    grammar = compiler.constraint(StructuredOutputsParams(**options))
    assert matches(grammar, good)
    assert not matches(grammar, bad)


@pytest.mark.parametrize("run", [" " * 32, "\n" * 32, "\t" * 32, " \n" * 16, "\n" + " " * 31])
def test_whitespace_is_bounded_even_if_the_schema_asks_otherwise(compiler, run):
    schema = {**PERSON, "x-guidance": {"whitespace_pattern": r"\s+"}}
    for options in ({"json_object": True}, {"json": schema}):
        grammar = compiler.constraint(StructuredOutputsParams(**options))
        assert matches(grammar, '{"age": 3}')
        for text in ('@{"age":3}', '{@"age":3}', '{"age":@3}', '{"age":3}@'):
            assert not matches(grammar, text.replace("@", run))
    call = '[{"name": "f", "arguments": {"age":@3}}]'
    assert not matches(compiler.calls({"f": PERSON}, True), call.replace("@", run))


@pytest.mark.parametrize(
    "grammar",
    [
        *(f'start: "a" start{repeat}' for repeat in ("?", "*", "{0,2}", "{,2}", " ~ 0..2", " ~ 0")),
        'start: "a" [start start]',
        'start: "a" (start "b")*',
        'start: "a" (start | "b")',
        'start: "b" start  // one way\n  | "a" "b"?',
        'start: "a" b\nb: start |',
        'start: "a" b\n?b: /[(|"]/ start | c\nc[capture, max_tokens=9]: /b*/',
        'start: "a" b?\nb: %json {\n"title": "start: start",\n"enum": [1]\n} start',
        'start: "a" | "b" endless\nendless: "c" endless',
        'start: "a" "b"? -> start',
        'start: "a" b\nb: %lark {\nstart: "b"?\n}',
    ],
)
def test_a_recursive_grammar_that_can_end_is_taken(compiler, grammar):
    compiled = compiler.constraint(StructuredOutputsParams(grammar=grammar))
    assert matches(compiled, "a") or matches(compiled, "ab")


def chain(link, end):
    return "\n".join([*(link.format(i, i + 1) for i in range(9000)), end.format(9000)])


REFERENCES = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)} | {"5000": {}}


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("not valid JSON", {"json": "{"}),
        ("nested", {"json": "[" * 100_000}),
        ("array", {"json": {"dependentRequired": {"a": {"$ref": "#"}}}}),
        ("schema object", {"json": "[]"}),
        ("Invalid type", {"json": {"type": "thing"}}),
        ("Unsatisfiable", {"json": {"type": "integer", "minimum": 5, "maximum": 1}}),
        ("uniqueItems", {"json": {"type": "array", "uniqueItems": True}, "strict": True}),
        ("unclosed group", {"json": {"type": "string", "pattern": "("}}),
        ("missing", {"json": {"$ref": "#/$defs/missing"}}),
        ("without end", {"json": {**NODE, "required": ["next"]}}),
        ("without end", {"json": {"type": "array", "items": {"$ref": "#"}, "minItems": 1}}),
        ("nested", {"json": nested_objects(40)}),
        ("limit", {"json": {"description": "a" * limits.MAX_GRAMMAR_CHARS}}),
        ("unclosed group", {"regex": "("}),
        ("no text matches", {"regex": r"[^\s\S]"}),
        ("empty", {"choice": []}),
        ("GBNF", {"grammar": "root ::= missing"}),
        ("without end", {"grammar": 'start: "a" start'}),
        ("without end", {"grammar": 'start: "a" b+\nb: "(" (b | start) ")"  # | "c"\n  | "|" b'}),
        ("without end", {"grammar": 'root ::= "[" item "]"\nitem ::= "x" root'}),
        ("unknown special token", {"grammar": "start: <nothing>"}),
        # Each of these overflows llguidance's stack.
        ("too complex", {"grammar": "start: a0\n" + chain('a{}: "x" a{}', 'a{}: "y"')}),
        ("too complex", {"grammar": "start: A0\n" + chain('A{}: "x" A{}', 'A{}: "y"')}),
        ("too complex", {"json": {"$ref": "#/$defs/0", "$defs": REFERENCES}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_with_the_reason(compiler, reason, options):
    with pytest.raises(InvalidRequestError, match=reason) as caught:
        compiler.constraint(StructuredOutputsParams(**options))
    assert caught.value.field in options


@pytest.mark.parametrize("error", [KeyError("k"), OverflowError("big"), BaseException("panic")])
def test_an_error_in_lowering_is_reported_as_itself(monkeypatch, error):
    monkeypatch.setattr(trial, "lower", mock.Mock(side_effect=error))
    _, problem = trial.answer("lower", ["{}"], True)
    assert f"{type(error).__name__}: {error}" in problem


def test_the_checker_passes_on_an_error_and_does_not_call_it_too_complex(compiler):
    _, problem = compiler._checker.ask("lower", ("{",), True)
    assert "JSONDecodeError" in problem and "too complex" not in problem


def test_the_limit_on_size_counts_only_what_the_sender_wrote(compiler):
    def of_size(chars):
        schema = {"title": "é" * (chars - len('{"title":""}'))}
        return [
            lambda: compiler.constraint(StructuredOutputsParams(json=schema)),
            lambda: compiler.arguments(schema),
            lambda: compiler.calls({"f": schema}, True),
            lambda: compiler.constraint(StructuredOutputsParams(choice=["é" * (chars - 1), "a"])),
        ]

    assert all(compile_it() for compile_it in of_size(limits.MAX_GRAMMAR_CHARS))
    for compile_it in of_size(limits.MAX_GRAMMAR_CHARS + 1):
        with pytest.raises(InvalidRequestError, match=f"has {limits.MAX_GRAMMAR_CHARS + 1} char"):
            compile_it()


def test_a_slow_grammar_is_cut_off_and_no_process_is_left(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GRAMMAR_CPU_S", 0.3)
    before = set(psutil.Process().children())
    compiler = Compiler()
    with pytest.raises(InvalidRequestError, match="too complex"):
        compiler.constraint(StructuredOutputsParams(regex="a?" * 100_000))
    assert matches(compiler.constraint(StructuredOutputsParams(regex="a")), "a")
    compiler.close()
    assert set(psutil.Process().children()) <= before


def test_forced_calls_follow_each_tool_s_own_schema(compiler):
    def taking(kind):
        return {"properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"type": kind}}}

    def calls(*pairs):
        return json.dumps([{"name": name, "arguments": {"x": x}} for name, x in pairs])

    tools = {"f": taking("integer"), 'g"é': taking("string")}
    assert matches(compiler.calls(tools, True), calls(("f", 1), ('g"é', "a")))
    for wrong in (calls(), calls(("f", "a")), calls(("h", 1))):
        assert not matches(compiler.calls(tools, True), wrong)
    assert not matches(compiler.calls(tools, False), calls(("f", 1), ("f", 1)))
    assert matches(compiler.arguments(tools["f"]), '{"x": 1}')
    assert not matches(compiler.arguments(tools["f"]), '{"y": 1}')


@pytest.mark.parametrize("add_tags", [None, Tokenizer.add_tokens, Tokenizer.add_special_tokens])
@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
async def test_a_grammar_holds_once_the_model_has_thought(parser, add_tags):
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    if add_tags:
        add_tags(tokenizer, ["<think>", "</think>"])
    thought, answer = "<think>\na < 😀</think>\n\n", '{"age": 3}'
    served = scripted_layer(
        thought + answer, RequestConfig(reasoning_parser=parser), scripted_bundle(tokenizer)
    )
    messages = [{"role": "user", "content": "Hi"}]
    tool = {"type": "function", "function": {"name": "f", "parameters": PERSON}}
    for chat, constraint in (
        (ChatPrompt(messages), StructuredOutputsParams(json=PERSON)),
        (ChatPrompt(messages), StructuredOutputsParams(choice=[answer])),
        (ChatPrompt(messages), StructuredOutputsParams(regex=r'\{"age": \d\}')),
        (ChatPrompt(messages, [tool], tool), None),
    ):
        [choice] = (await collect(served.layer, chat, structured_outputs=constraint)).choices
        assert choice.reasoning == "\na < 😀"
        assert (choice.text or choice.tool_calls[0].arguments) == answer
        grammar = served.backend.submissions[-1].task.grammar
        assert matches(grammar, thought + answer, tokenizer)
        assert not matches(grammar, thought + "x", tokenizer)
        assert matches(grammar, answer, tokenizer) == (parser == "qwen3")
    served.layer.close()
