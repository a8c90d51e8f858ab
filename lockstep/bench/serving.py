"""Open-loop load on a server, through the OpenAI API or Lockstep's gRPC."""

import asyncio
import collections
import contextlib
import itertools
import json
import random
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np

from lockstep.bench.workloads import random_tokens
from lockstep.client import AsyncClient
from lockstep.protos.errors import LockstepError, UnavailableError
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams

REQUEST_TIMEOUT_S = 3600


@dataclass(frozen=True)
class Load:
    """Poisson arrivals of random prompts. Lengths are uniform within `spread` of their mean."""

    requests: int
    rate_per_s: float  # infinite sends all at once
    input_tokens: int
    output_tokens: int
    spread: float
    prefix_tokens: int
    vocab_size: int
    seed: int
    # A request counts toward goodput if it meets both.
    slo_ttft_s: float
    slo_tpot_s: float


@dataclass
class Trace:
    """When one request's chunks came, in seconds from its planned start."""

    chunk_times_s: list[float] = field(default_factory=list)
    tokens: int = 0
    error: str | None = None


# Streams one reply, calling back at each chunk of it, and returns its number of tokens.
Send = Callable[[list[int], int, Callable[[], None]], Awaitable[int]]


@contextlib.asynccontextmanager
async def openai_sender(url: str, model: str | None, api_key: str | None) -> AsyncIterator[Send]:
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        if model is None:
            try:
                async with session.get(f"{base}/models", raise_for_status=True) as response:
                    model = (await response.json())["data"][0]["id"]
            except (aiohttp.ClientError, LookupError, ValueError) as error:
                raise UnavailableError(f"no model is listed at {base}/models: {error}") from None

        async def send(prompt: list[int], count: int, on_chunk: Callable[[], None]) -> int:
            body = {
                "model": model,
                "prompt": prompt,
                "max_tokens": count,
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            async with session.post(f"{base}/completions", json=body) as response:
                if response.status != 200:
                    raise LockstepError(f"HTTP {response.status}: {await response.text():.200}")
                return await _read_events(response, on_chunk)

        yield send


async def _read_events(response: aiohttp.ClientResponse, on_chunk: Callable[[], None]) -> int:
    tokens = None
    async for line in response.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        event = json.loads(line[5:])
        if "error" in event:
            raise LockstepError(f"in the stream: {event['error']!s:.200}")
        if event.get("choices"):
            on_chunk()
        if event.get("usage"):
            tokens = int(event["usage"]["completion_tokens"])
    if tokens is None:
        raise LockstepError("the stream ended without its usage")
    return tokens


@contextlib.asynccontextmanager
async def grpc_sender(address: str, model: str | None, api_key: str | None) -> AsyncIterator[Send]:
    client = AsyncClient(address, api_key=api_key)

    async def send(prompt: list[int], count: int, on_chunk: Callable[[], None]) -> int:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        request = Request(uuid.uuid4().hex, prompt, params, model, timeout_s=REQUEST_TIMEOUT_S)
        tokens = 0
        with contextlib.closing(await client.start(request)) as stream:
            async for delta in stream:
                if new := sum(len(choice.token_ids) for choice in delta.choices):
                    tokens += new
                    on_chunk()
        return tokens

    try:
        await client.model_info()
        yield send
    finally:
        await client.close()


async def run_load(send: Send, load: Load) -> dict[str, Any]:
    """Send the load and summarise it. Times run from planned starts, so a late send counts."""
    rng = random.Random(load.seed)
    prefix = random_tokens(rng, load.prefix_tokens, load.vocab_size)

    def around(mean: int) -> int:
        return max(1, round(mean * rng.uniform(1 - load.spread, 1 + load.spread)))

    gaps_s = [rng.expovariate(1) / load.rate_per_s for _ in range(load.requests - 1)]
    plan = [
        (at_s, random_tokens(rng, around(load.input_tokens), load.vocab_size))
        for at_s in itertools.accumulate(gaps_s, initial=0.0)
    ]
    began_s = time.perf_counter()

    async def one(at_s: float, prompt: list[int], count: int) -> Trace:
        trace, start_s = Trace(), began_s + at_s
        await asyncio.sleep(start_s - time.perf_counter())
        try:
            trace.tokens = await send(
                prefix + prompt,
                count,
                lambda: trace.chunk_times_s.append(time.perf_counter() - start_s),
            )
        except (LockstepError, aiohttp.ClientError, TimeoutError, ValueError) as error:
            trace.error = str(error) or type(error).__name__
        return trace

    traces = await asyncio.gather(*(one(*item, around(load.output_tokens)) for item in plan))
    return summarise(traces, time.perf_counter() - began_s, load)


def summarise(traces: list[Trace], duration_s: float, load: Load) -> dict[str, Any]:
    """Rates, goodput and latency percentiles. Only finished requests count."""
    done = [trace for trace in traces if trace.error is None and trace.chunk_times_s]
    first_s = [trace.chunk_times_s[0] for trace in done]
    last_s = [trace.chunk_times_s[-1] for trace in done]
    per_token_s = [
        (last - first) / max(1, trace.tokens - 1)
        for trace, first, last in zip(done, first_s, last_s, strict=True)
    ]
    gaps_s = [b - a for trace in done for a, b in itertools.pairwise(trace.chunk_times_s)]
    good = sum(
        first <= load.slo_ttft_s and per_token <= load.slo_tpot_s
        for first, per_token in zip(first_s, per_token_s, strict=True)
    )
    latencies_s = {
        "time_to_first_token": first_s,
        "inter_token": gaps_s,
        "time_per_output_token": per_token_s,
        "end_to_end": last_s,
    }
    return {
        "duration_s": duration_s,
        "completed": len(done),
        "errors": dict(collections.Counter(t.error for t in traces if t.error is not None)),
        "requests_per_s": len(done) / duration_s,
        "goodput_requests_per_s": good / duration_s,
        "output_tokens_per_s": sum(trace.tokens for trace in done) / duration_s,
        "latency_s": {
            name: {f"p{q}": float(np.percentile(values, q)) for q in (50, 99)}
            for name, values in latencies_s.items()
            if values
        },
    }
