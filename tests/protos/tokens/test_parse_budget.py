"""The budget for parsing, under a clock that the test moves."""

import itertools
from types import SimpleNamespace

import pytest

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.tokens import parse_budget


def tokens_served(monkeypatch, costs_s):
    readings = itertools.chain.from_iterable((0.0, cost_s) for cost_s in costs_s)
    monkeypatch.setattr(parse_budget, "time", SimpleNamespace(thread_time=readings.__next__))
    budget = parse_budget.ParseBudget()
    for count in range(len(costs_s)):
        budget.earn(1)
        try:
            with budget:
                pass
        except InvalidRequestError:
            return count
    return len(costs_s)


@pytest.mark.parametrize(
    ("costs_s", "served"),
    [
        ([0.004] * 1000, 1000),
        ([9.0, *[0.0] * 20] * 5, 105),  # pauses that are not the parser's
        ([0.0] * 1000 + [9.0] * 9, 1002),  # cheap tokens save nothing up
        ([0.025] * 1000, 4),
    ],
)
def test_only_lasting_slowness_ends_a_reply(monkeypatch, costs_s, served):
    assert tokens_served(monkeypatch, costs_s) == served
