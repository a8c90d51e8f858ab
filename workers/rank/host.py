"""The CPUs and memory that this process may really use."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True)
class HostShare:
    """A rank's place on its host."""

    ranks_on_host: int = 1  # of all groups
    cuda_index: int = 0
    cpus: int | None = None  # its share of its NUMA nodes, if it is bound to some
    address: str | None = None  # at which other processes reach it, if it is part of a cluster


class MemoryLimit(NamedTuple):
    """A limit on memory, and how much of it is left."""

    total_bytes: int
    available_bytes: int


def usable_cpus(root: Path = Path("/")) -> int:
    """The CPUs in the affinity mask, or fewer under a cgroup quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [cpus or 1]
    for folder in _cgroup_folders("cpu", root):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            # Rounded down: a thread that is throttled in mid-step holds up all the others.
            quotas.append(int(words[0]) // int(words[1]))
    return max(1, min(quotas))


def memory_limits(root: Path = Path("/")) -> list[MemoryLimit]:
    """The host's memory, and that of every cgroup that limits this process."""
    import psutil  # a rank on a GPU never gets here, so `gpu-check` can do without it

    host = psutil.virtual_memory()
    limits = [MemoryLimit(host.total, host.available)]
    for folder in _cgroup_folders("memory", root):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        usage = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and usage and limit[0].isdigit() and int(limit[0]) < host.total:
            used = int(usage[0]) - _file_cache_bytes(folder)
            limits.append(MemoryLimit(int(limit[0]), int(limit[0]) - used))
    return limits


def _file_cache_bytes(folder: Path) -> int:
    """Memory that counts as used but is given back on demand, such as a checkpoint just read."""
    words = _words(folder / "memory.stat")
    stat = dict(zip(words[::2], words[1::2], strict=False))
    names = ("active_file", "inactive_file")
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in names)


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and all above it, v1 or v2. A container sees only the topmost."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
