"""What the router keeps its doors told of."""

from collections.abc import Mapping
from typing import NamedTuple

TICK_S = 0.1  # how often it looks for a change, and how often a door tells it of its calls


class RouterNews(NamedTuple):
    """What a door must know at once, and so cannot ask for."""

    serving: bool
    in_flight: int  # at all the doors
    editions: Mapping[int, tuple[str, int]]  # each one's fingerprint, and its longest sequence
