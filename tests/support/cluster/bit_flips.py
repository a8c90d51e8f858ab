"""Flips bits in the memory of a running rank, from outside and with no help from the product.

Run as a program, this connects to a Ray, and carries out each line of its standard input.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys

from tests.support.cluster.clusters import CHECKOUT


@contextlib.contextmanager
def bit_flipper(address):
    """Gives `flip(what, actor_name)`, where `what` is one of `_FAULTS`."""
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
    shape, page = runner._decoder._cache_names[0][-1], next(iter(pool._key_of))
    page_bytes = 2 * shape.kv_heads * shape.head_dim * engine.capacity.page_size * 4
    runner._caches[0].memory()[(page + 1) * page_bytes - 2] ^= 0x20


def _die_in_a_copy(actor):
    """A leader is killed once it has lent or loaded three more records, one at a time."""
    from lockstep.workers.pages import form

    store, calls = actor._thread._engine._cache.moves.store, itertools.count()
    form.BATCH_BYTES = 1

    def dying(method):
        def call(*arguments):
            if next(calls) >= 3:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*arguments)

        return call

    store._copy = dying(store._copy)
    lend = store.lend
    store.lend = lambda names: (dying(lend)([name])[0] for name in names)


def _be_patient(actor):
    """No load is late or too slow to try, however busy the machine is."""
    from lockstep.workers.engine.cache import loads

    loads.GRACE_S, loads._PROBE_TURN = 600.0, 1


_FAULTS = {
    "weight": _flip_weight,
    "page": _flip_page,
    "death in a copy": _die_in_a_copy,
    "patience": _be_patient,
}


if __name__ == "__main__":
    import ray

    ray.init(sys.argv[1], namespace="lockstep", log_to_driver=False)
    for line in sys.stdin:
        kind, name = json.loads(line)
        ray.get(ray.get_actor(name).__ray_call__.remote(_FAULTS[kind]))
        print("flipped", flush=True)
