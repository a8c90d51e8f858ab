import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading import bounded_json
from lockstep.protos.reading.bounded_json import MAX_DEPTH, MAX_DIGITS, MAX_VALUES, JsonGauge
from tests.support.fuzzing import fuzz

TEXT = st.text('[]{},"\\aé', max_size=6)
DOCUMENTS = st.recursive(
    st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)
)


def measure(value):
    """Depth, and the number of strings, arrays and objects."""
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str))
    children = [*value, *value.values()] if isinstance(value, dict) else value
    sizes = [measure(child) for child in children]
    return 1 + max((depth for depth, _ in sizes), default=0), 1 + sum(nodes for _, nodes in sizes)


def passes(data, chunk_bytes, max_depth, max_nodes):
    gauge = JsonGauge()
    with mock.patch.multiple(bounded_json, MAX_DEPTH=max_depth, MAX_NODES=max_nodes):
        try:
            for start in range(0, len(data), chunk_bytes):
                gauge.feed(data[start : start + chunk_bytes], "body")
        except InvalidRequestError:
            return False
    return True


@fuzz(examples=100)
@given(DOCUMENTS, st.integers(1, 9))
def test_limits_are_exact_wherever_the_text_is_cut(document, chunk_bytes):
    data = json.dumps(document, ensure_ascii=False).encode()
    depth, nodes = measure(document)
    assert passes(data, chunk_bytes, depth, nodes)
    assert not passes(data, chunk_bytes, depth - 1, nodes)
    assert not passes(data, chunk_bytes, depth, nodes - 1)


@fuzz(examples=300)
@given(st.lists(st.sampled_from([*'[]{},:"\\1 \ud800', '"a"', '"a":', "[]"])).map("".join))
def test_any_text_loads_as_python_loads_it_or_is_refused(text):
    try:
        expected = json.loads(text.encode().decode())
    except ValueError:
        with pytest.raises(InvalidRequestError, match=r"^tools "):
            JsonGauge().load(text, "tools")
    else:
        assert JsonGauge().load(text, "tools") == expected


@pytest.mark.parametrize("chunk_bytes", [7, 10_000])
def test_only_numbers_have_a_limit_on_digits(chunk_bytes):
    longest = 10**MAX_DIGITS - 1
    assert passes(json.dumps([longest, longest, str(longest + 1)]).encode(), chunk_bytes, 9, 9)
    assert not passes(json.dumps([longest + 1]).encode(), chunk_bytes, 9, 9)


@pytest.mark.parametrize(
    "text",
    ["[" * (MAX_DEPTH + 1), "[" + "0," * MAX_VALUES + "0]", "]", "{", "[]"],
    ids=["deep", "long", "unmatched", "cut", "no object"],
)
def test_a_refusal_names_the_field(text):
    with pytest.raises(InvalidRequestError, match=r"^tools ") as caught:
        JsonGauge().load_object(text, "tools")
    assert caught.value.field == "tools"
