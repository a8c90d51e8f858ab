"""Every route and every RPC, with each kind of key, on each kind of server."""

import re

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from lockstep.cluster.doors.access import rights
from lockstep.cluster.doors.access.rights import ROUTES, RPCS, Right
from lockstep.protos.tenants import Tenant
from tests.support.doors import PATIENCE_S
from tests.support.tenants import bearer, key_of, table_of

API, ADMIN = {"api_key": key_of("api")}, {"admin_key": key_of("admin")}
TENANTS = {"tenants": table_of(Tenant("tenant"))}
SENDERS = (None, "wrong", "tenant", "api", "admin")
# For each kind of server, who may use the models, who may watch, and who may change it.
SERVERS = {
    "open": ({}, SENDERS, SENDERS, SENDERS),
    "one key": (API, ["api"], ["api"], ["api"]),
    "admin key": (ADMIN, SENDERS, SENDERS, ["admin"]),
    "two keys": (API | ADMIN, ["api", "admin"], ["api", "admin"], ["admin"]),
    "tenants": (TENANTS, ["tenant"], [], []),
    "tenants, one key": (API | TENANTS, ["tenant", "api"], ["api"], []),
    "all": (API | ADMIN | TENANTS, ["tenant", "api", "admin"], ["api", "admin"], ["admin"]),
}
# These are spelled out again, so that a slip in the table cannot pass for the truth.
PUBLIC = re.compile(r"/health$|/ping$|/grpc\.health\.v1\.Health/")
USE = re.compile(
    r" /v1/(completions|chat/completions|responses|messages|models|embeddings|score)"
    r"|/rerank$|/embed$"
    r"| /(invocations|score|classify|tokenize|detokenize|tokenizer_info|version)$"
    r"|^/lockstep\.v1\.Inference/|^/grpc\.reflection\."
)
WATCH = re.compile(r"GET /(load|metrics|status)$|/GetStatus$")
_DENIALS = {grpc.StatusCode.UNAUTHENTICATED: 401, grpc.StatusCode.PERMISSION_DENIED: 403}


def routes_of(site):
    routes = site.doors._doors[0]._runner.app.router.routes()
    return sorted(f"{route.method} {route.resource.canonical}" for route in routes)


def rpcs_of(channel, metadata=()):
    ask = iter([ServerReflectionRequest(list_services="")])
    [reply] = ServerReflectionStub(channel).ServerReflectionInfo(ask, metadata=metadata)
    find = descriptor_pool.Default().FindServiceByName
    services = [find(service.name) for service in reply.list_services_response.service]
    return sorted(f"/{s.full_name}/{method.name}" for s in services for method in s.methods)


def http_denial(site, route, sender):
    """A body that is no JSON has no effect on any route that it reaches."""
    method, path = route.split()
    path = path.format(id="resp_0", name="scripted")
    headers = {"Content-Type": "text/plain", "Origin": "x", **(bearer(sender) if sender else {})}
    connection = site.send(path, b"?" if method == "POST" else None, headers, method)
    reply = connection.getresponse()
    is_ours = reply.status == 401 or (reply.status == 403 and b"web page" not in reply.read())
    connection.close()
    return reply.status if is_ours else None


def rpc_denial(channel, method, sender):
    metadata = [("authorization", f"Bearer {key_of(sender)}")] if sender else []
    call = channel.unary_stream(method)(b"\xff", metadata=metadata, timeout=PATIENCE_S)
    try:
        next(call)
    except grpc.RpcError as error:
        return _DENIALS.get(error.code())
    call.cancel()
    return None


def test_the_table_lists_just_what_is_served(serve):
    site = serve()
    assert {route.replace("HEAD ", "GET ") for route in routes_of(site)} == ROUTES.keys()
    with grpc.insecure_channel(site.address) as channel:
        # Older releases of the health service lack this one.
        assert {*rpcs_of(channel), "/grpc.health.v1.Health/List"} == RPCS.keys()


@pytest.mark.parametrize("kind", SERVERS)
def test_each_route_and_rpc_admits_just_the_keys_that_it_should(serve, kind):
    options, users, watchers, admins = SERVERS[kind]
    site = serve(root_path="/llm" * (kind == "all"), **options)
    known = {"api": "api_key", "admin": "admin_key", "tenant": "tenants"}

    def expected(name, sender):
        name = name.replace("HEAD ", "GET ").replace(" /llm", " ")
        kinds = ((PUBLIC, SENDERS), (USE, users), (WATCH, watchers))
        if sender in next((who for pattern, who in kinds if pattern.search(name)), admins):
            return None
        return 403 if known.get(sender) in options else 401

    with grpc.insecure_channel(site.address) as channel:
        rpcs = rpcs_of(channel, [("x-api-key", key_of(users[-1]))])
        for sender in SENDERS:
            got = {route: http_denial(site, route, sender) for route in routes_of(site)}
            got |= {method: rpc_denial(channel, method, sender) for method in rpcs}
            assert got == {name: expected(name, sender) for name in got}, sender
    assert not site.monitor.stopping


@pytest.mark.parametrize("options", [{}, API | ADMIN | TENANTS], ids=["open", "all"])
def test_what_is_not_listed_is_denied_to_everyone(serve, monkeypatch, options):
    route, method = "GET /version", "/lockstep.v1.Inference/GetModelInfo"
    monkeypatch.delitem(rights.ROUTES, route)
    monkeypatch.delitem(rights.RPCS, method)
    site = serve(**options)
    with grpc.insecure_channel(site.address) as channel:
        for sender in SENDERS:
            denial = 401 if options and sender in (None, "wrong") else 403
            assert http_denial(site, route, sender) == denial
            assert rpc_denial(channel, method, sender) == denial


def test_a_refusal_says_which_key_would_do(serve):
    site = serve(**API, **ADMIN, **TENANTS)
    error = site.ask("/scale", {"replicas": 2}, bearer("api")).body["error"]
    assert (error["type"], Right.ADMIN.value in error["message"]) == ("permission_error", True)
    assert "--admin-key" in error["message"] and site.monitor.replicas == 1
    assert site.ask("/scale", {"replicas": 2}, bearer("admin")).status == 200
