"""A real engine in this process, with any followers on threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from functools import cache

from lockstep.protos.config import (
    CacheConfig,
    DeviceConfig,
    GroupConfig,
    ModelConfig,
    SchedulerConfig,
)
from lockstep.workers.engine.start import start_engine, start_follower
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.exchange import thread_exchanges


@cache
def bundle_of(model, speculative=None):
    return resolve_bundle(ModelConfig(str(model)), speculative)


@contextmanager
def started_engine(model, tensor_parallel_size=1, speculative=None, **options):
    """`options` are fields of the device, cache and scheduler configs."""
    options = {"num_threads": 1} | options
    parts = [
        kind(**{f.name: options.pop(f.name) for f in fields(kind) if f.name in options})
        for kind in (DeviceConfig, CacheConfig, SchedulerConfig)
    ]
    assert not options
    config = GroupConfig(tensor_parallel_size, *parts, speculative)
    bundle = bundle_of(model, speculative)
    leader, *others = thread_exchanges(tensor_parallel_size)

    def follow(exchange):
        try:
            start_follower(bundle, config, exchange).run()
        except BaseException:
            exchange.close()
            raise

    with ThreadPoolExecutor() as threads:
        followers = [threads.submit(follow, exchange) for exchange in others]
        try:
            engine = start_engine(bundle, config, leader)
            yield engine
            engine.close()
            for follower in followers:
                follower.result()
        finally:
            leader.close()
