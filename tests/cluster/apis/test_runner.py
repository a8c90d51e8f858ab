"""Which replies are formatted off the event loop."""

import pytest

from lockstep.cluster.apis.core.runner import _is_heavy
from lockstep.protos.text.requests import ChoiceDelta


@pytest.mark.parametrize(
    ("positions", "entries", "heavy"), [(64, 21, False), (65, 1, True), (1, 32_000, True)]
)
def test_many_positions_are_heavy_and_so_is_one_wide_one(positions, entries, heavy):
    choice = ChoiceDelta(0, logprobs=[dict.fromkeys(range(entries))] * positions)
    assert _is_heavy([choice], 0) == heavy
