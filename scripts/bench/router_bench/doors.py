"""What several doors carry, in messages per CPU-second of the busiest process.

That measure needs no core for each process. Every count of doors gets the same load, one that a
single door can carry with a message for each token, so no figure gains by coalescing.
"""

import asyncio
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
        samples = {}
        for count in (1, *TARGETS):
            samples[count] = sample = measure(bundle, token_id, door, count, seconds)
            # If the one door fell behind and coalesced, it is credited with a message per token.
            gain = sample.rate / (samples[1].tokens / samples[1].router_s)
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


def measure(bundle, token_id, door, count, seconds, streams=STREAMS):
    """One sample. Each report of a group has `streams / GROUPS` tokens."""
    step_s = max(0.02, streams / TOKENS_PER_S[door])
    engines = [Metronome(token_id, STREAMS, step_s, endless=True) for _ in range(GROUPS)]
    with routed(bundle, with_doors(bundle, count), engines) as router:
        return uvloop.run(_sample(door, router, engines, streams, seconds))


async def _sample(door, router, engines, streams, seconds):
    def read():
        return [tally.messages, tally.tokens, *(p.cpu_s() for p in (router, *router.doors))]

    async with reading(door, router.told[door], streams, _STREAMS_PER_CONNECTION) as tally:
        deadline = time.monotonic() + 60
        while sum(engine.running.value for engine in engines) < streams:
            assert time.monotonic() < deadline, "not every stream was admitted"
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        before = read()
        await asyncio.sleep(seconds)
        messages, tokens, router_s, *doors_s = (b - a for a, b in zip(before, read(), strict=True))
    return Sample(messages, tokens, router_s, max(doors_s, default=0.0))
