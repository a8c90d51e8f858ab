"""The Control service, and the calls that pick one of several models."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

from lockstep import Client, QueueFullError, SamplingParams, UnknownModelError
from lockstep.cluster import directory
from lockstep.cluster.views import Lineup, Listing
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.config import RequestConfig
from lockstep.protos.inference_pb2_grpc import ControlStub
from tests.support.backends import scripted_bundle, scripted_layer
from tests.support.doors import PATIENCE_S, wait_until


@pytest.fixture
def control(site):
    with grpc.insecure_channel(site.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield ControlStub(channel)


def test_each_call_does_what_its_route_does(site, control):
    assert json.loads(control.GetStatus(pb.GetStatusRequest()).json) == site.ask("/status").body
    control.Scale(pb.ScaleRequest(replicas=0, model="m"))
    deployed = control.Deploy(pb.DeployRequest(options_json='{"model": "a"}', reset=True))
    control.Undeploy(pb.UndeployRequest(model="m"))
    control.Shutdown(pb.ShutdownRequest())
    monitor = site.monitor
    assert (monitor.replicas, monitor.scaled_model, monitor.stopping) == (0, "m", True)
    assert monitor.changes == [({"model": "a"}, True), "m"]
    assert json.loads(deployed.json)["edition"] == 2


@pytest.mark.parametrize(
    ("options", "code"),
    [
        *((text, "INVALID_ARGUMENT") for text in ("", "[]", "{", "[" * 5000)),
        ('{"model": "broken"}', "FAILED_PRECONDITION"),
    ],
    ids=lambda text: text[:20],
)
def test_a_deploy_that_fails_has_its_code(control, options, code):
    with pytest.raises(grpc.RpcError) as failure:
        control.Deploy(pb.DeployRequest(options_json=options))
    assert failure.value.code().name == code


def test_a_count_that_was_left_out_is_not_taken_for_none(control):
    with pytest.raises(grpc.RpcError, match="replicas is required"):
        control.Scale(pb.ScaleRequest())


def test_a_client_s_model_goes_with_each_of_its_calls(site):
    second = scripted_layer("Hi", RequestConfig(("second",)), scripted_bundle(max_model_len=77))
    layer, observer = second.layer, second.observer
    first = site.directory.listings()[0]
    site.call(lambda: site.directory.add(1, layer))
    site.call(lambda: site.directory.set_lineup(Lineup(2, (first, Listing(("second",), 1)))))
    with Client(site.address, model="second") as client, Client(site.address, model="x") as lost:
        assert [info.names[0] for info in client.list_models()] == [first.name, "second"]
        assert client.model_info().max_model_len == 77
        for model in (None, first.name):
            client.generate("Hi", SamplingParams(max_tokens=2), model=model)
        assert len(observer.records) == 1
        for call in (
            lambda: lost.tokenize("Hi"),
            lambda: lost.detokenize([1]),
            lost.tokenizer_info,
        ):
            with pytest.raises(UnknownModelError, match="or 'second'"):
                call()
    site.call(layer.close)


@pytest.mark.parametrize("door", ["completions", "embeddings", "generate", "embed"])
def test_every_door_counts_the_bytes_of_a_call_that_is_held(site, door, monkeypatch):
    monkeypatch.setattr(directory, "MAX_HELD_BYTES", len("Hi"))
    held = replace(site.directory.listings()[0], held="is parked", wait_s=PATIENCE_S, max_waiting=9)
    site.call(lambda: site.directory.set_lineup(Lineup(2, (held,))))
    with Client(site.address) as client, ThreadPoolExecutor(1) as pool:
        calls = {
            "completions": site.complete,
            "embeddings": lambda: site.ask("/v1/embeddings", {"input": "Hi"}),
            "generate": lambda: client.generate("Hi"),
            "embed": lambda: client.embed("Hi"),
        }
        pool.submit(calls[door])
        try:
            wait_until(lambda: site.call(lambda: site.directory.num_waiting))
            assert site.complete().status == 429
            with pytest.raises(QueueFullError, match="bytes"):
                client.generate("Hi")
        finally:
            site.call(site.directory.close)
