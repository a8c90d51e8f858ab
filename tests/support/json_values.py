"""Strategies for any JSON."""

from hypothesis import strategies as st

SHORT_TEXT = st.text(max_size=5)


def json_values(texts=SHORT_TEXT):
    """Small documents whose strings and keys are drawn from `texts`."""
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    return st.recursive(
        st.none() | st.booleans() | numbers | texts,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
        max_leaves=6,
    )


def json_objects(texts=SHORT_TEXT):
    return st.dictionaries(texts, json_values(texts), max_size=3)
