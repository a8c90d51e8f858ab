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
from lockstep.workers.group.member import Member
from lockstep.workers.loading.resolve import resolve_bundle
from lockstep.workers.rank.peers import Stage
from lockstep.workers.rank.start import HostShare, start_engine, start_follower
from tests.support.engine.exchange import shared_memory_exchanges, thread_exchanges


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


def thread_seats(config, exchanges=thread_exchanges):
    """Each rank's exchange and stage, the leader's first."""
    stages = config.pipeline_parallel_size
    queues = [SimpleQueue() for _ in range(stages)]
    for index in reversed(range(stages)):
        pipe = QueuePipe(queues[index], queues[(index + 1) % stages]) if stages > 1 else None
        for exchange in exchanges(config.tensor_parallel_size):
            yield exchange, Stage(index, stages, None if exchange.rank else pipe)


def shared_memory_seats(config):
    """The same over the link of CPU ranks on one host, which may divide attention by span."""
    return thread_seats(config, shared_memory_exchanges)


def introduce(config, ask, kind):
    """Each rank's invitation and next stage. `ask(rank, method, *arguments)` calls its `Member`."""
    size = config.tensor_parallel_size
    firsts = range(0, config.ranks, size)
    invitations = [ask(rank, "invite", kind, size) if size > 1 else None for rank in firsts]
    pipes = [ask(rank, "open_pipe") if firsts[1:] else None for rank in firsts]
    return [(invitations[rank // size], pipes[rank // size - 1]) for rank in range(config.ranks)]


def network_seats(config):
    """The same for ranks on different hosts: gloo and a ring, each rank at its own address."""
    members = [Member(rank, f"127.0.0.{1 + rank}") for rank in range(config.ranks)]
    contacts = introduce(config, lambda rank, name, *a: getattr(members[rank], name)(*a), "gloo")
    with ThreadPoolExecutor(len(members)) as threads:
        return list(threads.map(lambda member, own: member.join(config, *own), members, contacts))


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
    audit_fraction=0.0,
    **options,
):
    """`options` are fields of the device, cache and scheduler configs."""
    options = {"num_threads": 1} | options
    parts = [
        kind(**{f.name: options.pop(f.name) for f in fields(kind) if f.name in options})
        for kind in (DeviceConfig, CacheConfig, SchedulerConfig)
    ]
    assert not options
    config = GroupConfig(tensor_parallel_size, *parts, speculative, stages, audit_fraction)
    with engine_of(bundle_of(model, speculative, lora, quantization), config, seats) as engine:
        yield engine


@contextmanager
def engine_of(bundle, config, seats=thread_seats, address=None):
    """With an `address`, it is ready to lend its pages to other groups."""
    host = HostShare(address=address)
    (leader, last_stage), *others = seats = list(seats(config))
    failures = []

    def close_links():
        for exchange, stage in seats:
            exchange.close()
            if stage.pipe:
                stage.pipe.close()

    def follow(exchange, stage):
        try:
            start_follower(bundle, config, exchange, host, stage).run()
        except BaseException as error:
            failures.append(error)
            close_links()
            raise

    with ThreadPoolExecutor(len(seats)) as threads:
        followers = [threads.submit(follow, *seat) for seat in others]
        try:
            engine = start_engine(bundle, config, leader, host, last_stage)
            yield engine
            engine.close()
            for follower in followers:
                follower.result()
        except (BrokenBarrierError, ConnectionError) as error:
            raise (failures or [error])[0] from None
        finally:
            close_links()
