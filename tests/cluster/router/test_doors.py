"""What holds across tenants and across doors: real sockets, the real router, and two real groups.

Each door here has ports of its own, so that a test can choose. With one, both names are that door.
"""

import asyncio
import contextlib
import gc
import json
from collections import Counter
from dataclasses import replace
from itertools import count, product

import aiohttp
import pytest

from lockstep.client import AsyncClient
from lockstep.cluster.doors.serve import open_doors
from lockstep.cluster.router import text
from lockstep.cluster.router.actor import RouterActor
from lockstep.cluster.router.relay.actor import DoorActor
from lockstep.cluster.stats.actor import StatsActor
from lockstep.cluster.views import EditionGroups, Lineup, Listing, Roster
from lockstep.protos import errors
from lockstep.protos.config import (
    ClusterConfig,
    DoorConfig,
    ModelConfig,
    RequestConfig,
    RouterConfig,
)
from lockstep.protos.model import Adapter
from lockstep.protos.tenants import Tenant
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from tests.support.backends import ScriptedBackend, read_all, scripted_bundle
from tests.support.cluster.actors import LocalHandle, RecordingSupervisor, eventually
from tests.support.cluster.scrapes import samples
from tests.support.engine.fake_engine import expected_output
from tests.support.engine.group_process import GROUP_FINGERPRINT, SECRET, GroupProcess
from tests.support.pictures import asking, file_of, noise, picture_bundle, url_part
from tests.support.tenants import bearer, key_of, table_of

pytestmark = pytest.mark.timeout(120)

ANN, BOB = Tenant("ann", best_priority=0), Tenant('b"o/b', best_priority=5)
PAIR = Tenant("pair", max_concurrent_requests=2)
THRIFTY = Tenant("thrifty", tokens_per_minute=6)
NARROW, TUNER = Tenant("narrow", models=("slow",)), Tenant("tuner", models=("sql",))
MODELS = {1: ("fast", "sql", "law"), 2: ("slow",)}  # each with its adapters
PROMPT = [8 + n for n in range(40)]
_numbers = count(1)
either = pytest.mark.parametrize("rig", [1, 2], ids="{} doors".format, indirect=True)
several = pytest.mark.parametrize("rig", [2], ids="{} doors".format, indirect=True)


@pytest.fixture(scope="module")
def groups():
    fast, slow = GroupProcess(), GroupProcess()
    fast.hurry()
    yield {1: fast.info(0), 2: slow.info(1)}
    fast.kill()
    slow.kill()


class Entrance:
    def __init__(self, rig, doors, actor=None):
        self.actor = actor
        self._rig, self._doors = rig, doors

    def client(self, who, **options):
        client = AsyncClient(f"127.0.0.1:{self._doors.grpc_port}", key_of(who.name), **options)
        self._rig.stack.push_async_callback(client.close)
        return client

    async def begin(self, who, request_id, model="slow", tokens=2000, **options):
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=1, **options)
        return await self.client(who).start(Request(request_id, PROMPT, params, model))

    def send(self, who, path, body=None, method=None, headers=None):
        url = f"http://127.0.0.1:{self._doors.http_port}{path}"
        headers = bearer(getattr(who, "name", who)) | (headers or {})
        method = method or ("GET" if body is None else "POST")
        return self._rig.http.request(method, url, json=body, headers=headers)

    async def ask(self, *arguments, **options):
        async with self.send(*arguments, **options) as reply:
            reply.data = await reply.read()
        reply.fields = json.loads(reply.data) if reply.content_type == "application/json" else None
        return reply

    async def complete(self, who, **fields):
        body = {"model": "fast", "prompt": PROMPT, "max_tokens": 3, "ignore_eos": True}
        return await self.ask(who, "/v1/completions", body | fields)


class Rig:
    def __init__(self, stack, http, opened):
        self.stack, self.http, self._opened = stack, http, opened

    async def start(self, groups, doors):
        tenants = table_of(ANN, BOB, PAIR, THRIFTY, NARROW, TUNER)
        self.config = ClusterConfig(
            ModelConfig("scripted"),
            doors=DoorConfig(
                port=0,
                grpc_port=0,
                admin_key=key_of("admin"),
                tenants=tenants,
                api_server_count=doors,
            ),
            router=RouterConfig(max_queued_requests=2),
        )
        supervisor = LocalHandle(RecordingSupervisor())
        self.router = RouterActor(self.config, SECRET, next(_numbers), supervisor)
        self.stack.push_async_callback(self.router.drain, 0)
        for number, (name, *adapters) in MODELS.items():
            bundle = scripted_bundle(max_model_len=4096)
            bundle.adapters.update((each, Adapter(each, None, each)) for each in adapters)
            config = replace(self.config, requests=RequestConfig((name,), seed=1))
            await self.router.add_edition(number, config, bundle)
        self._editions = {n: EditionGroups((g,), GROUP_FINGERPRINT) for n, g in groups.items()}
        await self.publish(MODELS)
        self.address = await self.router.start()
        await self.router.set_stats(LocalHandle(StatsActor(self.config.stats, 1, None, supervisor)))
        if doors == 1:
            self.a = self.b = Entrance(self, self._opened[-1])
        else:
            self.a, self.b = [await self.new_door(index) for index in range(doors)]
        assert await self.router.wait_serving(60)

    async def publish(self, models, *hold):
        lineup = Lineup(next(_numbers), tuple(Listing(MODELS[n], n, *hold) for n in models))
        await self.router.set_roster(Roster(lineup, self._editions))

    async def new_door(self, index, secret=SECRET):
        actor = DoorActor(self.config.doors, secret, index)
        await actor.start(*self.address.relay)
        return Entrance(self, self._opened[-1], actor)

    async def counters(self, model):
        lines = (await self.b.ask("admin", "/metrics")).data.splitlines(keepends=True)
        own = f'model_name="{model}"'.encode()
        return samples(b"".join(line for line in lines if own in line or line[:1] == b"#"))

    def sequences(self):
        return sum(view.sequences for view in self.router._tokens.views().values())


@pytest.fixture
async def rig(request, groups, monkeypatch):
    opened, thresholds = [], gc.get_threshold()

    async def open_apart(directory, config, *others):
        apart = replace(config, port=0, grpc_port=0, api_server_count=1)
        opened.append(await open_doors(directory, apart, *others))
        return opened[-1]

    monkeypatch.setattr(text, "open_doors", open_apart)
    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(stack, await stack.enter_async_context(aiohttp.ClientSession()), opened)
        await rig.start(groups, request.param)
        yield rig
    gc.unfreeze()
    gc.set_threshold(*thresholds)


@either
async def test_usage_by_tenant_and_model_is_what_clients_were_told(rig):
    told = Counter()
    for number, who in enumerate([ANN, BOB, ANN, BOB, ANN]):
        door = (rig.a, rig.b)[number % 2]
        reply = await door.complete(who, prompt=[PROMPT, PROMPT[: number + 1]], n=2, stop="e")
        streamed = await read_all(await door.begin(who, "r", "fast", 5 + number, seed=number))
        sampling = TokenSampling(5 + number, number, 1.0, ignore_eos=True)
        expected = expected_output(Submission(0, TokenPrompt(tuple(PROMPT)), sampling))
        assert tuple(streamed.choices[0].token_ids) == expected
        usage, last = reply.fields["usage"], streamed.usage
        told[f"prompt_tokens_total/{who.name}"] += usage["prompt_tokens"] + last.prompt_tokens
        told[f"generation_tokens_total/{who.name}"] += usage["completion_tokens"] + 5 + number
        told[f"requests_total/{who.name}"] += 3
    fast, slow = await rig.counters("fast"), await rig.counters("slow")
    assert {name: fast[f"tenant_{name}"] for name in told} == told
    generated = sum(tokens for name, tokens in told.items() if name.startswith("generation"))
    assert fast["generation_tokens_total"] == generated
    assert fast["e2e_request_latency_seconds_count"] == 15
    assert not any(name.startswith("tenant_") for name in slow)


@either
async def test_a_tenant_finds_only_its_own_cached_pages_whatever_its_salt(rig):
    prompt = [8 + next(_numbers) % 50, *PROMPT]

    async def cached(door, who, **fields):
        usage = (await door.complete(who, prompt=prompt, **fields)).fields["usage"]
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    assert [await cached(rig.a, ANN), await cached(rig.b, ANN)] == [0, 32]
    assert await cached(rig.a, BOB) == await cached(rig.a, "admin") == 0
    for who in (BOB, "admin"):
        assert await cached(rig.a, who, cache_salt=ANN.own("")) == 0


@either
async def test_ids_are_each_tenants_own_at_every_door_and_on_every_model(rig):
    anns, bobs = await rig.a.begin(ANN, "x"), await rig.a.begin(BOB, "x")
    for model in ("slow", "fast"):
        with pytest.raises(errors.DuplicateRequestError, match="'x'"):
            await rig.b.begin(ANN, "x", model)
    body = {"model": "fast", "prompt": PROMPT, "max_tokens": 1}
    meshed = await rig.b.ask(ANN, "/v1/completions", body, headers={"X-Request-Id": "x"})
    assert (meshed.status, meshed.headers["X-Request-Id"]) == (200, "x")
    assert (await rig.counters("fast"))["request_refused_total/duplicate"] == 1
    for stranger in (PAIR, Tenant("admin")):
        for guess in ("x", ANN.own("x")):
            assert not await rig.b.client(stranger).abort(guess)
    assert await rig.b.client(ANN).abort("x")
    assert (await read_all(anns)).choices[0].finish_reason == "abort"
    assert (await rig.router.view()).in_flight == {BOB.name: 1}
    bobs.close()
    await eventually(lambda: not rig.sequences())


@either
async def test_a_held_request_is_aborted_from_any_door_by_its_tenant_alone(rig):
    await rig.publish(MODELS, "is paused", 8, 3600)
    held = asyncio.ensure_future(rig.a.begin(ANN, "x"))
    await eventually(lambda: rig.router._front.num_in_flight)
    assert not await rig.b.client(BOB).abort("x") and await rig.b.client(ANN).abort("x")
    assert (await read_all(await held)).choices[0].finish_reason == "abort"
    assert (await rig.counters("slow"))["request_success_total/abort"] == 1
    assert not (rig.sequences() or (await rig.router.view()).in_flight)


@either
async def test_limits_hold_across_doors_and_models_and_say_when_to_come_back(rig):
    for door in (rig.a, rig.b) * 5:  # a place is free again by the time that its reply has come
        calls = (door.complete(PAIR, prompt=[PROMPT] * 3) for _ in range(2))
        assert [reply.status for reply in await asyncio.gather(*calls)] == [200, 200]
    held = [await rig.a.begin(PAIR, "1"), await rig.b.begin(PAIR, "2")]
    refusal = await rig.b.complete(PAIR)
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    assert "max-concurrent-requests" in refusal.fields["error"]["message"]

    assert (await rig.a.complete(THRIFTY, max_tokens=26)).status == 200  # ten minutes' debt
    assert 480 < int((await rig.b.complete(THRIFTY)).headers["Retry-After"]) <= 601
    with pytest.raises(errors.TenantLimitError) as limit:
        await rig.b.begin(THRIFTY, "1")
    assert 480 < limit.value.retry_after_s <= 601
    found = await rig.counters("fast")
    assert found["request_refused_total/tenant_limit"] == 2
    assert found["tenant_refused_total/pair"] == found["tenant_refused_total/thrifty"] == 1

    held += [await (rig.a, rig.b)[n % 2].begin(ANN, str(n)) for n in range(9)]
    for door in (rig.a, rig.b):
        with pytest.raises(errors.QueueFullError, match="queue is full"):
            await door.begin(ANN, "one too many")
    held.append(await rig.a.begin(BOB, "its own share"))
    for stream in held:
        stream.close()


@either
async def test_a_tenant_sees_only_its_models_and_gets_no_better_priority_than_its_best(rig):
    async def listed(who):
        return [card["id"] for card in (await rig.b.ask(who, "/v1/models")).fields["data"]]

    assert await listed(ANN) == ["fast", "sql", "law", "slow"]
    assert (await listed(NARROW), await listed(TUNER)) == (["slow"], ["sql"])
    unknown = product((NARROW, TUNER), ("fast", "law", "none"))
    for who, model in (*unknown, (NARROW, "sql"), (TUNER, "slow")):
        hidden = await rig.a.complete(who, model=model)
        assert hidden.status == (await rig.a.ask(who, f"/v1/models/{model}")).status == 404
        assert hidden.fields["error"]["message"].endswith(f"use {who.models[0]!r}")
        with pytest.raises(errors.UnknownModelError):
            await rig.a.begin(who, "r", model)
    assert (await rig.a.complete(TUNER, model=None)).status == 404
    assert (await rig.a.client(TUNER, model="sql").model_info()).adapters == ("sql",)
    assert (await rig.a.complete(NARROW, model=None, max_tokens=1)).fields["model"] == "slow"

    backend = rig.router._tokens.editions[1].backend
    for who, asked, given in ((ANN, -3, 0), (ANN, 2, 2), (BOB, 0, 5), ("admin", -3, -3)):
        reply = await rig.a.complete(who, priority=asked)
        assert backend.recent._submissions[-1].priority == given
        assert ("priority -3 has no effect" in str(reply.headers)) == (who == ANN and asked < 0)


@either
@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_is_found_at_any_door_by_its_tenant_alone(rig, stream):
    body = {"model": "fast", "input": "Hello", "max_output_tokens": 2}
    reply = await rig.a.ask(ANN, "/v1/responses", body | {"stream": stream})
    last = json.loads(reply.data.split(b"data: ")[-1])
    path = "/v1/responses/" + (response_id := last.get("response", last)["id"])
    assert (await rig.b.ask(ANN, path)).fields["id"] == response_id
    later = body | {"previous_response_id": response_id}
    assert (await rig.b.ask(ANN, "/v1/responses", later)).status == 200
    for stranger in (BOB, "admin"):
        assert (await rig.b.ask(stranger, "/v1/responses", later)).status == 400
        for method in ("GET", "DELETE"):
            assert (await rig.b.ask(stranger, path, method=method)).status == 404
    assert (await rig.b.ask(ANN, path, method="DELETE")).status == 200
    assert (await rig.a.ask(ANN, path)).status == 404


@either
async def test_new_tenants_are_in_force_at_every_door_and_running_requests_go_on(rig):
    running, newcomer = await rig.a.begin(ANN, "r", tokens=2), Tenant("new")
    await rig.router.set_tenants(table_of(newcomer))
    for door in (rig.a, rig.b):
        assert [(await door.complete(who)).status for who in (ANN, newcomer)] == [401, 200]
    assert (await read_all(running)).usage.completion_tokens == 2


@several
async def test_a_lost_door_frees_all_that_it_held_and_its_successor_is_told_everything(rig):
    lost = [await rig.a.begin(PAIR, "1"), await rig.a.begin(PAIR, "2")]
    kept = await rig.b.begin(ANN, "kept", tokens=4)
    body = {"model": "slow", "input": "Hello", "stream": True}
    async with rig.a.send(ANN, "/v1/responses", body) as events:
        rig.a.actor._uplink.wire.close()
        last = json.loads((await events.read()).split(b"data: ")[-1])
    assert last["type"] == "response.failed"
    for stream in lost:
        with pytest.raises(errors.UnavailableError, match="router was lost"):
            await read_all(stream)
    with pytest.raises(errors.UnavailableError):
        await rig.a.actor.ping()
    assert (await read_all(kept)).usage.completion_tokens == 4
    assert (rig.sequences(), (await rig.router.view()).in_flight) == (0, {})

    await rig.router.set_tenants(table_of(PAIR))
    await rig.publish([1])
    await rig.router.remove_edition(2)
    successor = await rig.new_door(0)
    assert (await read_all(await successor.begin(PAIR, "1", "fast", 3))).usage is not None
    assert (await successor.complete(ANN)).status == 401
    assert (await successor.complete(PAIR, model="slow")).status == 404


@several
async def test_the_router_has_counted_every_token_that_a_door_has_sent(rig, monkeypatch):
    monkeypatch.setattr(rig.a.actor, "_report", lambda: None)  # as if it died before its next tick
    stream, got = await rig.a.begin(ANN, "r"), 0
    for _ in range(3):
        got += len((await anext(stream)).choices[0].token_ids)
    counters = await rig.counters("slow")
    stream.close()
    assert counters["prompt_tokens_total"] == len(PROMPT)
    assert counters["generation_tokens_total"] >= got >= 3


@several
async def test_doors_draw_different_seeds_and_a_peer_without_the_secret_is_shut_out(rig):
    replies = [await read_all(await door.begin(ANN, "r", "fast", 30)) for door in (rig.a, rig.b)]
    assert replies[0].choices[0].token_ids != replies[1].choices[0].token_ids
    with pytest.raises(errors.UnavailableError):
        await rig.new_door(0, secret="a guess")
    assert (await rig.a.complete(ANN)).status == 200


@several
async def test_a_door_that_does_not_read_holds_up_no_other_and_loses_no_token(rig):
    stream = await rig.a.begin(ANN, "r", "fast", 1500, seed=1, logprobs=0)
    transport = rig.a.actor._uplink.wire._transport
    transport.pause_reading()
    assert (await rig.b.complete(ANN)).status == 200
    await eventually(lambda: not rig.sequences())
    transport.resume_reading()
    [choice] = (await read_all(stream)).choices
    sampling = TokenSampling(1500, 1, 1.0, ignore_eos=True)
    expected = expected_output(Submission(0, TokenPrompt(tuple(PROMPT)), sampling))
    assert (tuple(choice.token_ids), len(choice.logprobs)) == (expected, 1500)


@several
async def test_a_picture_reaches_the_router_whole_from_either_door(rig, monkeypatch):
    bundle, image = picture_bundle(), noise()
    await rig.router.add_edition(3, replace(rig.config, requests=RequestConfig(("eyes",))), bundle)
    backend = ScriptedBackend(bundle)
    monkeypatch.setattr(rig.router._tokens.editions[3].backend, "submit", backend.submit)
    monkeypatch.setitem(MODELS, 3, ("eyes",))
    await rig.publish(MODELS)
    body = {"model": "eyes", "messages": asking(url_part(file_of(image)), "Look")}
    for door, who in ((rig.a, ANN), (rig.b, BOB)):
        assert (await door.ask(who, "/v1/chat/completions", body)).status == 200
    anns, bobs = (submission.prompt for submission in backend.submissions)
    assert anns.pictures[0].picture.pixels == bobs.pictures[0].picture.pixels == image.tobytes()
    assert anns.scope != bobs.scope


@several
async def test_a_stop_lets_every_doors_requests_finish_and_refuses_new_ones(rig):
    streams = [await door.begin(ANN, str(n), tokens=3) for n, door in enumerate((rig.a, rig.b))]
    endless = await rig.b.begin(ANN, "endless")  # The door stays open for as long as this runs.
    draining = asyncio.create_task(rig.router.drain(60))
    await asyncio.sleep(0)
    assert (await rig.b.complete(ANN)).status == 503
    endless.close()
    assert [(await read_all(stream)).usage.completion_tokens for stream in streams] == [3, 3]
    await draining
