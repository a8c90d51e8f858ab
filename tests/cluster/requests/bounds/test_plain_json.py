import json
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.cluster.requests.bounds.plain_json import plain_copy
from lockstep.protos.errors import InvalidRequestError
from tests.support.fuzzing import fuzz

KEYS = st.sampled_from(["a", "b", "é", "\ud800", 1, None])
VALUES = st.recursive(
    KEYS | st.booleans() | st.floats() | st.sampled_from([b"a", {1}, 1j]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(KEYS, inner, max_size=2)
        | st.dictionaries(KEYS, inner, max_size=2).map(MappingProxyType)
    ),
    max_leaves=5,
)


def as_json(value):
    """`value` after a trip through JSON. Raises if it would not survive that."""
    if isinstance(value, dict | MappingProxyType):
        return {key.encode().decode(): as_json(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())


@fuzz(examples=200)
@given(VALUES)
def test_a_copy_is_the_value_as_json_or_a_refusal_that_names_the_field(value):
    try:
        expected = as_json(value)
    except (AttributeError, TypeError, ValueError):
        with pytest.raises(InvalidRequestError, match=r"^tools "):
            plain_copy("tools", value)
    else:
        assert repr(plain_copy("tools", value)) == repr(expected)
