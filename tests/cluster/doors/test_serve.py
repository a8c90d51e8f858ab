"""Opening, guarding and closing both doors."""

import http.client
import logging
import socket
import ssl
from unittest import mock

import grpc
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from lockstep.client import AsyncClient, Client
from lockstep.cluster.doors.http.server import _routes
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import AuthenticationError, ConfigError, StartupError, UnavailableError
from lockstep.protos.text.requests import Request
from lockstep.protos.text.sampling import SamplingParams
from tests.support.backends import collect, read_all
from tests.support.doors import read_reply, wait_until

KEY = "sk-0123456789"
WRONG = ["", KEY, f"Basic {KEY}", "Bearer", f"Bearer {KEY}0", f"Bearer {KEY[:-1]}"]


def test_every_route_but_health_needs_the_key(serve):
    site = serve(api_key=KEY)
    calls = [
        (route.method, route.path.replace("{name:.+}", "x"), {} if route.method == "POST" else None)
        for route in _routes(site.layer, site.monitor, mock.Mock(), DoorConfig())
    ]
    for method, path, body in calls:
        for header in [*WRONG, b"Bearer \xff"]:
            status = site.ask(path, body, {"Authorization": header}, method).status
            assert status == (200 if path in ("/health", "/ping") else 401), (path, header)
    assert site.monitor.stopping is False
    for _, path, body in calls:
        assert site.ask(path, body, {"Authorization": f"bearer {KEY}"}).status != 401


def test_metrics_can_be_public(serve):
    site = serve(api_key=KEY, public_metrics=True)
    assert [site.ask(path).status for path in ("/metrics", "/status")] == [200, 401]


def test_every_call_but_health_needs_the_key(serve):
    site = serve(api_key=KEY)
    calls = pb.DESCRIPTOR.services_by_name["Inference"].methods_by_name
    paths = [f"/lockstep.v1.Inference/{name}" for name in calls]
    paths.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    with grpc.insecure_channel(site.address) as channel:
        for path in paths:
            for metadata in [(), *((("authorization", header),) for header in WRONG)]:
                call = channel.unary_stream(path)(b"", metadata=metadata)
                with pytest.raises(grpc.RpcError):
                    next(call)
                assert call.code() == grpc.StatusCode.UNAUTHENTICATED, (path, metadata)
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


async def test_the_clients_send_the_key(serve):
    site = serve(api_key=KEY)
    with Client(site.address, KEY) as client:
        assert client.generate("Hi").finished
    with Client(site.address, "other") as client, pytest.raises(AuthenticationError):
        client.model_info()
    async with AsyncClient(site.address, KEY) as remote:
        assert (await collect(remote)).usage


def test_the_key_is_never_logged(serve, caplog):
    site = serve(api_key=KEY)
    caplog.set_level(logging.DEBUG)
    site.ask("/status", headers={"Authorization": f"Bearer {KEY}"})
    with socket.create_connection(("127.0.0.1", site.doors.http_port)) as connection:
        # A header that a stray control character makes malformed.
        request = f"GET /status HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\x01\r\n\r\n"
        connection.sendall(request.encode())
        assert b" 400 " in connection.recv(100)
    assert KEY not in caplog.text


@pytest.mark.parametrize("key", ["", "two words", "sk-é", "sk-1\n"])
def test_a_key_that_no_header_can_carry_is_refused(serve, key):
    with pytest.raises(ConfigError, match="api_key"):
        serve(api_key=key)


@pytest.fixture
def pems(tmp_path):
    authority = trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.example")
    blobs = {
        "ca": authority.cert_pem,
        "cert": server.cert_chain_pems[0],
        "key": server.private_key_pem,
        "client": client.private_key_and_cert_chain_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in blobs}


def https_health(site, ca_certs, certfile=None):
    context = ssl.create_default_context(cafile=ca_certs)
    if certfile:
        context.load_cert_chain(certfile)
    connection = http.client.HTTPSConnection("127.0.0.1", site.doors.http_port, context=context)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status
    finally:
        connection.close()


async def test_tls(serve, pems):
    site = serve(ssl_certfile=pems["cert"], ssl_keyfile=pems["key"])
    assert https_health(site, pems["ca"]) == 200
    with pytest.raises((OSError, http.client.HTTPException)):
        site.ask("/health")
    async with AsyncClient(site.address, ca_certs=pems["ca"]) as remote:
        assert (await collect(remote)).usage
    for untrusting in ({}, {"tls": True}):
        with Client(site.address, **untrusting) as client, pytest.raises(UnavailableError):
            client.model_info()


def test_mutual_tls(serve, pems):
    site = serve(ssl_certfile=pems["cert"], ssl_keyfile=pems["key"], ssl_ca_certs=pems["ca"])
    assert https_health(site, pems["ca"], pems["client"]) == 200
    with pytest.raises(OSError):
        https_health(site, pems["ca"])
    with Client(site.address, ca_certs=pems["ca"], certfile=pems["client"]) as client:
        assert client.generate("Hi").finished
    with Client(site.address, ca_certs=pems["ca"]) as client, pytest.raises(UnavailableError):
        client.model_info()


def test_unusable_tls_files_never_mean_plain_text(serve, pems):
    cases = [
        {"ssl_keyfile": pems["key"]},
        {"ssl_ca_certs": pems["ca"]},
        {"ssl_certfile": pems["cert"] + ".missing"},
        {"ssl_certfile": __file__},
        {"ssl_certfile": pems["cert"]},
        {"ssl_certfile": pems["ca"], "ssl_keyfile": pems["key"]},
        {"ssl_certfile": pems["cert"], "ssl_keyfile": pems["key"], "ssl_ca_certs": pems["key"]},
    ]
    for options in cases:
        with pytest.raises(ConfigError, match="ssl_"):
            serve(**options)


def test_a_port_in_use_is_an_error_and_leaves_the_other_free(serve, site):
    http_port, grpc_port = site.doors.http_port, site.doors.grpc_port
    with pytest.raises(StartupError, match=f"{http_port}.*--port"):
        serve(port=http_port)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        spare = probe.getsockname()[1]
    with pytest.raises(StartupError, match=f"{grpc_port}.*--grpc-port"):
        serve(port=spare, grpc_port=grpc_port)
    assert serve(port=spare).ask("/health").status == 200


def test_the_same_ports_can_be_opened_again(serve, site):
    site.complete()
    site.run(site.doors.close(0))
    again = serve(port=site.doors.http_port, grpc_port=site.doors.grpc_port)
    with Client(site.address) as client:
        assert client.generate("Hi").finished and again.complete().status == 200


@pytest.mark.parametrize("grace_s", [0, 600])
async def test_closing_waits_only_for_the_grace(site, grace_s, errors_logged):
    site.hold()
    over_http = site.send("/v1/completions", {"prompt": "Hi", "stream": True})
    async with AsyncClient(site.address) as remote:
        over_grpc = await remote.start(Request("a", "Hi", SamplingParams()))
        wait_until(lambda: site.layer.num_in_flight == 2)
        closing = site.submit(site.doors.close(grace_s))
        if grace_s:
            wait_until(lambda: not is_listening(site.doors.http_port))
            site.release()
            assert read_reply(over_http.getresponse()).body[-1]["choices"][0]["finish_reason"]
            assert (await read_all(over_grpc)).choices[0].text == "Hello there"
        else:
            with pytest.raises((OSError, http.client.HTTPException)):
                read_reply(over_http.getresponse())
            with pytest.raises(UnavailableError):
                await read_all(over_grpc)
    over_http.close()
    wait_until(lambda: closing.done() and site.layer.num_in_flight == 0)
    assert errors_logged() == []


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
