"""Lets a group start without a vision tower that nobody asked for, if it cannot start with it."""

from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.protos.errors import ConfigError, ModelError, StartupError
from lockstep.workers.loading.vision import TEXT_ALONE
from lockstep.workers.models.vision.tower import VisionTower
from lockstep.workers.rank.backends import startup_errors
from lockstep.workers.rank.peers import Peers


class TowerTrialError(Exception):
    """Every rank raises this at the same point, so all of them can start again together."""


@contextmanager
def tower_trial(peers: Peers) -> Iterator[None]:
    """Wraps a part of the start that the tower may make fail. Every rank enters it.

    A rank that fails must not leave the others waiting in a collective of the block. Whether the
    tower was really at fault shows when the start is tried without it.
    """
    fault = None
    try:
        with startup_errors():
            yield
    except (ConfigError, ModelError, StartupError) as error:
        fault = str(error)
    if first := next(filter(None, peers.poll(fault)), None):
        raise TowerTrialError(first)


def check_tower(tower: VisionTower | None, name: str) -> None:
    """Run it on a grey picture, on every rank that has it at once."""
    if tower and not tower.rehearse():
        raise StartupError(
            f"the vision tower of {name} gives values that are not finite (NaN or infinity): it "
            f"overflows 16 bits, and needs --dtype set to bfloat16 or float32; {TEXT_ALONE}"
        )
