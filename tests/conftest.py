"""Settings that every test shares."""

import logging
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


@pytest.fixture(autouse=True)
def logs_reach_pytest(monkeypatch):
    """`LLM` gives the package's logger a handler of its own, which `caplog` would not see."""
    logger = logging.getLogger("lockstep")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
