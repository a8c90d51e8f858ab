import os

import pytest

from lockstep.protos.errors import StartupError
from lockstep.workers.rank.host import MemoryLimit, memory_limits, usable_cpus
from lockstep.workers.rank.memory.host import count_host_pages
from tests.support.engine.fake_engine import fake_limits

MIB = 2**20
V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/app/memory.current": "1\n",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000\n",
    "sys/fs/cgroup/pod/memory.max": f"{500 * MIB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{400 * MIB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {70 * MIB}\nactive_file {30 * MIB}\n",
}
# A container sees its own cgroup at the top of the mount, under the host's name for it.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "350000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{500 * MIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{400 * MIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MIB}\n",
}
UNLIMITED_V1 = V1 | {
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
}


@pytest.mark.parametrize(
    ("files", "cpus", "memory"),
    [
        (V2, 3, [MemoryLimit(500 * MIB, 200 * MIB)]),
        (V1, 3, [MemoryLimit(500 * MIB, 200 * MIB)]),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "5 100"}, 1, [MemoryLimit(500 * MIB, 200 * MIB)]),
        (UNLIMITED_V1, 16, []),
        ({}, 16, []),
    ],
)
def test_cgroup_limits_are_found(tmp_path, monkeypatch, files, cpus, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == cpus
    assert memory_limits(tmp_path)[1:] == memory


def pages(available_mib, ranks=1, max_seqs=256, pages_per_seq=64, override=None):
    """With pages of 1 MiB, in a cgroup of 10,000 MiB of which 700 are headroom."""
    memory = [
        MemoryLimit(10**6 * MIB, 10**6 * MIB),
        MemoryLimit(10_000 * MIB, available_mib * MIB + 1),
    ]
    limits = fake_limits(1, max_seqs, max_tokens=512, max_model_len=pages_per_seq)
    return count_host_pages(memory, ranks, MIB, limits, override)


def test_the_pool_takes_half_of_a_ranks_share():
    assert (pages(8700), pages(8700, ranks=4)) == (4000, 1000)


def test_the_pool_is_no_bigger_than_can_be_used():
    assert pages(8700, max_seqs=2) == 128


def test_the_pool_takes_more_than_half_to_hold_one_full_sequence():
    assert (pages(1700, pages_per_seq=800), pages(1700, pages_per_seq=5000)) == (800, 1000)


def test_a_pool_that_cannot_fit_is_refused_with_the_numbers():
    assert pages(1724, override=1024) == 1024
    with pytest.raises(StartupError, match=r"2\.000 GiB.* 1\.000 GiB.*--num-gpu-blocks-override"):
        pages(1724, override=2048)
    with pytest.raises(StartupError, match="free memory"):
        pages(600)
