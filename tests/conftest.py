"""Settings that every test shares."""

import logging

import pytest


@pytest.fixture(autouse=True)
def logs_reach_pytest(monkeypatch):
    """`LLM` gives the package's logger a handler of its own, which `caplog` would not see."""
    logger = logging.getLogger("lockstep")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
