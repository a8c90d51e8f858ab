"""`AsyncClient` and `Client` against a real door."""

import asyncio
import contextlib
import dataclasses
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.chat import ChatCompletionMessage

from lockstep.client import AsyncClient, Client
from lockstep.protos import errors
from lockstep.protos.config import RequestConfig
from lockstep.protos.text.requests import ChatPrompt, Request
from lockstep.protos.text.sampling import SamplingParams
from tests.support.backends import collect, read_all
from tests.support.doors import HELLO, wait_until

PARAMS = SamplingParams()


@pytest.fixture
async def remote(site):
    async with AsyncClient(site.address) as client:
        yield client


@pytest.fixture
def client(site):
    with Client(site.address) as client:
        yield client


@pytest.mark.parametrize("prompt", ["Hi 😎", [5, 6, 7], ChatPrompt(HELLO)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 2, "logprobs": 2, "prompt_logprobs": 1, "stop": " there", "seed": -5},
        {"max_tokens": 0, "logprobs": 0, "prompt_logprobs": 0},
    ],
)
async def test_the_async_client_loses_nothing(site, remote, prompt, options):
    options = {"seed": 1, **options}
    far = await collect(remote, prompt, **options)
    near = site.run(collect(site.layer, prompt, **options))
    assert (far.choices, far.usage) == (near.choices, near.usage)
    assert far.prompt == dataclasses.replace(near.prompt, token_ids=list(near.prompt.token_ids))
    assert far.metrics == site.observer.records[0].metrics
    rules = [submission.task for submission in site.backend.submissions]
    assert rules[: len(rules) // 2] == rules[len(rules) // 2 :]


async def test_the_other_calls_match_the_layer(site, remote):
    for prompt in ("Hi", "", ChatPrompt(HELLO)):
        assert await remote.tokenize(prompt) == site.run(site.layer.tokenize(prompt))
    assert await remote.detokenize(await remote.tokenize("a 😎")) == "a 😎"
    assert await remote.model_info() == site.run(site.layer.model_info())


async def test_errors_come_back_as_they_were_raised(site, remote):
    kinds = (errors.QueueFullError, errors.UnavailableError, errors.GenerationError)
    for error in (errors.InvalidRequestError("bad é", "né"), *(kind("why") for kind in kinds)):
        site.backend.refusal = error
        with pytest.raises(type(error)) as caught:
            await remote.start(Request("a", "Hi", PARAMS))
        assert (caught.value.args, vars(caught.value)) == (error.args, vars(error))


async def test_what_cannot_be_sent_is_refused_by_name(remote):
    cases = [
        (Request("a", "\ud800", PARAMS), "prompt"),
        (Request("a", [2**40], PARAMS), "prompt"),
        (Request("a", "a" * 2**22, PARAMS), None),
        (Request("a", "Hi", PARAMS, priority=1.5), "priority"),
        (Request("a", ChatPrompt([{"content": object()}]), PARAMS), "messages"),
        (Request("a", ChatPrompt([{"content": "\ud800"}]), PARAMS), "messages"),
    ]
    for request, field in cases:
        with pytest.raises(errors.InvalidRequestError) as caught:
            await remote.start(request)
        assert caught.value.field == field


async def test_only_trusted_clients_may_send_a_template(serve, remote):
    chat = ChatPrompt(HELLO, chat_template="{{ messages[0].content }}!")
    for ask in (lambda: remote.start(Request("a", chat, PARAMS)), lambda: remote.tokenize(chat)):
        with pytest.raises(errors.InvalidRequestError, match="--chat-template"):
            await ask()
    async with AsyncClient(serve(requests=RequestConfig(trusted_clients=True)).address) as owner:
        assert await owner.tokenize(chat) == await owner.tokenize("Hello!")


async def test_the_openai_client_s_objects_are_sent_as_their_json(site, remote):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = ChatPrompt([*HELLO, ChatCompletionMessage(role="assistant", tool_calls=[call])])
    assert await remote.tokenize(chat) == site.run(site.layer.tokenize(chat))


async def test_a_failure_comes_after_the_tokens_before_it(site, remote):
    site.backend.script = [40, 41, errors.GenerationError("broken")]
    tokens = []
    with pytest.raises(errors.GenerationError, match="broken"):
        async for delta in await remote.start(Request("a", "Hi", PARAMS)):
            tokens += delta.choices[0].token_ids
    assert tokens == [40, 41]


async def test_one_of_two_equal_ids_is_refused(site, remote):
    site.hold()
    starts = [remote.start(Request("a", "Hi", PARAMS)) for _ in range(2)]
    results = await asyncio.gather(*starts, return_exceptions=True)
    (stream,) = [r for r in results if not isinstance(r, errors.DuplicateRequestError)]
    site.release()
    assert (await read_all(stream)).choices[0].text == "Hello there"


async def test_abort_and_close(site, remote):
    site.hold()
    aborted, closed, cut = [await remote.start(Request(name, "Hi", PARAMS)) for name in "abc"]
    assert await remote.abort("a") and not await remote.abort("z")
    assert (await read_all(aborted)).choices[0].finish_reason == "abort"
    closed.close()
    assert [delta async for delta in closed] == []
    wait_until(lambda: site.layer.num_in_flight == 1)
    await remote.close()
    for work in (read_all(cut), remote.model_info()):
        with pytest.raises(errors.UnavailableError, match="closed"):
            await work
    wait_until(lambda: site.layer.num_in_flight == 0)


async def test_a_cancelled_start_leaves_nothing_running(site, remote):
    site.hold()
    for step in range(20):
        task = asyncio.ensure_future(collect(remote))
        await asyncio.sleep(step / 5000)
        task.cancel()
    await remote.model_info()
    await asyncio.to_thread(wait_until, lambda: site.layer.num_in_flight == 0)


def test_async_clients_work_from_many_loops(site):
    async def session():
        async with AsyncClient(site.address) as remote:
            replies = await asyncio.gather(*(collect(remote) for _ in range(8)))
        return {reply.choices[0].text for reply in replies}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: asyncio.run(session()), range(6))) == [{"Hello there"}] * 6


def test_the_blocking_client(site, client):
    output = client.generate("Hi", SamplingParams(logprobs=1), "a", priority=2)
    assert (output.request_id, output.prompt, output.finished) == ("a", "Hi", True)
    assert output.outputs[0].text == client.chat(HELLO).outputs[0].text == "Hello there"
    assert len(output.outputs[0].logprobs) == len(output.outputs[0].token_ids)
    assert site.backend.submissions[0].priority == 2
    assert client.generate({"prompt_token_ids": [5, 6]}).prompt_token_ids == [5, 6]
    assert client.detokenize(client.tokenize("Hi")) == "Hi"
    assert client.model_info().names == ("scripted",)
    assert not client.abort("a")
    with pytest.raises(errors.InvalidRequestError, match="multi_modal_data"):
        client.generate({"prompt": "Hi", "multi_modal_data": {"image": b"GIF89a"}})


def test_leaving_a_stream_aborts_its_request(site, client):
    site.backend.step_s = 0.1
    for _ in client.stream("Hi", SamplingParams(max_tokens=None, ignore_eos=True)):
        break
    wait_until(lambda: site.backend.aborted)


async def test_nothing_listening_is_a_clear_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with Client(address) as client, pytest.raises(errors.UnavailableError, match=address):
            client.generate("Hi")
        async with AsyncClient(address) as remote:
            with pytest.raises(errors.UnavailableError, match="lockstep serve"):
                await collect(remote)


def _turn_away(listener):
    """Take one connection, stop listening, and answer its call with HTTP/2's GOAWAY."""
    with listener:
        link, _ = listener.accept()
    with link:
        link.sendall(bytes.fromhex("000000 04 00 00000000"))  # empty SETTINGS
        heard = b""
        while b"/lockstep." not in heard and (more := link.recv(4096)):
            heard += more
        link.sendall(bytes.fromhex("000008 07 00 00000000 00000000 00000002"))
        with contextlib.suppress(ConnectionError):
            while link.recv(4096):
                pass


async def _with_async_client(address, use):
    async with AsyncClient(address) as remote:
        await use(remote)


def _with_client(address, use):
    with Client(address) as client:
        use(client)


@pytest.mark.parametrize(
    "call",
    [
        lambda address: _with_client(address, lambda client: client.generate("Hi")),
        lambda address: _with_client(address, lambda client: client.embed("Hi")),
        lambda address: _with_client(address, Client.model_info),
        lambda address: asyncio.run(_with_async_client(address, collect)),
        lambda address: asyncio.run(_with_async_client(address, AsyncClient.model_info)),
    ],
    ids=["stream", "pool", "unary", "async stream", "async unary"],
)
def test_a_call_that_a_closing_server_turns_away_ends(call):
    listener = socket.create_server(("127.0.0.1", 0))
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    threading.Thread(target=_turn_away, args=[listener], daemon=True).start()
    with pytest.raises(errors.UnavailableError, match=address) as caught:
        call(address)
    assert "failed to connect" not in str(caught.value)  # which would be a second attempt's words


def test_a_client_process_is_light_and_exits_quietly(site):
    program = f"""
import asyncio, sys
from lockstep.client import AsyncClient
for _ in range(2):
    asyncio.run(AsyncClient({site.address!r}).model_info())
print(sorted({{"torch", "ray", "aiohttp", "transformers", "numpy"}} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[]\n", "")
