"""The Control service, and the calls that pick one of several models."""

import json
from dataclasses import replace

import grpc
import pytest

from lockstep import Client, SamplingParams, UnavailableError, UnknownModelError
from lockstep.cluster import directory
from lockstep.cluster.views import Lineup, Listing
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.config import RequestConfig
from lockstep.protos.inference_pb2_grpc import ControlStub
from tests.support.backends import scripted_bundle, scripted_layer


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


def test_every_door_counts_the_bytes_of_a_call_that_would_be_held(site, monkeypatch):
    sizes, wait = [], directory.Directory._wait

    def note_size(self, listing, visit):
        sizes.append(visit.size_bytes)
        return wait(self, listing, visit)

    monkeypatch.setattr(directory.Directory, "_wait", note_size)
    held = replace(site.directory.listings()[0], held="is parked", wait_s=0.001)
    site.call(lambda: site.directory.set_lineup(Lineup(2, (held,))))
    assert site.complete().status == site.ask("/v1/embeddings", {"input": "Hi"}).status == 503
    with Client(site.address) as client:
        for call in (client.generate, client.embed):
            with pytest.raises(UnavailableError, match="is parked"):
                call("Hi")
    assert len(sizes) == 4 and min(sizes) > len("Hi")
