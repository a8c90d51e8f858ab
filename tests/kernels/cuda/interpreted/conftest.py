import logging

import pytest


@pytest.fixture(autouse=True)
def no_quiet_fall_back(caplog, request):
    """A kernel that the self-check replaced would pass every comparison with the reference."""
    yield
    if "falls_back" not in request.node.name:
        warnings = [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
        assert not [r.getMessage() for r in warnings if r.name.startswith("lockstep")]
