import asyncio
import threading

import pytest

from lockstep import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from lockstep.protos.errors import DuplicateRequestError, QueueFullError, UnavailableError
from lockstep.sampling_params import RequestOutputKind
from tests.support.models.checkpoints import tiny_checkpoint

ENDLESS = SamplingParams(n=200, max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def engine():
    args = AsyncEngineArgs(model=tiny_checkpoint(), max_num_seqs=4)
    with AsyncLLMEngine.from_engine_args(args) as started:
        yield started


async def collect(engine, request_id, kind=RequestOutputKind.CUMULATIVE):
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, output_kind=kind)
    return [output async for output in engine.generate("Hello", params, request_id)]


async def test_each_kind_of_output_tells_the_same_reply(engine):
    cumulative, deltas, (final,) = [await collect(engine, "a", kind) for kind in RequestOutputKind]
    whole = final.outputs[0]
    assert cumulative[-1].outputs == [whole]
    assert [output.finished for output in cumulative] == [False] * (len(cumulative) - 1) + [True]
    assert all(whole.text.startswith(output.outputs[0].text) for output in cumulative)
    assert "".join(c.text for output in deltas for c in output.outputs) == whole.text


async def test_a_duplicate_id_is_refused_and_then_free_again(engine):
    first, second = await asyncio.gather(
        collect(engine, "b"), collect(engine, "b"), return_exceptions=True
    )
    assert isinstance(second, DuplicateRequestError)
    assert first[-1].outputs == (await collect(engine, "b"))[-1].outputs


async def test_abort_ends_the_stream(engine):
    async for output in engine.generate("Hello", ENDLESS, "c"):  # noqa: B007
        await engine.abort("c")
    assert output.finished
    assert output.outputs[-1].finish_reason == "abort"


async def test_an_abort_that_comes_before_admission_is_not_lost(engine, monkeypatch):
    refused = threading.Event()

    async def refuse(request):
        refused.set()
        raise QueueFullError("full")

    async def last():
        return [output async for output in engine.generate("Hello", ENDLESS, "e")][-1]

    with monkeypatch.context() as patch:
        patch.setattr(engine._runtime.service, "start", refuse)
        reading = asyncio.create_task(last())
        await asyncio.to_thread(refused.wait)
        await engine.abort("e")
    assert (await asyncio.wait_for(reading, 60)).outputs[-1].finish_reason == "abort"


@pytest.mark.parametrize("delay_s", [0, 0.0002, 0.001, 0.02])
async def test_a_caller_cancelled_at_any_point_frees_its_id(engine, delay_s):
    async def read():
        async for _ in engine.generate("Hello", ENDLESS, "d"):
            pass

    task = asyncio.create_task(read())
    await asyncio.sleep(delay_s)
    task.cancel()
    await asyncio.wait([task])
    await collect(engine, "meanwhile")
    assert (await collect(engine, "d"))[-1].finished


async def test_a_caller_cancelled_before_a_busy_loop_sees_it_leaves_nothing_running(engine):
    free = threading.Event()
    engine._runtime.soon(free.wait)
    reading = asyncio.ensure_future(anext(engine.generate("Hello", ENDLESS, "f")))
    await asyncio.sleep(0)
    reading.cancel()
    await asyncio.wait([reading])
    free.set()
    assert not await engine._runtime.call(engine._runtime.service.abort("f"))


async def test_health_follows_shutdown():
    engine = AsyncLLMEngine(AsyncEngineArgs(tiny_checkpoint()))
    await engine.check_health()
    engine.shutdown()
    with pytest.raises(UnavailableError):
        await engine.check_health()
