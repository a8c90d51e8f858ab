"""Calls to plain actor classes, in the shape of Ray's."""

import asyncio
from types import SimpleNamespace

from lockstep.cluster.views import EditionGroups, Lineup, Listing, Roster


class LocalHandle:
    """`handle.method.remote(...)` starts the call and returns an awaitable."""

    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        method = getattr(self._actor, name)
        return SimpleNamespace(remote=lambda *args: asyncio.ensure_future(method(*args)))


class RecordingSupervisor:
    """Keeps what the router and the stats actor tell it."""

    def __init__(self):
        self.failures = []
        self.checkpoint = None
        self.stats_incarnation = 1

    async def report_failed(self, slot, epoch, reason):
        self.failures.append((slot, epoch, reason))

    async def save_checkpoint(self, incarnation, checkpoint):
        if incarnation == self.stats_incarnation:
            self.checkpoint = checkpoint
        return incarnation == self.stats_incarnation


def roster_of(serial, names, groups, fingerprint=""):
    """What the supervisor tells a router whose one model is edition 1."""
    lineup = Lineup(serial, (Listing(tuple(names), 1),))
    return Roster(lineup, {1: EditionGroups(tuple(groups), fingerprint)})


async def eventually(condition):
    """Wait until `condition()` holds. The test's own time-out bounds the wait."""
    while not condition():
        await asyncio.sleep(0.005)
