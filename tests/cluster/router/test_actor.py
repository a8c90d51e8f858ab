"""The router actor behind its real doors, over real streams to groups in other processes."""

import asyncio
import contextlib
import gc
import signal
import subprocess
import sys
import time
import weakref
from itertools import count

import aiohttp
import pytest

from lockstep.client import AsyncClient
from lockstep.cluster.router.actor import RouterActor
from lockstep.cluster.router.decisions.core import Router
from lockstep.cluster.stats.actor import StatsActor
from lockstep.protos.config import ClusterConfig, DoorConfig, LoraConfig, ModelConfig, RouterConfig
from lockstep.protos.errors import (
    DuplicateRequestError,
    InvalidRequestError,
    QueueFullError,
    UnavailableError,
)
from lockstep.protos.model import Adapter
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from tests.support.backends import scripted_bundle
from tests.support.cluster.actors import LocalHandle, RecordingSupervisor, eventually, roster_of
from tests.support.cluster.scrapes import samples
from tests.support.engine.fake_engine import expected_output
from tests.support.engine.group_process import CRASH, GROUP_FINGERPRINT, HANG, SECRET, GroupProcess

pytestmark = pytest.mark.timeout(120)


class Supervisor(RecordingSupervisor):
    async def status(self):
        return {"groups": [{"id": "g0"}]}

    async def scale(self, replicas, model):
        raise InvalidRequestError("too many", "replicas")


class Rig:
    def __init__(self, http):
        self.supervisor = Supervisor()
        self.processes, self.routers, self.clients = [], [], []
        self._http = http
        self._numbers = count(1)

    async def start(self, groups=1, adapters=(), **options):
        self.processes += [GroupProcess() for _ in range(groups)]
        config = ClusterConfig(
            ModelConfig("scripted", lora=LoraConfig() if adapters else None),
            doors=DoorConfig(port=0, grpc_port=0),
            router=RouterConfig(**options),
        )
        handle = LocalHandle(self.supervisor)
        bundle = scripted_bundle(max_model_len=4096)
        bundle.adapters.update((name, Adapter(name, None, name)) for name in adapters)
        self.router = RouterActor(config, SECRET, next(self._numbers), handle)
        self.routers.append(self.router)
        self._names = ("scripted", *adapters)
        await self.router.add_edition(1, config, bundle)
        self.address = await self.router.start()
        stats = StatsActor(config.stats, 1, self.supervisor.checkpoint, handle)
        await self.router.set_stats(LocalHandle(stats))
        await self.publish()
        assert await self.router.wait_serving(60)
        self.clients.append(AsyncClient(f"127.0.0.1:{self.address.grpc_port}"))

    async def publish(self, draining=()):
        infos = [p.info(slot, draining=slot in draining) for slot, p in enumerate(self.processes)]
        roster = roster_of(next(self._numbers), self._names, infos, GROUP_FINGERPRINT)
        await self.router.set_roster(roster)

    async def view(self):
        return (await self.router.view()).editions[1]

    async def open(self, name, prompt_ids=(5, 6), max_tokens=300):
        """A reply that has begun. Await it for the number of its tokens, which it checks."""
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=name, temperature=1)
        stream = await self.clients[-1].start(Request(str(name), list(prompt_ids), params))
        sampling = TokenSampling(max_tokens, name, 1.0, ignore_eos=True)

        async def read():
            with contextlib.closing(stream):
                tokens = [t async for d in stream for c in d.choices for t in c.token_ids]
            assert tuple(tokens) == expected_output(
                Submission(0, TokenPrompt(prompt_ids), sampling)
            )
            return len(tokens)

        return asyncio.ensure_future(read())

    async def until_running(self, sequences):
        while sum(group.load.running for group in (await self.view()).groups) != sequences:
            await asyncio.sleep(0.005)

    async def call(self, path, body=None):
        url = f"http://127.0.0.1:{self.address.http_port}{path}"
        async with self._http.request("POST" if body else "GET", url, json=body) as response:
            return response

    async def get(self, path):
        async with self._http.get(f"http://127.0.0.1:{self.address.http_port}{path}") as response:
            return samples(await response.read()) if path == "/metrics" else await response.json()


@pytest.fixture
async def rig():
    thresholds = gc.get_threshold()
    async with aiohttp.ClientSession() as http:
        rig = Rig(http)
        yield rig
    for client in rig.clients:
        await client.close()
    for router in rig.routers:
        await router.drain(0)
    for process in rig.processes:
        process.kill()
    gc.unfreeze()
    gc.set_threshold(*thresholds)


async def test_counters_equal_what_clients_got_and_gauges_return_to_zero(rig):
    await rig.start(groups=2)
    for process in rig.processes:
        process.hurry()
    replies = await asyncio.gather(*(rig.open(i, max_tokens=10 + i) for i in range(40)))
    tokens = sum(await asyncio.gather(*replies))
    found = await rig.get("/metrics")
    assert (found["generation_tokens_total"], found["prompt_tokens_total"]) == (tokens, 80)
    assert found["computed_tokens_total"] == tokens + 40
    assert found["request_success_total/length"] == found["time_to_first_token_seconds_count"] == 40
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    assert [found[name] for name in gauges] == [0, 0, 0]


async def test_refusals_are_counted_and_the_view_shows_the_load(rig):
    await rig.start(max_queued_requests=2)
    replies = [await rig.open(i) for i in range(10)]
    with pytest.raises(DuplicateRequestError):
        await rig.open(0)
    replies.append(await rig.open(10))
    with pytest.raises(QueueFullError):
        await rig.open(11)
    await rig.until_running(8)
    found, view = await rig.get("/metrics"), await rig.view()
    assert (found["num_requests_running"], found["num_requests_waiting"]) == (8, 3)
    assert (
        found["request_refused_total/queue_full"] == found["request_refused_total/duplicate"] == 1
    )
    assert [(group.running, group.waiting) for group in view.groups] == [(8, 1)]
    assert view.queued_requests == 2
    assert await rig.get("/status") == await rig.supervisor.status()
    assert (await rig.call("/scale", {"replicas": 9})).status == 400
    for reply in replies:
        reply.cancel()
    await rig.until_running(0)
    assert (await rig.get("/metrics"))["request_success_total/length"] == 0


async def test_gateways_are_told_which_adapters_are_wanted(rig):
    await rig.start(adapters=("sql", "idle", "law"))
    replies = [await rig.open(i) for i in range(9)]
    for name in ("law", "sql"):
        await rig.clients[-1].start(Request(name, [5], SamplingParams(), model=name))
    found = await rig.get("/metrics")
    assert found["lora_requests_info/4//sql,law"] == pytest.approx(time.time(), abs=3600)
    for reply in replies:
        reply.cancel()


@pytest.mark.parametrize(
    ("stop", "options", "reason"),
    [
        (signal.SIGKILL, {}, "its stream broke"),
        (signal.SIGSTOP, {"heartbeat_timeout_s": 3}, "no heartbeat"),
    ],
)
async def test_replies_outlive_their_group(rig, stop, options, reason):
    await rig.start(groups=2, **options)
    replies = await asyncio.gather(*map(rig.open, range(6)))
    await rig.until_running(6)
    rig.processes[0].process.send_signal(stop)
    rig.processes[1].hurry()
    tokens = sum(await asyncio.gather(*replies))
    slot, _, told = rig.supervisor.failures[0]
    assert slot == 0 and reason in told
    found = await rig.get("/metrics")
    assert (found["generation_tokens_total"], found["request_failovers_total"]) == (tokens, 3)


@pytest.mark.parametrize(("token", "reason"), [(HANG, "finished no step"), (CRASH, "MemoryError")])
async def test_a_lost_engine_thread_is_reported_and_health_turns_red(rig, token, reason):
    await rig.start(step_timeout_s=2, failover_timeout_s=0)
    with pytest.raises(UnavailableError):
        await (await rig.open(0, (token,)))
    await eventually(lambda: rig.supervisor.failures)
    assert reason in rig.supervisor.failures[0][2]
    assert (await rig.call("/health")).status == 503


async def test_time_outs_still_fire_after_an_error_in_one_tick(rig, monkeypatch, caplog):
    await rig.start(heartbeat_timeout_s=3)
    with monkeypatch.context() as patch:
        patch.setattr(Router, "tick", lambda *_: 1 / 0)
        await eventually(lambda: "ZeroDivisionError" in caplog.text)
    rig.processes[0].process.send_signal(signal.SIGSTOP)
    await eventually(lambda: rig.supervisor.failures)
    assert "no heartbeat" in rig.supervisor.failures[0][2]


async def test_a_draining_group_hands_over_its_streams(rig):
    await rig.start(groups=2)
    replies = await asyncio.gather(*map(rig.open, range(6)))
    await rig.until_running(6)
    await rig.publish(draining=[0])
    assert (await rig.view()).groups[0].assigned == 0
    rig.processes[0].process.kill()
    rig.processes[1].hurry()
    await asyncio.gather(*replies)
    assert (await rig.get("/metrics"))["group_failures_total"] == 0


async def test_a_draining_router_finishes_its_replies_and_takes_no_more(rig):
    await rig.start()
    reply = await rig.open(0)
    draining = asyncio.ensure_future(rig.router.drain(60))
    assert (await rig.call("/health")).status == 503
    with pytest.raises(UnavailableError):
        await rig.open(1)
    rig.processes[0].hurry()
    await asyncio.gather(reply, draining)
    assert b'"generation_tokens": 300' in rig.supervisor.checkpoint["scripted"]


async def test_a_new_router_adopts_the_group_which_drops_the_orphans(rig):
    await rig.start(failover_timeout_s=0)
    orphans = [await rig.open(i) for i in range(4)]
    await rig.until_running(4)
    before = await rig.get("/metrics")
    await rig.start(groups=0)
    rig.processes[0].hurry()
    await asyncio.gather(*[await rig.open(i, max_tokens=20) for i in range(10, 14)])
    assert (await rig.view()).groups[0].load.running == 0
    errors = await asyncio.gather(*orphans, return_exceptions=True)
    assert {type(error) for error in errors} == {UnavailableError}
    after = await rig.get("/metrics")
    assert after["generation_tokens_total"] >= before["generation_tokens_total"] + 80


async def test_cycles_are_collected_however_few_objects_are_made(rig):
    await rig.start()
    gc.set_threshold(10**9)
    error = InvalidRequestError("a huge prompt")
    error.cycle, watcher = error, weakref.ref(error)
    del error
    await eventually(lambda: watcher() is None)


def test_the_router_and_stats_processes_import_no_model_library():
    code = (
        "import sys, lockstep.cluster.router.actor, lockstep.cluster.stats.actor;"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
