import logging

import numpy as np
import pytest

from lockstep.kernels.cuda.checks.replays import ReplayCheck
from lockstep.kernels.cuda.checks.selfcheck import Operation


@pytest.fixture
def trusted_kernels(monkeypatch):
    """Skips the kernels' self-check, so each first choice stands and nothing can replace it."""
    monkeypatch.setattr(Operation, "_fault", lambda *_: None)


@pytest.fixture
def trusted_graphs(monkeypatch, request):
    """Skips the two passes that check each graph at start. A slow case still makes them."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(ReplayCheck, "outputs", lambda *_: np.zeros(0))


@pytest.fixture(autouse=True)
def no_quiet_fall_back(caplog, request):
    """A kernel that the self-check replaced would pass every comparison with the reference."""
    yield
    if "falls_back" not in request.node.name:
        warnings = [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
        assert not [r.getMessage() for r in warnings if r.name.startswith("lockstep")]
