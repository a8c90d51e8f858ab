"""Strategies that take something sound, and spoil it a little."""

import copy

from hypothesis import strategies as st

from tests.support.json_values import json_values

ODD_VALUES = [
    *(None, True, False, 0, 1, 2, -1, -2, 21, 300, 301, 2**31 - 1, 2**31, 2**63, 2**64, -(2**70)),
    *(0.5, -0.0, 1e-320, 1e-7, 2.0000001, 1e6, 1e39, 1e308, float("nan"), float("inf")),
    *("", " ", "1", "none", "required", "\x00", "\ud800", "😀\n", "{{ x }}", "%s", "(", "a" * 5000),
    *([], [[]], [None], [0], [-1], [""], [1.5], [True], ["a", 1], [{}], [[1], "a"], [301]),
    *({}, {"": ""}, {"1": 1e308}, {"-1": 1}, {"type": "function"}, {"$ref": "#"}, {"type": []}),
]
_FEW_BYTES = st.binary(min_size=1, max_size=3)


def _places(value):
    """Each list or object inside a document, with each of its keys."""
    keys = range(len(value)) if isinstance(value, list) else value
    for key in keys if isinstance(value, dict | list) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def spoiled(draw, required, optional):
    """A request with a few options, in which one value at any depth is replaced or removed.

    The new value is an odd one, or one from elsewhere in the request.
    """
    chosen = draw(st.lists(st.sampled_from(sorted(optional)), max_size=3))
    document = copy.deepcopy({**required, **{name: optional[name] for name in chosen}})
    places = list(_places(document))[::-1]
    holder, key = places[draw(st.integers(0, len(places) - 1))]
    how = draw(st.integers(0, 9))
    if how == 9:
        del holder[key]
    elif how >= 7:
        other, its_key = places[draw(st.integers(0, len(places) - 1))]
        holder[key] = copy.deepcopy(other[its_key])
    else:
        holder[key] = draw(st.sampled_from(ODD_VALUES) | json_values())
    return document


@st.composite
def damaged(draw, data, pieces=_FEW_BYTES):
    """`data` with a few bytes changed, put in or taken out, or cut short."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        how = draw(st.sampled_from(["change", "change", "change", "insert", "delete", "cut"]))
        piece = draw(pieces) if how in ("change", "insert") else b""
        end = {"change": at + len(piece), "insert": at, "delete": at + 1, "cut": len(data)}[how]
        data[at:end] = piece
    return bytes(data)
