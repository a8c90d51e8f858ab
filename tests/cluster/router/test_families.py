"""Every family keeps its bits when the real router moves its replies off an engine that fails.

The groups are real engines behind their gRPC streams, in this process.
"""

import asyncio
import gc
import threading
from contextlib import ExitStack, closing
from itertools import count

import pytest

from lockstep.client import AsyncClient
from lockstep.cluster.router.actor import RouterActor
from lockstep.cluster.views import GroupInfo
from lockstep.protos.config import ClusterConfig, DoorConfig
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams
from lockstep.workers.engine.thread import EngineThread
from lockstep.workers.group.stream import GroupServer
from tests.support.cluster.actors import LocalHandle, RecordingSupervisor, eventually, roster_of
from tests.support.cpu.golden_models import CASES, FAMILIES, write_model, write_tokenizer
from tests.support.engine.group_process import GROUP_FINGERPRINT, SECRET
from tests.support.engine.groups import bundle_of, started_engine
from tests.support.marks import slow
from tests.workers.engine.test_same_tokens_by_family import STEM

pytestmark = pytest.mark.timeout(120)

PARAMS = SamplingParams(max_tokens=12, seed=1, temperature=1, logprobs=2, ignore_eos=True)
PROMPTS = [STEM, STEM[:30]]
# Between them these have each kind of cache.
UNLIKE = ("qwen3_5_moe_text", "nemotron_h", "deepseek_v3", "gemma4_text", "gpt_oss")


@pytest.fixture(autouse=True)
def collector_as_it_was():
    thresholds = gc.get_threshold()
    yield
    gc.unfreeze()
    gc.set_threshold(*thresholds)


def fail_in_mid_answer(engine, heard):
    """Let no reply get past its fourth token, and raise once the client has some."""
    step, updates = engine.step, count(1)

    def doomed():
        report = step()
        if report and any(update.token_ids for update in report.updates) and next(updates) > 4:
            heard.wait(60)
            raise MemoryError("planted")
        return report

    engine.step = doomed


def serving(stack, slot, engine):
    server = GroupServer(SECRET, "127.0.0.1")
    thread = EngineThread(engine, server.on_report, server.on_failure)
    address = server.start(thread)
    stack.callback(thread.finish)
    stack.callback(server.stop)
    return GroupInfo(slot, 1, address, engine.capacity, False, GROUP_FINGERPRINT)


@pytest.mark.parametrize("family", [x if x in UNLIKE else slow(x) for x in FAMILIES])
async def test_a_failover_changes_no_bit(family, tmp_path):
    write_model(CASES[f"{family} float32"], tmp_path)
    write_tokenizer(tmp_path)
    bundle, supervisor, heard = bundle_of(tmp_path), RecordingSupervisor(), threading.Event()
    config = ClusterConfig(bundle.model.config, doors=DoorConfig(port=0, grpc_port=0))
    router, numbers = RouterActor(config, SECRET, 1, LocalHandle(supervisor)), count(1)
    await router.add_edition(1, config, bundle)
    client = AsyncClient(f"127.0.0.1:{(await router.start()).grpc_port}")

    async def serve_from(group):
        names = [bundle.model.name]
        await router.set_roster(roster_of(next(numbers), names, [group], GROUP_FINGERPRINT))
        assert await router.wait_serving(60)

    async def reply(prompt, salt):
        steps, request = [], Request(str(next(numbers)), prompt, PARAMS, cache_salt=salt)
        with closing(await client.start(request)) as stream:
            async for delta in stream:
                steps += [step for choice in delta.choices for step in choice.logprobs or ()]
                if steps:
                    heard.set()
        return steps

    with ExitStack() as stack:
        options = {"max_num_seqs": 2, "num_gpu_blocks_override": 64}
        first, second = (
            stack.enter_context(started_engine(tmp_path, max_num_batched_tokens=n, **options))
            for n in (256, 37)
        )
        fail_in_mid_answer(first, heard)
        try:
            await serve_from(serving(stack, 0, first))
            moved = asyncio.gather(*(reply(prompt, "moved") for prompt in PROMPTS))
            await eventually(lambda: supervisor.failures or moved.done())
            await serve_from(serving(stack, 1, second))
            replies = await moved
            assert replies == [await reply(prompt, "undisturbed") for prompt in PROMPTS]
        finally:
            await client.close()
            await router.drain(0)
    assert supervisor.failures and list(map(len, replies)) == [12, 12]
