import subprocess
import sys
from collections import Counter

import pytest

from lockstep.workers.rank import numa
from lockstep.workers.rank.numa import choose_binding, read_nodes


def host(*sizes):
    """Nodes whose CPUs are numbered as on hosts with two threads to a core."""
    cores, nodes, first = sum(sizes) // 2, [], 0
    for size in sizes:
        own = range(first, first + size // 2)
        nodes.append(frozenset({*own, *(core + cores for core in own)}))
        first = own.stop
    return nodes


def deal(nodes, ranks, quota=None, threads=None):
    """Each rank's nodes and threads."""
    quota = quota or sum(map(len, nodes))
    bindings = [choose_binding(nodes, rank, ranks, quota, threads) for rank in range(ranks)]
    return [b and ([i for i, n in enumerate(nodes) if n & b.cpus], b.threads) for b in bindings]


def test_nodes_are_read_as_far_as_the_process_may_use_them(tmp_path):
    for node, cpus in {0: (0, 1, 4, 5), 2: (2, 3, 6, 7), 3: (), 10: (8, 9), 11: (10, 11)}.items():
        for name in ("cpulist", "cpumap", *(f"cpu{cpu}" for cpu in cpus)):
            (tmp_path / f"sys/devices/system/node/node{node}/{name}").mkdir(parents=True)
    assert read_nodes({1, 2, 3, 4, 10}, tmp_path) == [{1, 4}, {2, 3}, {10}]
    assert read_nodes({0, 1}, tmp_path / "no sysfs") == []


@pytest.mark.parametrize(
    ("sizes", "ranks", "options", "expected"),
    [
        ((96, 96), 2, {}, [([0], 96), ([1], 96)]),
        ((32, 32), 3, {}, [([0], 16), ([1], 32), ([0], 16)]),
        ((16,) * 4, 2, {}, [([0, 1], 32), ([2, 3], 32)]),
        ((16,) * 4, 2, {"threads": 16}, [([0], 16), ([2], 16)]),
        ((16,) * 4, 2, {"quota": 12}, [([0], 6), ([2], 6)]),
        ((32, 32), 4, {"quota": 2}, [([0], 1), ([1], 1)] * 2),
        ((32, 4), 2, {"threads": 8}, [([0], 8), None]),
        ((2, 2), 6, {}, [None] * 6),
        ((32, 32), 1, {}, [None]),
        ((64,), 2, {}, [None, None]),
    ],
)
def test_ranks_are_dealt_to_nodes(sizes, ranks, options, expected):
    assert deal(host(*sizes), ranks, **options) == expected


@pytest.mark.parametrize("count", [2, 3, 4, 8])
def test_no_node_is_crowded_or_left_idle(count):
    for ranks in range(2, 17):
        load = Counter()
        for own, threads in deal(host(*[24] * count), ranks):
            assert len(own) == 1 or ranks < count
            load.update(dict.fromkeys(own, threads / len(own)))
        assert len(load) == count
        assert all(24 - ranks < threads <= 24 for threads in load.values())


BIND = """
import os, threading
from lockstep.workers.rank import numa

first, *rest = sorted(os.sched_getaffinity(0))
numa.read_nodes = lambda allowed: [frozenset(rest or [first]), frozenset([first])]
done = threading.Event()
older = threading.Thread(target=done.wait, daemon=True)
older.start()
assert numa.bind_to_numa(1, 2, None) == 1
assert os.sched_getaffinity(0) == os.sched_getaffinity(older.native_id) == {first}
"""


def test_every_thread_of_a_rank_moves_to_its_node():
    subprocess.run([sys.executable, "-c", BIND], check=True)


def test_a_rank_that_may_not_move_stays_unbound(monkeypatch, caplog):
    def forbid(*_):
        raise PermissionError("not permitted")

    monkeypatch.setattr(numa, "read_nodes", lambda allowed: host(2, 2))
    monkeypatch.setattr(numa.os, "sched_setaffinity", forbid)
    assert numa.bind_to_numa(0, 2, 1) is None and "not permitted" in caplog.text
