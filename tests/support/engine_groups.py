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
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.exchange import thread_exchanges


@cache
def bundle_of(model, speculative=None, lora=None):
    return resolve_bundle(ModelConfig(str(model), lora=lora), speculative)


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


def _seats(tensor_parallel_size, stages):
    """Each rank's exchange and stage, the leader's first."""
    queues = [SimpleQueue() for _ in range(stages)]
    for index in reversed(range(stages)):
        pipe = QueuePipe(queues[index], queues[(index + 1) % stages]) if stages > 1 else None
        for exchange in thread_exchanges(tensor_parallel_size):
            yield exchange, Stage(index, stages, None if exchange.rank else pipe)


@contextmanager
def started_engine(
    model, tensor_parallel_size=1, speculative=None, *, stages=1, lora=None, **options
):
    """`options` are fields of the device, cache and scheduler configs."""
    options = {"num_threads": 1} | options
    parts = [
        kind(**{f.name: options.pop(f.name) for f in fields(kind) if f.name in options})
        for kind in (DeviceConfig, CacheConfig, SchedulerConfig)
    ]
    assert not options
    config = GroupConfig(tensor_parallel_size, *parts, speculative, stages)
    bundle = bundle_of(model, speculative, lora)
    (leader, last_stage), *others = seats = list(_seats(tensor_parallel_size, stages))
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
        except BrokenBarrierError as error:
            raise (failures or [error])[0] from None
        finally:
            close_links()
