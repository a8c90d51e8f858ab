"""Generated pydantic models: each is served, and each reply that stops meets its schema."""

import asyncio
import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import typing
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from lockstep.cluster.apis.openai.constraints import take_constraint
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams
from tests.support.backends import read_all, scripted_layer
from tests.support.fuzzing import fuzz
from tests.support.grammars import Writer

Colour = enum.Enum("Colour", {"red": "red", "green": "green"})
Level = enum.IntEnum("Level", ["low", "high"])


class Point(typing.NamedTuple):
    x: int
    y: float = 0.0


class Tree(pydantic.BaseModel):
    parent: "Tree" = Field(None, description="A reference with notes beside it", deprecated=True)
    children: list["Tree"] = Field([], max_length=1)


FINITE = [bool, None, Colour, Literal["a", "b", "c"], Literal[1, "x"]]
KEYS = [
    *FINITE,
    *(str, int, float, bytes, complex, decimal.Decimal, fractions.Fraction, pathlib.Path, Level),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, re.Pattern),
    *(uuid.UUID, pydantic.UUID4, pydantic.HttpUrl, pydantic.SecretStr, pydantic.Base64Str),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, pydantic.IPvAnyAddress),
    *(pydantic.PositiveInt, pydantic.NegativeFloat, pydantic.ByteSize, pydantic.PostgresDsn),
    Annotated[int, Field(ge=-(2**63), lt=2**64)],
    Annotated[int, Field(gt=3, le=99, multiple_of=7)],
    Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    Annotated[str, Field(min_length=2, max_length=5)],
    Annotated[str, Field(pattern="^[a-c]+$", max_length=3)],
    Annotated[str, Field(pattern=re.compile("^(?!x)[w-z]{1,3}$"))],
]
leaves = st.sampled_from([*KEYS, Any, dict, Point, Tree, pydantic.JsonValue, pydantic.Json])
keys = st.sampled_from(KEYS)


def model(types, optional=(), **more):
    fields = {f"f{i}": (kind, None if i in optional else ...) for i, kind in enumerate(types)}
    return pydantic.create_model("Model", **more, **fields)


def tagged(one, other, has_default):
    members = [
        model([kind], tag=(Literal[tag], tag if has_default else ...))
        for tag, kind in (("one", one), ("other", other))
    ]
    return Annotated[members[0] | members[1], Field(discriminator="tag")]


def models(inner):
    return st.builds(model, st.lists(inner, min_size=1, max_size=3), st.sets(st.integers(0, 2)))


def generic(origin, *arguments):
    return st.tuples(*arguments).map(lambda given: origin[given if len(given) > 1 else given[0]])


types = st.recursive(
    leaves,
    lambda inner: st.one_of(
        models(inner),
        generic(list, inner),
        generic(collections.deque, inner),
        generic(tuple, inner, inner),
        generic(typing.Union, inner, inner),
        generic(dict, keys | generic(typing.Union, keys, keys), inner),
        generic(set, st.sampled_from(FINITE) | keys),
        st.builds(tagged, inner, inner, st.booleans()),
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def served():
    served = scripted_layer(tokens_per_update=64)
    served.backend.script = Writer(served.bundle)
    with asyncio.Runner() as runner:
        yield lambda schema, seed: runner.run(replies(served.layer, schema, seed))
    served.layer.close()


async def replies(layer, schema, seed):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    _, constraint = take_constraint({"response_format": wanted})
    params = SamplingParams(n=3, seed=seed, max_tokens=600, structured_outputs=constraint)
    stream = await layer.start(Request("r", "Hi", params))
    choices = (await read_all(stream)).choices
    return stream.notices, [choice.text for choice in choices if choice.finish_reason == "stop"]


def may_be_named(notice, schema):
    """No grammar keeps endless values distinct, and no string is one of an IntEnum's numbers."""
    keyword, _, path, *_ = notice.split()
    for key in path.split("/")[1:]:
        schema = schema[int(key) if isinstance(schema, list) else key]
    if keyword == "uniqueItems":
        return "enum" not in schema["items"] and schema["items"].get("type") not in (
            "boolean",
            "null",
        )
    return keyword == "propertyNames" and "Level" in json.dumps(schema["propertyNames"])


def check(served, kind, seed):
    """How many replies stopped."""
    schema = kind.model_json_schema()
    notices, texts = served(schema, seed)
    assert [notice for notice in notices if not may_be_named(notice, schema)] == []
    named = {notice.split()[0] for notice in notices}
    lenient = jsonschema.validators.extend(
        jsonschema.Draft202012Validator, dict.fromkeys(named, lambda *_: ())
    )
    formats = jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid"])
    for text in texts:
        lenient(schema, format_checker=formats).validate(json.loads(text))
    return len(texts)


@fuzz(examples=80)
@given(models(types), st.integers(0, 2**32))
def test_any_model_is_served_and_its_replies_meet_its_schema(served, kind, seed):
    check(served, kind, seed)


@pytest.mark.parametrize("kind", KEYS, ids=lambda kind: str(KEYS.index(kind)))
def test_each_type_as_a_value_and_as_a_key_has_replies_that_stop(served, kind):
    assert check(served, model([kind, dict[kind, bool]]), seed=0)
