import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from lockstep.kernels.cpu import _native
from lockstep.kernels.cpu._native import ExchangeClosedError
from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.cpu.exchange import SharedMemoryExchange
from lockstep.kernels.interface import Rows
from tests.support.cpu.native_fuzz import exchange_memory
from tests.support.cpu.steps import loaded_step, nans, randn, step_inputs


@contextmanager
def group(size):
    """The ranks' ends of one exchange, and a thread for each."""
    name = SharedMemoryExchange.create(size)
    links = [SharedMemoryExchange(name, rank, size) for rank in range(size)]
    SharedMemoryExchange.unlink(name)
    assert not os.path.exists(name)
    # ThreadSanitizer goes by address, and would see no race between two mappings of one file.
    memory = exchange_memory(size)
    for link in links:
        link.native = _native.Exchange(memory, link.rank, size)
    with ThreadPoolExecutor(size) as pool:
        try:
            yield links, pool
        finally:
            links[0].close()


def on_every_rank(size, work):
    with group(size) as (links, pool):
        return list(pool.map(work, links))


@pytest.mark.parametrize("bounds", [[0, 9], [0, 4, 9], [0, 0, 5, 6, 9], [0, 70001, 70002, 90000]])
@pytest.mark.parametrize("rows", [0, 1, 7])
def test_all_gather(bounds, rows):
    whole = randn(rows, bounds[-1])

    def work(link):
        own, buffer = slice(*bounds[link.rank : link.rank + 2]), nans(rows, bounds[-1] + 1)[:, 1:]
        buffer[:, own] = whole[:, own]
        link.all_gather(buffer, bounds)
        return buffer

    assert all(torch.equal(buffer, whole) for buffer in on_every_rank(len(bounds) - 1, work))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_all_reduce_adds_in_rank_order(size):
    parts = randn(size, 9, 10001)
    expected = sum(parts[1:], parts[0].clone())
    on_every_rank(size, lambda link: link.all_reduce(parts[link.rank]))
    assert all(torch.equal(part, expected) for part in parts)


def test_mixed_calls_stay_in_step():
    sizes = [0, 1, 2**17 - 1, 2**17, 2**17 + 1, 2**20] + [10] * 300
    messages = [os.urandom(size) for size in sizes]

    def work(link):
        heard = []
        for index, message in enumerate(messages):
            source = index // 4 % 3
            heard.append(link.broadcast(message if link.rank == source else None, source))
            if index % 3 == 0:
                total = torch.full((1, 3), float(index))
                link.all_reduce(total)
                heard[-1] *= bool((total == 3 * index).all())
        return heard

    assert on_every_rank(3, work) == [messages] * 3


@pytest.mark.parametrize("closer", range(3))
def test_waiters_sleep_until_any_rank_closes(closer):
    def idle_cost_s(link):
        start = time.thread_time()
        with pytest.raises(ExchangeClosedError):
            link.broadcast(None)
        return time.thread_time() - start

    with group(3) as (links, pool):
        waiters = [pool.submit(idle_cost_s, link) for link in links[1:]]
        time.sleep(0.2)
        assert not any(waiter.done() for waiter in waiters)
        links[closer].close()
        assert max(waiter.result() for waiter in waiters) < 0.05
        with pytest.raises(ExchangeClosedError):
            links[0].all_reduce(nans(1, 1))


def test_a_last_message_survives_the_senders_close():
    with group(2) as (links, _):
        links[0].broadcast(b"stop")
        links[0].close()
        assert links[1].broadcast(None) == b"stop"
        with pytest.raises(ExchangeClosedError):
            links[1].broadcast(None)


def test_ranks_out_of_step_fail_instead_of_mixing_data():
    def work(link):
        with pytest.raises(ExchangeClosedError) as error:
            link.all_reduce(nans(1 + link.rank, 4))
        return str(error.value)

    assert any("different calls" in message for message in on_every_rank(2, work))


def test_between_processes():
    name = SharedMemoryExchange.create(2)
    echo = (
        "import sys; from lockstep.kernels.cpu.exchange import SharedMemoryExchange as E; "
        "link = E(sys.argv[1], 1, 2); link.broadcast(link.broadcast(None).upper(), 1)"
    )
    link = SharedMemoryExchange(name, 0, 2)
    try:
        with ThreadPoolExecutor(1) as pool:
            child = pool.submit(subprocess.run, [sys.executable, "-c", echo, name], check=True)
            child.add_done_callback(lambda _: link.close())
            link.broadcast(b"ping")
            assert link.broadcast(None, 1) == b"PING"
            child.result()
    finally:
        SharedMemoryExchange.unlink(name)


class OtherExchange:
    """Stands for gloo: a link that only Python can call."""

    def __init__(self, link):
        self.all_gather, self.all_reduce = link.all_gather, link.all_reduce


@pytest.mark.parametrize("wrap", [lambda link: link, OtherExchange])
def test_collectives_replay_with_each_batch(wrap):
    x, weight, bounds = randn(9, 20), randn(31, 20, seed=1), [0, 12, 31]

    def work(link):
        kernels, exchange, own = CpuKernels(2), wrap(link), slice(*bounds[link.rank :][:2])
        step, hidden, out = loaded_step(kernels, []), nans(9, 31), nans(9, 31)
        rows, packed = Rows(step, "tokens"), kernels.pack(weight[own])

        def forward():
            kernels.linear(rows, x, packed, hidden[:, own])
            kernels.all_gather(rows, exchange, hidden, bounds)
            kernels.norm(rows, hidden, None, out)
            kernels.all_reduce(rows, exchange, out)

        replay, results = kernels.record(step, forward), []
        for count in (0, 2, 9):
            step.load(step_inputs([(0, count, [0])]))
            replay()
            results.append(out.clone())
        return results

    for results in on_every_rank(2, work):
        for count, out in zip((0, 2, 9), results, strict=True):
            torch.testing.assert_close(out[:count], 2 * x[:count] @ weight.T, atol=1e-4, rtol=0)
            assert out[count:].isnan().all()


@pytest.mark.parametrize("wrap", [lambda link: link, OtherExchange])
def test_all_gather_of_repeated_rows(wrap):
    def work(link):
        kernels, buffer = CpuKernels(1), torch.full((7, 2), float(link.rank))
        rows = Rows(loaded_step(kernels, [(0, 2, [0])]), "tokens", repeat=3)
        kernels.all_gather(rows, wrap(link), buffer, [0, 1, 2])
        return buffer.tolist()

    assert on_every_rank(2, work) == [[[0, 1]] * 6 + [[rank, rank]] for rank in range(2)]
