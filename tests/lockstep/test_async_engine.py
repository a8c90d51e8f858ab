import asyncio

import pytest

from lockstep import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from lockstep.protos.errors import DuplicateRequestError, UnavailableError
from lockstep.sampling_params import RequestOutputKind
from tests.support.checkpoints import tiny_checkpoint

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


async def test_health_follows_shutdown():
    engine = AsyncLLMEngine(AsyncEngineArgs(tiny_checkpoint()))
    await engine.check_health()
    engine.shutdown()
    with pytest.raises(UnavailableError):
        await engine.check_health()
