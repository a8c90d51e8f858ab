"""Properties that are quick and seeded in the suite, and long and random under `scripts/fuzz`."""

import os

import pytest
from hypothesis import settings

FACTOR = int(os.environ.get("LOCKSTEP_FUZZ_FACTOR", "1"))


def fuzz(examples):
    """Goes above `@given`. `examples` is how many the suite runs."""

    def decorate(test):
        return pytest.mark.fuzz(settings(max_examples=examples * FACTOR)(test))

    return decorate
