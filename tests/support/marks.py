"""Marks for single cases of a parametrized test."""

import pytest


def slow(*values):
    """A case that repeats another's path through the code, and so runs only with `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)
