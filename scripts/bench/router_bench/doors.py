"""What several doors carry, in messages per CPU-second of the busiest process.

That measure needs no core for each process. Every count of doors gets the same load, one that a
single door can carry with a message for each token, so no figure gains by coalescing.
"""

import asyncio
import contextlib
import time
from typing import NamedTuple

import uvloop
from router_bench.readers import reading
from router_bench.servers import Metronome, routed

from lockstep.protos.config import ClusterConfig, DoorConfig, GroupConfig, SchedulerConfig

STREAMS, GROUPS = 1000, 4
TOKENS_PER_S = {"grpc": 5_000, "http": 10_000}
TARGETS = {2: 1.7, 4: 3.0}
# The kernel deals out connections, and not streams, so it needs many of them to be even.
_STREAMS_PER_CONNECTION = 2
_TURN_S = 0.6  # a whole number of steps


class Sample(NamedTuple):
    messages: int
    tokens: int
    router_s: float
    door_s: float  # of the busiest, or 0 if the door is in the router's process

    @property
    def rate(self):
        return self.messages / max(self.router_s, self.door_s)


def run(bundle, token_id, doors, seconds):
    """Print the figures of each kind of door, and return whether each meets its target."""
    met = []
    for door in doors:
        print(f"\n{door:6}{'messages/CPU s':>16}{'of one':>8}{'router µs':>11}{'door µs':>9}")
        counts = (1, *TARGETS)
        samples = measure(bundle, token_id, door, [(n, STREAMS) for n in counts], seconds)
        for count, sample in zip(counts, samples, strict=True):
            # If the one door fell behind and coalesced, it is credited with a message per token.
            gain = sample.rate / (samples[0].tokens / samples[0].router_s)
            print(
                f"{count:4}  {sample.rate:16,.0f}{gain:8.2f}"
                f"{1e6 * sample.router_s / sample.tokens:11.1f}"
                f"{1e6 * sample.door_s * count / sample.tokens:9.1f}"
                f"   {sample.tokens / sample.messages:.2f} tokens a message"
            )
            if target := TARGETS.get(count):
                words = (
                    f"{count} {door} doors carry {gain:.2f} times what one does (target {target})"
                )
                met.append((words, gain >= target))
    return met


def with_doors(bundle, count):
    """The config of a router that has so many doors."""
    return ClusterConfig(
        bundle.model.config,
        GroupConfig(scheduler=SchedulerConfig(STREAMS, 8192)),
        doors=DoorConfig(port=0, grpc_port=0, api_server_count=count),
    )


def measure(bundle, token_id, door, layouts, seconds):
    """A sample for each pair of a count of doors and of streams. A report has a group's streams.

    All the clusters stay up and take short turns, so that the host's changes of speed meet all.
    """
    with contextlib.ExitStack() as stack:
        clusters = []
        for count, streams in layouts:
            step_s = max(0.02, streams / TOKENS_PER_S[door])
            engines = [Metronome(token_id, STREAMS, step_s, endless=True) for _ in range(GROUPS)]
            router = stack.enter_context(routed(bundle, with_doors(bundle, count), engines))
            clusters.append(_Cluster(router, engines, streams))
        return uvloop.run(_take_turns(door, clusters, max(1, round(seconds / _TURN_S))))


async def _take_turns(door, clusters, turns):
    async with contextlib.AsyncExitStack() as stack:
        for cluster in clusters:
            await cluster.connect(door, stack)
        totals = [[] for _ in clusters]
        for _ in range(turns):
            for cluster, own in zip(clusters, totals, strict=True):
                own.append(await cluster.take_turn())
    sums = (map(sum, zip(*own, strict=True)) for own in totals)
    return [Sample(m, t, router_s, max(doors_s, default=0.0)) for m, t, router_s, *doors_s in sums]


class _Cluster:
    def __init__(self, router, engines, streams):
        self._router, self._engines, self._streams = router, engines, streams

    async def connect(self, door, stack):
        readers = reading(door, self._router.told[door], self._streams, _STREAMS_PER_CONNECTION)
        self._tally, deadline = await stack.enter_async_context(readers), time.monotonic() + 60
        while sum(engine.running.value for engine in self._engines) < self._streams:
            assert time.monotonic() < deadline, "not every stream was admitted"
            await asyncio.sleep(0.1)
        await self.take_turn()

    async def take_turn(self):
        """Its messages, its tokens, and each process's CPU time, from rest to rest."""
        before = self._read()
        self._pause(False)
        await asyncio.sleep(_TURN_S)
        self._pause(True)
        tokens = None
        while tokens != self._tally.tokens:
            tokens = self._tally.tokens
            await asyncio.sleep(0.1)
        return [b - a for a, b in zip(before, self._read(), strict=True)]

    def _pause(self, is_paused):
        for engine in self._engines:
            engine.is_paused.value = is_paused

    def _read(self):
        processes = (self._router, *self._router.doors)
        return [self._tally.messages, self._tally.tokens, *(each.cpu_s() for each in processes)]
