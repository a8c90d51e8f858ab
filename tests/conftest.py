"""Settings that every test shares."""

import logging
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# Time depends on the machine, so nothing fails for being slow.
_UNTIMED = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("seeded", _UNTIMED, derandomize=True)
settings.register_profile("fuzz", _UNTIMED, derandomize=False, print_blob=True)
settings.load_profile("seeded")

# A shell's background job starts with SIGINT ignored, so no test of Ctrl-C would end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests run side by side, and torch's threads would spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

_LONGEST_FILES = ("tests/kernels/cuda/", "tests/docs/", "tests/cluster/end_to_end/")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in _LONGEST_FILES])


@pytest.fixture(autouse=True)
def logs_reach_pytest(monkeypatch):
    """`LLM` gives the package's logger a handler of its own, which `caplog` would not see."""
    logger = logging.getLogger("lockstep")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
