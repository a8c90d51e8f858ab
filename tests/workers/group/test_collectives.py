"""Real gloo on loopback, one thread per rank. NCCL shares the gathering code and the star."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest
import torch

from lockstep.workers.group.member import Member

SIZE = 3


def on_each(items, work):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def meet(size, before_joining=lambda invitation: None):
    members = [Member(rank, "127.0.0.1") for rank in range(size)]
    invitation = members[0].invite("gloo", size)
    before_joining(invitation)
    return on_each(members, lambda member: member.join_stage(invitation))


@pytest.fixture(scope="module")
def ranks():
    exchanges = meet(SIZE)
    yield exchanges
    for exchange in exchanges:
        exchange.close()


@pytest.mark.parametrize("bounds", [(0, 4, 8, 12), (0, 7, 9, 12), (0, 0, 12, 12), (2, 3, 5, 9)])
@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_gather_fills_uneven_shares_of_a_column_slice(ranks, bounds, rows, dtype):
    whole = torch.randn(rows, 12).to(dtype)

    def gather(exchange):
        wide = torch.full((rows, 20), 7.0, dtype=dtype)
        start, stop = list(pairwise(bounds))[exchange.rank]
        wide[:, 3 + start : 3 + stop] = whole[:, start:stop]
        exchange.all_gather(wide[:, 3:15], bounds)
        return wide

    expected = torch.full((rows, 20), 7.0, dtype=dtype)
    expected[:, 3 + bounds[0] : 3 + bounds[-1]] = whole[:, bounds[0] : bounds[-1]]
    assert all(torch.equal(wide, expected) for wide in on_each(ranks, gather))


def test_all_reduce_gives_every_rank_the_same_bits(ranks):
    parts = torch.randn(SIZE, 9, 1000)
    before = parts.clone()
    on_each(ranks, lambda exchange: exchange.all_reduce(parts[exchange.rank, :, :700]))
    assert all(torch.equal(part[:, :700], parts[0, :, :700]) for part in parts)
    torch.testing.assert_close(parts[0, :, :700], before.sum(0)[:, :700])
    assert torch.equal(parts[:, :, 700:], before[:, :, 700:])


@pytest.mark.parametrize("source", range(SIZE))
@pytest.mark.parametrize("message", [b"", b"plan", bytes(range(256)) * 40_000], ids=len)
def test_broadcast_from_any_rank(ranks, source, message):
    def broadcast(exchange):
        return exchange.broadcast(message if exchange.rank == source else None, source)

    assert on_each(ranks, broadcast) == [message] * SIZE


def test_a_collective_outwaits_a_slow_rank(ranks):
    def add(exchange):
        time.sleep(0.5 * (exchange.rank == 1))
        ones = torch.ones(1, 4)
        exchange.all_reduce(ones)
        return ones.tolist()

    assert on_each(ranks, add) == [[[3.0] * 4]] * SIZE


def test_ranks_meet_at_the_store_that_older_versions_of_torch_need(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    first, second = meet(2)
    assert not first._store.libuvBackend
    on_each([first, second], lambda exchange: exchange.all_reduce(torch.ones(1, 4)))


def test_nothing_listens_beyond_the_given_host(ranks):
    sockets = psutil.Process().net_connections()
    hosts = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}


@pytest.mark.parametrize("closer", [0, 1])
def test_close_wakes_a_rank_that_waits_for_a_broadcast(closer):
    exchanges = meet(2)
    threading.Timer(0.1, exchanges[closer].close).start()
    with pytest.raises(OSError):
        exchanges[1].broadcast(None)


def test_close_wakes_a_rank_that_waits_in_a_collective():
    first, second = meet(2)
    threading.Timer(0.1, first.close).start()
    with pytest.raises(ConnectionError):
        first.all_reduce(torch.ones(1, 4))
    second.all_reduce(torch.ones(1, 4))  # lets gloo's own thread finish


def test_a_connection_without_the_key_takes_no_rank():
    def connect_first(invitation):
        with socket.create_connection((invitation.host, invitation.star_port)) as other:
            other.sendall(bytes(32) + (1).to_bytes(4, "little"))

    exchanges = meet(2, connect_first)
    assert on_each(exchanges, lambda e: e.broadcast(None if e.rank else b"x")) == [b"x", b"x"]
