"""Flips bits in the memory of a running rank, from outside and with no help from the product.

Run as a program, this connects to a Ray, and carries out each line of its standard input.
"""

import contextlib
import ctypes
import json
import subprocess
import sys

from tests.support.cluster.clusters import CHECKOUT


@contextlib.contextmanager
def bit_flipper(address):
    """Gives `flip(what, actor_name)`, where `what` is "weight" or "page"."""
    command = [sys.executable, "-m", __name__, address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=CHECKOUT, text=True, **pipes) as process:

        def flip(what, actor_name):
            print(json.dumps([what, actor_name]), file=process.stdin, flush=True)
            assert process.stdout.readline() == "flipped\n"

        yield flip


def _flip_weight(actor):
    """A middling bit of one value of the last layer's MLP, which every token passes through."""
    runner = actor._thread._engine._executor.runner
    panels = runner._decoder._parts.layers[-1].mlp.down.product.weight.regions()[0]
    panels[2] ^= 0x20


def _flip_page(actor):
    """The same, of the first layer's last value in the first page that was cached."""
    engine = actor._thread._engine
    runner, pool = engine._executor.runner, engine._scheduler.cache.pool
    shape, cache = runner._decoder._cache_names[0][-1], runner._caches[0]
    page_bytes = 2 * shape.kv_heads * shape.head_dim * engine.capacity.page_size * 4
    # The native object has no accessor, so its `Pages` is found: an address, a format, and then
    # the number of pages and their size.
    words = (ctypes.c_uint64 * (type(cache).__basicsize__ // 8)).from_address(id(cache))[:]
    [start] = (
        address
        for address, count, size in zip(words, words[2:], words[3:], strict=False)
        if pool.num_pages <= count < 2 * pool.num_pages and size == engine.capacity.page_size
    )
    page = next(iter(pool._key_of))
    ctypes.c_uint8.from_address(start + (page + 1) * page_bytes - 2).value ^= 0x20


if __name__ == "__main__":
    import ray

    ray.init(sys.argv[1], namespace="lockstep", log_to_driver=False)
    for line in sys.stdin:
        kind, name = json.loads(line)
        plant = {"weight": _flip_weight, "page": _flip_page}[kind]
        ray.get(ray.get_actor(name).__ray_call__.remote(plant))
        print("flipped", flush=True)
