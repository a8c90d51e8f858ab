"""What one router core delivers, beside a bare server on the same library."""

import asyncio
import contextlib
import time
from typing import NamedTuple

import uvloop
from router_bench.readers import reading
from router_bench.servers import SERVER_CORES, Child, Metronome, bare_grpc, bare_http, routed

from lockstep.protos.config import (
    ClusterConfig,
    DoorConfig,
    GroupConfig,
    SchedulerConfig,
)

MANY, FEW = 1000, 100
SETTLE_S = 1.0
BARE_SERVERS = {"grpc": bare_grpc, "http": bare_http}


class Sample(NamedTuple):
    wall_s: float
    cpu_s: float
    messages: int
    tokens: int
    behind: int  # tokens produced and not yet read, at the end

    @property
    def lag_s(self):
        return self.behind / self.tokens * self.wall_s


def run(bundle, token_id, doors, seconds):
    """Print the figures of each door, and return whether each meets its target."""
    config = ClusterConfig(
        bundle.model.config,
        GroupConfig(scheduler=SchedulerConfig(2 * MANY, 8192)),
        doors=DoorConfig(port=0, grpc_port=0),
    )
    met = []
    for door in doors:
        print(
            f"\n{door}{'messages/s':>40}{'per CPU s':>11}{'tokens/s':>10}{'µs/token':>10}{'lag':>9}"
        )
        with contextlib.closing(Child(SERVER_CORES, BARE_SERVERS[door])) as server:
            bare = uvloop.run(_measure_bare(door, server, seconds))
        _show(f"bare server, {MANY} streams", bare)
        samples = {}
        for streams, loads in ((MANY, (0.4, 1, 3)), (FEW, (0.4,))):
            engine = Metronome(token_id, 2 * MANY, 0.5, endless=True)
            with routed(bundle, config, [engine]) as router:
                rates = [load * bare.messages / bare.wall_s for load in loads]
                measuring = _measure(door, router, engine, streams, rates, seconds)
                measured, admit_s = uvloop.run(measuring)
            for load, sample in zip(loads, measured, strict=True):
                samples[streams, load] = sample
                _show(f"router, {streams} streams, {load:.0%} load", sample)
            print(f"    at that load, {FEW} more streams start within {admit_s:.2f} s")
        met += _judge(door, bare, samples)
    return met


def _judge(door, bare, samples):
    full, flood, many, few = (
        samples[key] for key in ((MANY, 1), (MANY, 3), (MANY, 0.4), (FEW, 0.4))
    )
    share = (full.messages / full.cpu_s) / (bare.messages / bare.cpu_s)
    growth = (many.cpu_s / many.tokens) / (few.cpu_s / few.tokens)
    return [
        (
            f"{door} messages per CPU second: {share:.0%} of the bare server's (target 70%)",
            share >= 0.7,
        ),
        (f"{door} lag at 300% load: {flood.lag_s:.2f} s (target 1 s)", flood.lag_s < 1),
        (
            f"{door} cost per token, {MANY} over {FEW} streams: {growth:.2f} (target 1.5)",
            growth < 1.5,
        ),
    ]


async def _measure_bare(door, server, seconds):
    async with reading(door, server.told, MANY) as tally:
        await asyncio.sleep(SETTLE_S)
        return await _sample(server, tally, lambda: tally.tokens, seconds)


async def _measure(door, router, engine, streams, tokens_per_s, seconds):
    """A sample at each rate, and how long new streams then take to reach the group."""
    async with reading(door, router.told[door], streams) as tally:
        engine.step_s.value = 0.1
        while tally.tokens < 5 * streams:
            await asyncio.sleep(0.1)
        samples = []
        for rate in tokens_per_s:
            engine.step_s.value = streams / rate
            samples.append(await _sample(router, tally, lambda: engine.produced.value, seconds))
        started = time.monotonic()
        async with reading(door, router.told[door], FEW):
            while engine.running.value < streams + FEW:
                await asyncio.sleep(0.01)
        return samples, time.monotonic() - started


async def _sample(server, tally, produced, seconds):
    def read():
        return time.monotonic(), server.cpu_s(), tally.messages, tally.tokens

    await asyncio.sleep(SETTLE_S)
    before = read()
    await asyncio.sleep(seconds)
    while tally.tokens < before[-1] + 5 * MANY:  # on a busy machine
        await asyncio.sleep(0.1)
    rises = (end - start for start, end in zip(before, read(), strict=True))
    return Sample(*rises, behind=produced() - tally.tokens)


def _show(label, sample):
    tokens_per_s = sample.tokens / sample.wall_s
    print(
        f"  {label:32}{sample.messages / sample.wall_s:10,.0f}"
        f"{sample.messages / sample.cpu_s:11,.0f}{tokens_per_s:10,.0f}"
        f"{1e6 * sample.cpu_s / sample.tokens:10.1f}{1e3 * sample.lag_s:6.0f} ms"
    )
