"""What the router itself spends behind four doors: on a token, a group's report and a request."""

import asyncio
import time
from unittest import mock

import aiohttp
import uvloop
from router_bench.doors import GROUPS, STREAMS, measure, with_doors
from router_bench.servers import Metronome, routed

from lockstep.cluster.router.decisions.core import Router
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.views import GroupInfo
from lockstep.protos.config import GroupConfig, RouterConfig
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import (
    GroupCapacity,
    GroupLoad,
    StepReport,
    Submission,
    TokenSampling,
)

DOORS, FEW_STREAMS = 4, 64
PROMPT_TOKENS, CALLERS, STEP_S = 1000, 16, 0.05


def run(bundle, token_id, doors, seconds):
    """Print the costs. There is no target."""
    samples = measure(bundle, token_id, "http", [(DOORS, STREAMS), (DOORS, FEW_STREAMS)], seconds)
    large, small = (sample.router_s / sample.tokens for sample in samples)
    # A token costs its own price, and its part of its report's.
    report_s = (small - large) / (GROUPS / FEW_STREAMS - GROUPS / STREAMS)
    _show("a token", large - report_s * GROUPS / STREAMS)
    _show(f"a group's report, passed on to {DOORS} doors", report_s)
    with routed(
        bundle, with_doors(bundle, DOORS), [Metronome(token_id, STREAMS, STEP_S)]
    ) as router:
        requests, cpu_s = uvloop.run(_send_requests(router, seconds))
    _show(f"a request of {PROMPT_TOKENS} tokens", (cpu_s - report_s * seconds / STEP_S) / requests)
    for groups in (8, 128, 1024):
        _show(f"choosing among {groups} groups", _choice_s(groups))
    return []


def _show(what, seconds):
    print(f"{what:44}{1e6 * seconds:8.1f} µs")


async def _send_requests(router, seconds):
    url, done = f"http://127.0.0.1:{router.told['http']}/v1/completions", 0

    async def call(session):
        nonlocal done
        while True:
            body = {
                "prompt": [100 + done % 9000, *range(101, 100 + PROMPT_TOKENS)],
                "max_tokens": 1,
            }
            async with session.post(url, json=body) as reply:
                await reply.read()
            done += 1

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        callers = [asyncio.create_task(call(session)) for _ in range(CALLERS)]
        await asyncio.sleep(1)
        before = done, router.cpu_s()
        await asyncio.sleep(seconds)
        measured = done - before[0], router.cpu_s() - before[1]
        for caller in callers:
            assert caller.cancel(), caller.exception()
    return measured


def _choice_s(groups, requests=200):
    """The router's decisions alone, under the default policy."""
    links = mock.Mock(submit=lambda *_: None, abort=lambda *_: None)
    router = Router(RouterConfig(), GroupConfig(), 1, links, Ledger(1))
    capacity = GroupCapacity(1 << 16, 16, 256, 1 << 16)
    router.set_groups(1, [GroupInfo(slot, 1, "", capacity) for slot in range(groups)], 0.0)
    for slot in range(groups):
        router.on_report(slot, 1, StepReport((), GroupLoad()), 0.0, 0.0)
    prompts = [TokenPrompt(tuple(range(n, n + PROMPT_TOKENS))) for n in range(requests)]
    started = time.process_time()
    for number, prompt in enumerate(prompts):
        router.submit([Submission(number, prompt, TokenSampling(1))], print, False, 0.0)
        router.abort([number], 0.0)
    return (time.process_time() - started) / requests
