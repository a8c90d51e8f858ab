"""A real engine in this process, with any followers on threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from queue import SimpleQueue
from threading import BrokenBarrierError

from lockstep.protos.config import (
    CacheConfig,
    DeviceConfig,
    GroupConfig,
    ModelConfig,
    SchedulerConfig,
)
from lockstep.workers.engine.peers import Stage
from lockstep.workers.engine.start import start_engine, start_follower
from lockstep.workers.group.links import Link
from lockstep.workers.group.ring import RingPipe
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.exchange import thread_exchanges


@cache
def bundle_of(model, speculative=None, lora=None, quantization=None):
    config = ModelConfig(str(model), lora=lora, quantization=quantization)
    return resolve_bundle(config, speculative)


class QueuePipe:
    """A `Pipe` between threads."""

    def __init__(self, inbox, outbox):
        self._inbox = inbox
        self.send = outbox.put

    def receive(self):
        if (message := self._inbox.get()) is None:
            raise BrokenBarrierError
        return message

    def close(self):
        self._inbox.put(None)


def thread_seats(tensor_parallel_size, stages):
    """Each rank's exchange and stage, the leader's first."""
    queues = [SimpleQueue() for _ in range(stages)]
    for index in reversed(range(stages)):
        pipe = QueuePipe(queues[index], queues[(index + 1) % stages]) if stages > 1 else None
        for exchange in thread_exchanges(tensor_parallel_size):
            yield exchange, Stage(index, stages, None if exchange.rank else pipe)


def network_seats(tensor_parallel_size, stages):
    """The same as for ranks on different hosts: gloo and a ring, each rank at its own address."""
    size = tensor_parallel_size
    hosts = [f"127.0.0.{1 + rank}" for rank in range(size * stages)]
    links = [Link(rank, host) for rank, host in enumerate(hosts)]
    invitations = [link.invite("gloo", size) for link in links[::size]]
    pipes = [RingPipe(host) for host in hosts[::size]]

    def join(rank):
        index, place = divmod(rank, size)
        exchange, pipe = links[rank].join(invitations[index]), None if place else pipes[index]
        if pipe:
            pipe.join(pipes[index - 1].address)
        return exchange, Stage(stages - 1 - index, stages, pipe)

    with ThreadPoolExecutor(len(links)) as threads:
        return list(threads.map(join, range(len(links))))


@contextmanager
def started_engine(
    model,
    tensor_parallel_size=1,
    speculative=None,
    *,
    stages=1,
    lora=None,
    quantization=None,
    seats=thread_seats,
    **options,
):
    """`options` are fields of the device, cache and scheduler configs."""
    options = {"num_threads": 1} | options
    parts = [
        kind(**{f.name: options.pop(f.name) for f in fields(kind) if f.name in options})
        for kind in (DeviceConfig, CacheConfig, SchedulerConfig)
    ]
    assert not options
    config = GroupConfig(tensor_parallel_size, *parts, speculative, stages)
    bundle = bundle_of(model, speculative, lora, quantization)
    (leader, last_stage), *others = seats = list(seats(tensor_parallel_size, stages))
    failures = []

    def close_links():
        for exchange, stage in seats:
            exchange.close()
            if stage.pipe:
                stage.pipe.close()

    def follow(exchange, stage):
        try:
            start_follower(bundle, config, exchange, stage=stage).run()
        except BaseException as error:
            failures.append(error)
            close_links()
            raise

    with ThreadPoolExecutor(len(seats)) as threads:
        followers = [threads.submit(follow, *seat) for seat in others]
        try:
            engine = start_engine(bundle, config, leader, stage=last_stage)
            yield engine
            engine.close()
            for follower in followers:
                follower.result()
        except (BrokenBarrierError, ConnectionError) as error:
            raise (failures or [error])[0] from None
        finally:
            close_links()
