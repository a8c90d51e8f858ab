"""The columns that a schema's fields become, and prompts that are made of cells."""

import enum
import json
from typing import Literal

import pydantic
import pytest

from lockstep.cluster.batch.schema import ReplySchema, flattened
from lockstep.cluster.batch.template import PromptTemplate
from lockstep.protos.errors import ConfigError, InvalidRequestError


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Part(pydantic.BaseModel):
    name: str
    parts: list["Part"] = []


class Review(pydantic.BaseModel):
    mood: Mood
    stars: Literal[1, 2, 3]
    score: float | int
    note: str | None
    sure: bool
    part: Part | None
    counts: dict[str, int]
    either: int | str
    pair: tuple[int, str]


def kinds(schema):
    return ReplySchema(json.dumps(schema)).kinds


def test_the_types_of_pydantic_s_fields():
    schema = Review.model_json_schema()
    named = {"name": "review", "schema": schema}
    for given in (schema, named, {"type": "json_schema", "json_schema": named}):
        assert list(kinds(given).items()) == [
            ("mood", str),
            ("stars", int),
            ("score", float),
            ("note", str),
            ("sure", bool),
            ("part", {"name": str, "parts": [object]}),
            ("counts", object),
            ("either", object),
            ("pair", object),
        ]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"enum": ["a", None]}, {"value": str}),
        ({"type": "array", "items": {"type": ["integer", "null"]}}, {"value": [int]}),
        ({"type": "object"}, {"value": object}),
        ({"$ref": "#"}, {"value": object}),
        ({"$ref": "#/absent"}, {"value": object}),
        ({"properties": {"schema": {"type": "null"}}}, {"schema": object}),
        (
            {"allOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"b": True, "a": {}}}]},
            {"a": int, "b": object},
        ),
    ],
)
def test_the_types_of_other_schemas(schema, expected):
    assert kinds(schema) == expected


def test_references_that_stand_for_billions_of_parts_are_refused():
    levels = {
        str(n): {"properties": {name: {"$ref": f"#/$defs/{n + 1}"} for name in "abcdefghij"}}
        for n in range(11)
    }
    with pytest.raises(ConfigError, match=r"over \d+ parts"):
        kinds({"$defs": levels, "$ref": "#/$defs/0"})


def test_a_value_is_fitted_to_its_column_or_is_the_row_s_error():
    properties = {"n": {"type": "integer"}, "x": {"type": "number"}, "any": {"type": "array"}}
    schema = ReplySchema(json.dumps({"properties": properties}))
    fields = schema.fields('{"n": 1e2, "x": 3, "any": ["a", {"b": 1}], "more": 0}')
    assert repr(fields) == repr({"n": 100, "x": 3.0, "any": ["a", {"b": 1}]})
    assert flattened(fields["any"], schema.kinds["any"]) == ['"a"', '{"b":1}']
    assert schema.fields("{}") == dict.fromkeys(properties)
    for reply in (
        '{"n": 9223372036854775808}',
        '{"n": 1.5}',
        '{"n": true}',
        '{"x": 1e999}',
        "[]",
        "{",
    ):
        with pytest.raises(InvalidRequestError, match="the reply"):
            schema.fields(reply)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{a} and {a}", "{b} }{ and {b} }{"),
        ("{{a}} {{{ n }}}", "{a} {7}"),
        ("{x.y[0]:z}|{Unit Price}|{none}|{tags}", '007|1.5||["t"]'),
    ],
)
def test_a_cell_s_text_stays_text(template, expected):
    row = {"a": "{b} }{", "b": "no", "n": 7, "x.y[0]:z": "007", "unit_price": 1.5, "tags": ["t"]}
    assert PromptTemplate(template).render({**row, "none": None}) == expected


@pytest.mark.parametrize("template", ["{a} }", "{a", "{} {a}", '{a} as {"label": 1}'])
def test_a_brace_that_names_no_column_is_refused(template):
    with pytest.raises(ConfigError, match=r"at character \d+ names no column; write \{\{"):
        PromptTemplate(template)


def test_a_row_needs_one_cell_and_a_prompt_of_bounded_length():
    with pytest.raises(InvalidRequestError, match="the row has no a or b"):
        PromptTemplate("Say {a} {b}").render({"a": "", "b": None})
    with pytest.raises(InvalidRequestError, match="over the limit"):
        PromptTemplate("{a}" * 10_000).render({"a": "x" * 2**20})
