"""An `Exchange` between threads, so that one process can hold all the ranks of a group."""

import threading
from concurrent.futures import ThreadPoolExecutor


class ThreadExchange:
    """One rank's end. Make a group's ends with `thread_exchanges`."""

    def __init__(self, rank, slots, barrier):
        self.rank = rank
        self.size = len(slots)
        self._slots = slots
        self._barrier = barrier

    def _swap(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values

    def all_gather(self, buffer, bounds):
        own = buffer[:, bounds[self.rank] : bounds[self.rank + 1]].clone()
        for rank, columns in enumerate(self._swap(own)):
            buffer[:, bounds[rank] : bounds[rank + 1]] = columns

    def all_reduce(self, buffer):
        first, *others = self._swap(buffer.clone())
        buffer.copy_(sum(others, first))

    def copy_from_first(self, packed):
        packed.copy_(self._swap(packed.clone())[0])

    def broadcast(self, message, source=0):
        return self._swap(message)[source]

    def close(self):
        """Every rank's waiting or later call raises `BrokenBarrierError`, a `RuntimeError`."""
        self._barrier.abort()


def thread_exchanges(size):
    """The ends of one group, in rank order."""
    slots, barrier = [None] * size, threading.Barrier(size)
    return [ThreadExchange(rank, slots, barrier) for rank in range(size)]


def shared_memory_exchanges(size):
    """The same, of the link that CPU ranks on one host really use."""
    from lockstep.kernels.cpu.exchange import SharedMemoryExchange

    name = SharedMemoryExchange.create(size)
    try:
        return [SharedMemoryExchange(name, rank, size) for rank in range(size)]
    finally:
        SharedMemoryExchange.unlink(name)


def run_ranks(size, work, exchanges=thread_exchanges):
    """Call `work(exchange)` on a thread per rank and return the results. One rank gets None."""
    if size == 1:
        return [work(None)]

    def run(exchange):
        try:
            return work(exchange)
        except BaseException:
            exchange.close()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, exchange) for exchange in exchanges(size)]
    for future in futures:
        # The cause, rather than the broken barrier that it left for the other ranks.
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]
