"""Each way in, while its model is held: an abort finds the request, and its time-out runs."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from lockstep import Client
from lockstep.cluster.requests.bounds.portions import WORKING_FOR
from lockstep.cluster.views import Lineup, Listing
from lockstep.protos.errors import DeadlineError, UnavailableError
from lockstep.protos.tenants import Sender, Tenant
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams
from tests.support.backends import read_all, scripted_layer
from tests.support.doors import HELLO, read_reply, wait_until
from tests.support.tenants import bearer, table_of

_serials = count(2)
ID = {"X-Request-Id": "x"}
POSTS = {
    "a body's id": ("/v1/completions", {"prompt": ["a", "b"], "request_id": "x"}, None),
    "a header": ("/v1/chat/completions", {"messages": HELLO, "stream": True}, ID),
    "responses": ("/v1/responses", {"input": "Hi", "request_id": "unknown here"}, ID),
    "messages": ("/v1/messages", {"messages": HELLO, "max_tokens": 4, "model": "scripted"}, ID),
}


def hold(site, why="is paused"):
    lineup = Lineup(next(_serials), (Listing(("scripted",), 0, why, 8, 3600),))
    site.call(lambda: site.directory.set_lineup(lineup))


@pytest.mark.parametrize(("path", "body", "headers"), POSTS.values(), ids=POSTS)
def test_an_aborted_request_ends_at_once_and_reaches_no_group(site, path, body, headers):
    hold(site)
    with Client(site.address) as client, contextlib.closing(site.send(path, body, headers)) as sent:
        wait_until(lambda: site.directory.num_waiting)
        assert not client.abort("y") and client.abort("x")
        read_reply(sent.getresponse())
    assert {record.finish_reasons for record in site.observer.records} == {("abort",)}
    assert not site.backend.submissions


def test_an_aborted_rpc_finishes_as_a_running_one_does(site):
    hold(site)
    with Client(site.address) as client, ThreadPoolExecutor() as pool:
        reply = pool.submit(client.generate, "Hi", None, "x")
        wait_until(lambda: site.directory.num_waiting)
        assert client.abort("x") and reply.result().outputs[0].finish_reason == "abort"


def test_a_time_out_ends_the_wait_at_every_door(site):
    hold(site)
    assert site.complete(timeout=0.001).status == site.chat(timeout=0.001).status == 504
    assert site.ask("/v1/embeddings", {"input": "Hi", "timeout_s": 0.001}).status == 504
    with Client(site.address) as client:
        for call in (client.generate, client.embed):
            with pytest.raises(DeadlineError, match="is paused"):
                call("Hi", timeout_s=0.001)


def test_the_request_layer_is_told_how_long_a_request_was_held(site, monkeypatch):
    senders = []

    async def refuse(request):
        senders.append(request.sender)
        raise UnavailableError

    monkeypatch.setattr(site.layer, "start", refuse)
    site.complete()
    hold(site)
    with contextlib.closing(site.send("/v1/completions", {"prompt": "Hi"})) as sent:
        wait_until(lambda: site.directory.num_waiting)
        assert site.complete(timeout=0.02).status == 504  # so some time has passed
        hold(site, "")
        sent.getresponse()
    assert senders[0].held_s == 0 < senders[1].held_s


async def test_the_wait_counts_in_the_time_out_and_in_the_times():
    served = scripted_layer()
    served.backend.gate.clear()
    late = Request("r", "Hi", SamplingParams(), timeout_s=3600, sender=Sender(held_s=3600))
    with pytest.raises(DeadlineError, match="3600 s"):
        await read_all(await served.layer.start(late))
    assert served.observer.records[0].metrics.time_in_queue >= 3600


def test_a_call_that_only_tokenizes_uses_its_tenants_portion(serve, monkeypatch):
    site, seen = serve(tenants=table_of(ann := Tenant("ann"))), []

    async def run(work, chars):
        seen.append(WORKING_FOR.get())
        return work()

    monkeypatch.setattr(site.layer._lanes, "run", run)
    assert site.ask("/tokenize", {"prompt": "Hi"}, bearer("ann")).status == 200
    assert seen == [ann]
