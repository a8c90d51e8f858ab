"""Throughput, and the speed of refusals, at ten times capacity."""

import asyncio
import contextlib
import gc
import random
import statistics
import time
import uuid

import aiohttp
import uvloop
from router_bench.servers import WORD, Metronome, routed

from lockstep.client import AsyncClient
from lockstep.protos.config import ClusterConfig, DoorConfig, RouterConfig
from lockstep.protos.errors import QueueFullError
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams

GROUPS, SEATS, STEP_S, QUEUE = 2, 16, 0.02, 32
PROMPT_TOKENS, REPLY_TOKENS = 128, 32
OVERLOAD = 10
SETTLE_S = 2.0


def run(bundle, token_id, doors, seconds):
    """Print the figures of each door, and return whether each meets its target."""
    config = ClusterConfig(
        bundle.model.config,
        doors=DoorConfig(port=0, grpc_port=0),
        router=RouterConfig(max_queued_requests=QUEUE),
    )
    engines = [Metronome(token_id, SEATS, STEP_S) for _ in range(GROUPS)]
    with routed(bundle, config, engines) as router:
        gc.disable()  # in the client only, whose pauses would be timed as the router's
        return uvloop.run(_measure_doors(router.told, doors, seconds))


async def _measure_doors(ports, doors, seconds):
    met = []
    for door in doors:
        connect = {"grpc": _grpc, "http": _http}[door]
        async with connect(ports[door]) as send:
            peak = await _peak(send, seconds)
            offered, served, refusals_s = await _flood(send, OVERLOAD * peak, seconds)
        p50_ms, p99_ms = (1e3 * statistics.quantiles(refusals_s, n=100)[i] for i in (49, 98))
        print(
            f"{door}: peak {peak:.1f} requests/s; offered {offered:.0f}/s, served {served:.1f}/s; "
            f"{len(refusals_s)} refusals, p50 {p50_ms:.1f} ms, p99 {p99_ms:.1f} ms"
        )
        met += [
            (f"{door} throughput: {served / peak:.0%} of peak (target 90%)", served >= 0.9 * peak),
            (f"{door} refusals: p99 {p99_ms:.1f} ms (target 50 ms)", p99_ms < 50),
        ]
    return met


async def _peak(send, seconds):
    """Requests per second with every seat taken, a short queue, and none refused."""
    ends = []
    start = time.monotonic() + SETTLE_S

    async def user():
        await asyncio.sleep(random.random())
        while time.monotonic() < start + seconds:
            assert await send(), "a request was refused below the queue's limit"
            ends.append(time.monotonic())

    await asyncio.gather(*(user() for _ in range(GROUPS * SEATS + QUEUE // 2)))
    return sum(start <= end < start + seconds for end in ends) / seconds


async def _flood(send, rate, seconds):
    """Poisson arrivals. A refusal is timed from when its request was due, sent or not."""
    ends, refusals_s, tasks, offered = [], [], [], 0
    due = time.monotonic()
    start = due + SETTLE_S

    async def one(due):
        if await send():
            ends.append(time.monotonic())
        elif due >= start:
            refusals_s.append(time.monotonic() - due)

    while (due := due + random.expovariate(rate)) < start + seconds:
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.create_task(one(due)))
        offered += due >= start
    await asyncio.gather(*tasks)
    served = sum(start <= end < start + seconds for end in ends)
    return offered / seconds, served / seconds, refusals_s


def _prompt():
    return f"{random.random()}{WORD * PROMPT_TOKENS}"


@contextlib.asynccontextmanager
async def _grpc(port):
    client = AsyncClient(f"127.0.0.1:{port}")

    async def send():
        request = Request(uuid.uuid4().hex, _prompt(), SamplingParams(max_tokens=REPLY_TOKENS))
        try:
            async for _ in await client.start(request):
                pass
        except QueueFullError:
            return False
        return True

    yield send
    await client.close()


@contextlib.asynccontextmanager
async def _http(port):
    async def send():
        body = {"prompt": _prompt(), "max_tokens": REPLY_TOKENS, "stream": True}
        async with session.post(f"http://127.0.0.1:{port}/v1/completions", json=body) as response:
            await response.read()
        assert response.status in (200, 429), response.status
        return response.status == 200

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield send
