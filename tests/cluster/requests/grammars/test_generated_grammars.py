"""Generated constraints: a good one is never refused, and a bad one is refused with its reason."""

import functools
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from lockstep.cluster.requests.grammars.endings import can_end
from lockstep.cluster.requests.grammars.layouts import Layout
from lockstep.cluster.requests.grammars.schemas.finite import has_finite_instance
from lockstep.cluster.requests.parsers.formats import THOUGHT_FORMATS
from lockstep.cluster.requests.parsers.reply import Thinking
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.sampling import StructuredOutputsParams
from tests.support.fuzzing import fuzz
from tests.support.grammars import Compiler
from tests.support.json_values import json_values

THINK = THOUGHT_FORMATS["qwen3"]


@pytest.fixture(scope="module")
def compiler():
    compiler = Compiler()
    yield compiler
    compiler.close()


@functools.cache
def bytewise():
    return LLTokenizer("byte", slices=[])


def matches(grammar, text):
    matcher = LLMatcher(bytewise(), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


# An expression is its Lark text, and a function from the rules known to end to whether it does.
RULES = ("start", "a", "b")
LITERALS = ('"x"', '"|"', '"\\""', '"//"', '"#"', "/[(?*]/", "/\\//", '"x"i', '"a".."c"', "X")
OPTIONAL = ("({})?", "({})*", "[{}]", "({}){{0,2}}", "({}){{,2}}", "({}) ~ 0..2")
REQUIRED = ("({})", "({})+", "({}){{1,2}}", "({}){{10}}", "({}) ~ 1..2", "({}) ~ 2")


def joined(separator, test):
    def join(parts):
        text = separator.join(text for text, _ in parts)
        return f"({text})", lambda known: test(ends(known) for _, ends in parts)

    return join


def repeated(form, part):
    return form.format(part[0]), lambda known: form in OPTIONAL or part[1](known)


references = st.sampled_from(RULES).map(lambda name: (name, lambda known: name in known))
expressions = st.recursive(
    references | st.sampled_from(LITERALS).map(lambda text: (text, lambda _: True)),
    lambda inner: (
        st.lists(inner, min_size=2, max_size=3).map(joined(" ", all))
        | st.lists(inner, min_size=2, max_size=2).map(joined(" | ", any))
        | st.builds(repeated, st.sampled_from(OPTIONAL + REQUIRED), inner)
    ),
    max_leaves=5,
)


@fuzz(examples=150)
@given(
    st.tuples(*[st.lists(expressions, min_size=1, max_size=2)] * len(RULES)),
    st.sampled_from([" | ", "\n  | ", "  // a | start\n|", " -> b\n\t| "]),
    st.sampled_from(["", "?"]),
)
def test_a_grammar_can_end_just_when_a_naive_search_finds_an_end(bodies, bar, mark):
    rules = dict(zip(RULES, bodies, strict=True))
    lines = [f"{mark}{name}: {bar.join(text for text, _ in ways)}" for name, ways in rules.items()]
    known = set()
    for _ in RULES:
        known |= {name for name, ways in rules.items() if any(ends(known) for _, ends in ways)}
    assert can_end("\n".join([*lines, 'X: "y"'])) == ("start" in known)


@fuzz(examples=60)
@given(st.lists(st.text(max_size=4), min_size=1, max_size=4), st.text(max_size=2))
def test_any_choices_match_themselves_and_nothing_else(compiler, choices, other):
    grammar = compiler.constraint(StructuredOutputsParams(choice=choices))
    for text in (*choices, other, choices[0] + other):
        assert matches(grammar, text) == (text in choices)


LARK = [
    *RULES,
    *LITERALS,
    *'()[]|?*+~{}:,<>@!.-&\n"/\\# 0',
    "start:",
    "\na:",
    "\nX:",
    "::=",
    "root",
]
LARK += [
    "%json {}",
    "%json",
    "%ignore ",
    "%import common.WS\n",
    "%llguidance {}\n",
    "%regex",
    "<[1]>",
]
junk = st.lists(st.sampled_from(LARK), max_size=8).map("".join)
KEYWORDS = [
    *("type", "object", "array", "string", "integer", "properties", "required", "items", "enum"),
    *("$ref", "#", "#/$defs/a", "$defs", "a", "anyOf", "allOf", "oneOf", "minItems", "const"),
    *("maximum", "multipleOf", "pattern", "format", "additionalProperties", "x-guidance"),
    *("not", "if", "then", "propertyNames", "uniqueItems", "patternProperties", "discriminator"),
    *("minProperties", "maxLength", "dependencies", "unevaluatedProperties", "$id", "prefixItems"),
]
words = st.sampled_from(KEYWORDS)
constraints = st.one_of(
    st.builds(
        dict, grammar=st.builds("{}{}".format, st.sampled_from(["start: ", "root ::= "]), junk)
    ),
    st.builds(dict, grammar=junk),
    st.builds(dict, regex=junk),
    st.builds(dict, json_object=st.just(True), whitespace_pattern=junk),
    st.builds(
        dict,
        json=st.dictionaries(words, json_values(words), max_size=3),
        disable_additional_properties=st.booleans(),
    ),
)


@fuzz(examples=200)
@given(constraints, st.sampled_from([None, Thinking(THINK, is_open=True), Thinking(THINK)]))
def test_any_constraint_gives_a_grammar_that_loads_or_a_reason(compiler, options, thinking):
    try:
        grammar = compiler.constraint(StructuredOutputsParams(**options))
    except InvalidRequestError as error:
        assert error.field in ("grammar", "regex", "json")
        # That is said of a child that died, or that ran out of time on a multiple of millions.
        assert "nest too deeply" not in str(error) or "multipleOf" in str(options)
    else:
        matcher = LLMatcher(bytewise(), Layout(thinking, {}).answer(grammar), log_level=0)
        assert not matcher.is_error() or "token" in matcher.get_error(), matcher.get_error()


# A schema, and a function from a value of each definition to one of its own. None is no value.
def in_object(required, part):
    schema = {"type": "object", "properties": {"k": part[0]}, "required": ["k"] * required}
    return schema, lambda known: wrapped(part[1](known), lambda v: {"k": v}) if required else {}


def in_array(least, part):
    schema = {"type": "array", "items": part[0], "minItems": least}
    return schema, lambda known: wrapped(part[1](known), lambda v: [v]) if least else []


def wrapped(value, wrap):
    return None if value is None else wrap(value)


def either(one, other):
    def value(known):
        return other[1](known) if (first := one[1](known)) is None else first

    return {"anyOf": [one[0], other[0]]}, value


def reference(name):
    return {"$ref": f"#/$defs/{name}"}, lambda known: known.get(name)


schemas = st.recursive(
    st.sampled_from("ab").map(reference) | st.just(({"type": "integer"}, lambda _: 1)),
    lambda inner: (
        st.builds(in_object, st.booleans(), inner)
        | st.builds(in_array, st.integers(0, 1), inner)
        | st.builds(either, inner, inner)
    ),
    max_leaves=4,
)
# A definition that is only a reference to itself would send the validator round for ever.
definitions = st.builds(in_object, st.just(True), schemas)


@fuzz(examples=100)
@given(definitions, definitions)
def test_a_schema_has_a_finite_instance_just_when_one_can_be_built(a, b):
    schema, known = {"$ref": "#/$defs/a", "$defs": {"a": a[0], "b": b[0]}}, {}
    for _ in range(2):
        known = {"a": a[1](known), "b": b[1](known)}
    assert has_finite_instance(schema) == (known["a"] is not None), json.dumps(schema)
    if known["a"] is not None:
        jsonschema.Draft202012Validator(schema).validate(known["a"])
