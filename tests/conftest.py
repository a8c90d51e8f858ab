"""Settings that every test shares."""

import atexit
import gc
import logging
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# Time depends on the machine, so nothing fails for being slow.
_UNTIMED = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("seeded", _UNTIMED, derandomize=True)
settings.register_profile("fuzz", _UNTIMED, derandomize=False, print_blob=True)
settings.load_profile("seeded")

# A shell's background job starts with SIGINT ignored, so no test of Ctrl-C would end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests run side by side, and torch's threads would spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The tests start hundreds of processes, and each would compile our source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# The hooks below freeze objects, and native modules would report as leaks any that stayed so.
atexit.register(gc.unfreeze)

_LONGEST_FILES = ("tests/kernels/cuda/", "tests/docs/", "tests/cluster/end_to_end/")


def pytest_configure(config):
    # Hypothesis also draws the literals of whichever modules of ours are loaded. So a seeded test's
    # examples would change with the tests that ran before it, and with any edit.
    if config.getoption("hypothesis_profile", None) != "fuzz":
        providers.is_local_module_file = lambda _: False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports every library, which makes a million objects and next to no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in _LONGEST_FILES])


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Each model that closes runs the collector, which need not walk what earlier files keep."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def logs_reach_pytest(monkeypatch):
    """`LLM` gives the package's logger a handler of its own, which `caplog` would not see."""
    logger = logging.getLogger("lockstep")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)


@pytest.fixture
def no_load_is_late(monkeypatch):
    """Pages are fetched from a tier or a group, however slow a busy machine makes that seem."""
    monkeypatch.setattr("lockstep.workers.engine.cache.loads.GRACE_S", 600.0)
    monkeypatch.setattr("lockstep.workers.engine.cache.loads._PROBE_TURN", 1)
