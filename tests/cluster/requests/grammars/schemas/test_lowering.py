"""Schemas in the shapes that pydantic, zod and people write, against `jsonschema` and `re`."""

import functools
import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from lockstep.cluster.requests.grammars.schemas.lookaheads import without_lookaheads
from lockstep.cluster.requests.grammars.schemas.lowering import lower
from lockstep.cluster.requests.grammars.schemas.sets import whole_grammar
from tests.support.fuzzing import fuzz

INT, TEXT = {"type": "integer"}, {"type": "string"}
UUID = "123e4567-e89b-42d3-a456-426614174000"
ZOD_EMAIL = r"^(?:[\w'+\-]+\.)*[\w'+\-]*[\w+-]@(?:[A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@functools.cache
def bytewise():
    return LLTokenizer("byte", slices=[])


def lowered(schema, closed=True):
    """A test of one value, and the keywords that are named."""
    result, gaps = lower(json.loads(json.dumps(schema)), closed, "d")
    start = LLMatcher(bytewise(), whole_grammar(result, {"whitespace_pattern": " "}), log_level=0)
    assert not start.is_error() or "Unsatisfiable" in start.get_error(), start.get_error()

    def allows(value):
        matcher, text = start.deep_copy(), json.dumps(value, ensure_ascii=False)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return allows, [gap.keyword for gap in gaps]


def record(optional="", **properties):
    needed = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": needed}


def keyed(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": INT, **more}


def string(**rules):
    return {"type": "string", **rules}


def a_set(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


FLAGS = a_set({"type": "boolean"})
TAGGED = {
    "oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}],
    "discriminator": {"propertyName": "k"},
    "$defs": {
        "A": record("kn", k={"const": "a"}, n={"$ref": "#", "description": "Itself"}),
        "B": record("k", k={"enum": ["b", "c"]}),
    },
}
ENFORCED = {
    "closed": (record(a=INT), [{"a": 1}], [{"a": 1, "b": 2}]),
    "closed-inside": (
        record(a={"items": record(b=INT)}),
        [{"a": [{"b": 1}]}],
        [{"a": [{"b": 1, "c": 1}]}],
    ),
    "left-open": ({**record(a=INT), "additionalProperties": True}, [{"a": 1, "b": 2}], [{}]),
    "listed-objects": (
        {**record(a=INT), "enum": [{"a": 1, "b": 2}]},
        [{"a": 1, "b": 2}],
        [{"a": 1}],
    ),
    "draft-7-anchor": (
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "definitions": {"n": {"$id": "#n", **INT}},
            **record(a={"$ref": "#n"}),
        },
        [{"a": 1}],
        [{"a": "1"}],
    ),
    "any-object": ({"type": "object"}, [{"a": {"b": 1}}], [1]),
    "required-only": ({**record(a=INT), "required": ["a", "b"]}, [{"a": 1, "b": 2}], [{"a": 1}]),
    "intersection": (
        {"allOf": [record(a=record(x=INT)), record(a=record(y=INT), b=INT)]},
        [{"a": {"x": 1, "y": 2}, "b": 2}],
        [{"a": {"x": 1, "y": 2}, "b": 2, "c": 3}],
    ),
    "extension": (
        {"$ref": "#/$defs/A", **record(b=INT), "$defs": {"A": record(a=INT)}},
        [{"a": 1, "b": 2}],
        [{"a": 1, "b": 2, "c": 3}, {"b": 2}],
    ),
    "unevaluated": (
        {"allOf": [record(a=INT)], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"a": 1, "b": 2}],
    ),
    "pointer": (
        record(a={"oneOf": [INT]}, b={"$ref": "#/properties/a/oneOf/0"}),
        [{"a": 1, "b": 2}],
        [{"a": 1, "b": ""}],
    ),
    "anchor": ({"$ref": "#n", "$defs": {"x": {"$anchor": "n", **INT}}}, [1], [""]),
    "id": (
        {"$id": "https://example.com/s", "$ref": "n", "$defs": {"x": {"$id": "n", **INT}}},
        [1],
        [""],
    ),
    "keyword-as-key": (
        record(format=INT, uniqueItems=INT),
        [{"format": 1, "uniqueItems": 2}],
        [{}],
    ),
    "any-key": (keyed(TEXT), [{"a": 1}], [{"a": ""}]),
    "enum-key": (keyed({"enum": ["a", "b"]}), [{}, {"b": 1}], [{"c": 1}]),
    "enum-key-count": (keyed({"enum": [*"abc"]}, minProperties=2), [{"a": 1, "c": 1}], [{"a": 1}]),
    "short-key": (keyed(string(minLength=2, maxLength=3)), [{"ab": 1}], [{"a": 1}, {"abcd": 1}]),
    "uuid-key": (keyed({"format": "uuid", "pattern": "^[0-9a-f-]+$"}), [{UUID: 1}], [{"a": 1}]),
    "zod-email-key": (
        keyed(string(format="email", pattern=ZOD_EMAIL)),
        [{"a.b@c.co.uk": 1}],
        [{"a": 1}, {"a@b": 1}, {"a..b@c.de": 1}],
    ),
    "url-key": (keyed({"format": "uri", "maxLength": 2083}), [{"https://a.b/c": 1}], [{"a": 1}]),
    "pattern-key": (
        {"patternProperties": {"^a+$": INT}, "propertyNames": {"maxLength": 2}},
        [{"aa": 1}],
        [{"aaa": 1}, {"b": 1}, {"a": ""}],
    ),
    "unknown-format": (string(format="path"), ["a b"], [1]),
    "uuid4": (string(format="uuid4"), [UUID], [UUID.replace("-4", "-1")]),
    "date": (string(format="date"), ["2024-02-29", "2000-02-29"], ["2023-02-29", "0000-01-01"]),
    "not-ahead": (string(pattern="^(?!x)[a-z]+$"), ["ax"], ["xa", "A"]),
    "password": (string(pattern=r"^(?=.*[A-Z])(?=.*\d).+$", minLength=3), ["1aA"], ["aaA", "1A"]),
    "decimal": (
        string(pattern=r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)$"),
        ["-123.45", "7"],
        ["-", "1.234", "1234.5"],
    ),
    "javascript": (string(pattern=r"^[^][\w-.]{\<[[](?<n>a)$"), ["\n-{<[a"], ["\n,{<[a"]),
    "tagged": (TAGGED, [{"k": "a", "n": {"k": "c"}}], [{}, {"k": "b", "n": {"k": "a"}}]),
    "one-of-shapes": ({"oneOf": [record(a=INT), record(b=INT)]}, [{"a": 1}], [{"a": 1, "b": 1}]),
    "one-of-keys": (
        {**record("ab", a=INT, b=INT), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "one-of-ranges": ({"oneOf": [{**INT, "maximum": 9}, {**INT, "minimum": 5}]}, [4, 10], [5, 9]),
    "one-of-lengths": ({"oneOf": [TEXT, string(maxLength=1)]}, ["ab"], ["a"]),
    "undefined": ({"anyOf": [{"not": {}}, TEXT]}, [""], [1]),
    "not": (string(**{"not": {"enum": ["a.", "b"]}}), ["ax", "bb"], ["a.", "b"]),
    "if": (
        {**record("b", a=INT, b=INT), "if": record(a={"const": 1}), "then": {"required": ["b"]}},
        [{"a": 2}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "dependent": (
        {**record("ab", a=INT, b=INT), "dependentRequired": {"a": ["b"]}},
        [{"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "set-of-few": (a_set({"enum": [*"abc"]}), [[], ["c", "a"]], [["a", "a"]]),
    "set-of-flags": (a_set({"type": "boolean"}, minItems=1), [[True, False]], [[], [True, True]]),
    "set-of-64": (
        a_set({**INT, "minimum": 0, "exclusiveMaximum": 64}),
        [[63, 1, 12]],
        [[1, 1], [64]],
    ),
    "set-in-union": (
        {
            "anyOf": [
                record(a=INT),
                record("ac", a=TEXT, b=FLAGS, c=INT),
                {"items": TEXT, "type": "array"},
                FLAGS,
            ]
        },
        [{"a": 1}, {"b": [True]}, {"a": "", "b": [], "c": 1}, ["a"], [False, True]],
        [{"b": [True, True]}, {"a": ""}, {"b": [], "d": 1}],
    ),
    "set-in-collections": (
        {
            "type": "array",
            "maxItems": 2,
            "items": {"type": "object", "additionalProperties": FLAGS},
        },
        [[], [{}, {"a": [True], "b": [True]}]],
        [[{}, {}, {}], [{"a": [True, True]}]],
    ),
    "set-of-one": (a_set(INT, maxItems=1), [[1]], [[1, 1]]),
    "float64": ({"type": "number", "minimum": -1.79e308, "maximum": 1.79e308}, [-2.5], [""]),
    "int64": ({**INT, "minimum": -(2**63), "maximum": 2**64}, [10**16], [2**65]),
    "past-floats": ({**INT, "maximum": 2**60 - 1}, [2**59], [2**60]),
    "long-list": ({"type": "array", "items": INT, "maxItems": 10**6}, [[1, 2]], [[""]]),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_what_can_be_enforced_is(name):
    schema, good, bad = ENFORCED[name]
    allows, named = lowered(schema)
    assert named == []
    assert [value for value in good + bad if allows(value)] == good


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        ({"allOf": [FLAGS, {"minItems": 1}]}, "uniqueItems", [True], []),
        (a_set(INT), "uniqueItems", [1, 2], [""]),
        ({"oneOf": [INT, {"type": "number"}]}, "oneOf", 1.5, ""),
        ({"oneOf": [record(a=INT), record("b", a=INT, b=INT)]}, "oneOf", {"a": 1}, {}),
        (string(pattern=r"^(a)\1$", maxLength=2), "pattern", "aa", "aaa"),
        (string(pattern="(?<!a)b"), "pattern", "b", 1),
        ({"type": "array", "contains": INT}, "contains", [1], 1),
        ({"type": "object", "minProperties": 2}, "minProperties", {"a": 1, "b": 1}, {"a": 1}),
        (keyed({"enum": [1, 2], **INT}), "propertyNames", {"1": 1}, {"3": 1}),
        ({"patternProperties": {"a": INT, "b": INT}}, "patternProperties", {"a": 1}, {"a": ""}),
    ],
)
def test_the_rest_is_named_and_the_rules_beside_it_hold(schema, keyword, good, bad):
    allows, named = lowered(schema)
    assert named == [keyword]
    assert allows(good) and not allows(bad)


def test_objects_stay_open_unless_asked():
    allows, _ = lowered(record(a=INT), closed=False)
    assert allows({"a": 1, "b": 2})


patterns = st.recursive(
    st.sampled_from(["a", "b", ".", "[^a]", r"\d", "^", "$"]),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("(?:{}|{})".format, inner, inner)
        | st.builds(
            str.format, st.sampled_from(["(?={})", "(?!{})", "({})*", "({}){{1,2}}"]), inner
        )
    ),
    max_leaves=6,
)


@fuzz(examples=80)
@given(patterns, st.lists(st.text("ab1é", max_size=4), min_size=5, max_size=5))
def test_a_pattern_without_its_look_aheads_matches_the_same_texts(pattern, texts):
    if (plain := without_lookaheads(pattern)) is not None:
        allows, _ = lowered(string(pattern=plain))
        assert list(map(allows, texts)) == [bool(re.search(pattern, text)) for text in texts]


scalars = st.sampled_from([None, True, 0, 1, 2, 1.5, "", "a", "ab"])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def schemas_of(inner):
    rules = {
        "type": st.sampled_from(TYPES),
        "enum": st.lists(scalars, min_size=1, max_size=3),
        "pattern": st.sampled_from(["^a", "^(?!a)", "b$"]),
        "uniqueItems": st.just(True),
        "required": st.lists(st.sampled_from("ab"), unique=True),
        "dependentRequired": st.just({"a": ["b"]}),
        **dict.fromkeys(["minimum", "maxLength", "minLength", "minProperties"], st.integers(0, 2)),
        **dict.fromkeys(
            ["properties", "dependentSchemas"], st.dictionaries(st.sampled_from("ab"), inner)
        ),
        **dict.fromkeys(["oneOf", "anyOf", "allOf"], st.lists(inner, min_size=1, max_size=2)),
        **dict.fromkeys(["not", "if", "then", "else", "items", "propertyNames"], inner),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], inner),
    }
    rule = st.one_of([st.tuples(st.just(key), value) for key, value in rules.items()])
    return st.lists(rule, min_size=1, max_size=3).map(dict)


schemas = schemas_of(schemas_of(schemas_of(st.booleans()) | st.booleans()))
SAMPLES = [None, True, 0, 1, 1.5, "", "a", "ab", "b", [], [1, 1], ["a"], {}, {"a": 1}, {"b": "a"}]


@fuzz(examples=100)
@given(schemas, st.booleans(), st.lists(values, max_size=4))
def test_no_value_passes_that_breaks_a_rule_which_was_not_named(schema, closed, more):
    allows, named = lowered(schema, closed)
    validator = jsonschema.Draft202012Validator(schema)
    for value in () if named else (*SAMPLES, {"a": 1, "b": 1}, *more):
        assert validator.is_valid(value) or not allows(value), value
