"""The doors at their cap on connections."""

import contextlib
import resource
import socket

import pytest

from lockstep.client import Client
from lockstep.cluster.doors import capacity
from lockstep.protos.errors import UnavailableError
from lockstep.protos.text.sampling import SamplingParams
from tests.support.cluster.clusters import get
from tests.support.doors import PATIENCE_S, read_reply, wait_until

CAP = 4


@pytest.fixture
def small(serve, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_CONNECTIONS", CAP)
    monkeypatch.setattr(capacity, "_MIN_CONNECTIONS", CAP)
    return serve()


def connect(stack, port):
    return stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE_S))


def hold_requests(site, count):
    site.hold()
    busy = [site.send("/v1/completions", {"prompt": "Hi"}) for _ in range(count)]
    wait_until(lambda: site.layer.num_in_flight == count)
    return busy


def finish(site, busy):
    site.release()
    for connection in busy:
        with contextlib.closing(connection):
            assert read_reply(connection.getresponse()).status == 200


@pytest.mark.parametrize(("limit", "cap"), [(1024, 192), (65_536, 32_448), (2**20, 32_768)])
def test_the_caps_leave_room_for_the_groups(limit, cap, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    assert capacity.connections_per_door() == cap


def test_idle_connections_make_room_and_busy_ones_do_not(small):
    busy = hold_requests(small, CAP - 1)
    with contextlib.ExitStack() as stack:
        idle = [connect(stack, small.doors.http_port) for _ in range(40)]
        assert small.ask("/health").status == 200
        assert {connection.recv(1) for connection in idle} == {b""}
    finish(small, busy)


def test_with_none_idle_a_new_connection_is_refused_until_one_is(small):
    busy = hold_requests(small, CAP)
    with contextlib.ExitStack() as stack:
        assert connect(stack, small.doors.http_port).recv(1) == b""
    finish(small, busy)
    wait_until(lambda: get(small.url + "/health")[0] == 200)


def test_a_closed_connection_gives_its_place_back(small, caplog):
    with contextlib.ExitStack() as stack:
        for _ in range(3 * CAP):
            connection = connect(stack, small.doors.http_port)
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            while connection.recv(4096):  # the client's end stays open, so descriptors differ
                pass
    assert "at its cap" not in caplog.text


def test_grpc_refuses_connections_past_its_cap(small):
    with contextlib.ExitStack() as stack:
        for _ in range(CAP):
            stack.enter_context(Client(small.address)).generate("Hi", SamplingParams())
        with Client(small.address) as late, pytest.raises(UnavailableError):
            late.generate("Hi", SamplingParams())
