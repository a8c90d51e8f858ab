"""Pictures take bounded memory, give it back, and hold up no other request."""

import asyncio
import itertools
import threading

import pytest

from lockstep.cluster.requests.media import decoding, limits
from lockstep.protos.errors import (
    DeadlineError,
    DuplicateRequestError,
    InvalidRequestError,
    QueueFullError,
    UnavailableError,
)
from lockstep.protos.text.requests import ChatPrompt, Request
from lockstep.protos.text.sampling import SamplingParams
from tests.support.backends import collect, read_all
from tests.support.pictures import asking, declaring, file_of, noise, url_part

DATA = file_of(noise())
ROOM_FOR_ONE = 1.5 * 56 * 56 * 3 / 2**20
_ids = itertools.count()


def request(*sources, request_id=None, params=None, **fields):
    prompt = ChatPrompt(asking(*map(url_part, sources or [DATA])))
    return Request(request_id or f"p{next(_ids)}", prompt, params or SamplingParams(), **fields)


@pytest.fixture
def decodes(monkeypatch):
    """The threads on which pictures were decoded. Clear its `gate` to hold them."""

    class Decodes(list):
        gate = threading.Event()

    def decode(*arguments, real=decoding.decode):
        noted.append(threading.current_thread())
        assert noted.gate.wait(60)
        return real(*arguments)

    noted = Decodes()
    noted.gate.set()
    monkeypatch.setattr(decoding, "decode", decode)
    yield noted
    noted.gate.set()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


async def test_streams_and_refusals_go_on_while_every_decoder_is_busy(model, decodes):
    served = model()
    decodes.gate.clear()
    starts = [asyncio.create_task(served.layer.start(request())) for _ in range(7)]
    await until(lambda: len(decodes) == limits.SMALL_DECODERS)
    assert (await collect(served.layer)).choices[0].text == "Hi"
    assert "limit is 67108864" in await served.refusal(declaring("PNG", 60_000, 60_000))
    assert "one picture too many" in await served.refusal(*[DATA] * 257)
    assert len(decodes) == limits.SMALL_DECODERS and threading.current_thread() not in decodes
    decodes.gate.set()
    for start in starts:
        assert (await read_all(await start)).choices[0].text == "Hi"


async def test_a_file_that_is_sent_again_is_decoded_once_for_each_salt(model, decodes, monkeypatch):
    layer, other = model().layer, file_of(noise(seed=1))

    async def count(*sources, **fields):
        before = len(decodes)
        await read_all(await layer.start(request(*sources, **fields)))
        return len(decodes) - before

    assert [await count(DATA, DATA), await count(DATA, other)] == [1, 1]
    assert [await count(DATA, cache_salt="a"), await count(DATA, cache_salt="a")] == [1, 0]
    monkeypatch.setattr(limits, "CACHE_BYTES", 56 * 56 * 3)
    assert [await count(other, cache_salt="a"), await count(DATA, cache_salt="a")] == [1, 1]


async def test_a_request_waits_for_the_memory_that_another_holds(model, decodes):
    served = model(max_picture_memory_mib=ROOM_FOR_ONE)
    served.backend.gate.clear()
    first = await served.layer.start(request())
    second = asyncio.create_task(served.layer.start(request(file_of(noise(seed=1)))))
    with pytest.raises(DeadlineError):
        await served.layer.start(request(timeout_s=0.05))
    assert len(decodes) == 1 and not second.done()
    first.close()
    await second
    third = asyncio.create_task(served.layer.start(request()))
    await asyncio.sleep(0.02)
    served.layer.close()
    with pytest.raises(UnavailableError):
        await third


async def test_the_memory_comes_back_however_a_request_ends(model, monkeypatch):
    monkeypatch.setattr(limits, "ROOM_TIMEOUT_S", 0.01)
    served = model(max_picture_memory_mib=ROOM_FOR_ONE)
    layer = served.layer
    assert "past --max-picture-memory-mib" in await served.refusal(DATA, DATA)
    assert "is a broken picture" in await served.refusal(DATA[:-900])
    with pytest.raises(InvalidRequestError, match="logprobs"):
        await layer.start(request(params=SamplingParams(logprobs=100)))
    served.backend.refusal = UnavailableError("no group")
    with pytest.raises(UnavailableError):
        await layer.start(request())
    served.backend.refusal = None
    await layer.tokenize(request().prompt)
    await read_all(await layer.start(request()))

    served.backend.gate.clear()
    await layer.start(request(request_id="held"))
    with pytest.raises(DuplicateRequestError):
        await layer.start(request(request_id="held"))
    with pytest.raises(QueueFullError, match="--max-picture-memory-mib"):
        await layer.start(request())
    assert await layer.abort("held")
    (await layer.start(request())).close()


async def test_the_files_that_wait_are_bounded(model, decodes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PREPARING_BYTES", 1)
    served = model()
    decodes.gate.clear()
    first = asyncio.create_task(served.layer.start(request()))
    await until(lambda: decodes)
    with pytest.raises(QueueFullError, match="too many pictures"):
        await served.layer.start(request())
    first.cancel()
    await asyncio.wait([first])
    decodes.gate.set()
    assert await served.tiles(DATA)
