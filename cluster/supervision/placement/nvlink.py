"""Dividing reserved GPUs into groups of NVLink peers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GpuPlace:
    """A GPU as Ray names it, and the GPUs of its node that NVLink joins it to."""

    node_id: str
    id: str
    peers: frozenset[str] = frozenset()


def group_by_links(gpus: Sequence[GpuPlace], size: int) -> list[list[int]]:
    """Split the indices of `gpus` into groups of `size`: on one node first, then by NVLink.

    Greedy, best group first, so that a GPU with no peer left never breaks up a pair. What the
    nodes have left over is dealt last, with each node's GPUs side by side.
    """
    nodes: dict[str, list[int]] = {}
    for index, gpu in enumerate(gpus):
        nodes.setdefault(gpu.node_id, []).append(index)
    groups, remainders = [], []
    for free in nodes.values():
        while len(free) >= size:
            candidates = (_grow(gpus, first, free, size) for first in free)
            best = max(candidates, key=lambda group: _links(gpus, group, group))
            groups.append(sorted(best))
            free = [index for index in free if index not in best]
        remainders.append(free)
    rest = [index for free in sorted(remainders, key=len, reverse=True) for index in free]
    return groups + [rest[first : first + size] for first in range(0, len(rest), size)]


def _grow(gpus: Sequence[GpuPlace], first: int, free: list[int], size: int) -> list[int]:
    group = [first]
    while len(group) < size:
        others = (index for index in free if index not in group)
        group.append(max(others, key=lambda index: _links(gpus, [index], group)))
    return group


def _links(gpus: Sequence[GpuPlace], these: list[int], those: list[int]) -> int:
    """How many pairs are linked, among GPUs of one node."""
    return sum(gpus[b].id in gpus[a].peers for a in these for b in those)


def read_gpu() -> GpuPlace:
    """The GPU of the Ray task that calls this. Without NVML's answer it has no peers."""
    import pynvml
    import ray

    node_id, gpu_id = ray.get_runtime_context().get_node_id(), str(ray.get_gpu_ids()[0])
    try:
        return GpuPlace(node_id, gpu_id, read_peers(pynvml, gpu_id))
    except pynvml.NVMLError:
        return GpuPlace(node_id, gpu_id)


def read_peers(nvml: Any, gpu_id: str) -> frozenset[str]:
    """Every name, index and UUID both, of the GPUs that have an NVLink to this one."""
    nvml.nvmlInit()
    try:
        handles = [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
        names = [{str(i), nvml.nvmlDeviceGetUUID(handle)} for i, handle in enumerate(handles)]
        mine = next((h for h, known in zip(handles, names, strict=True) if gpu_id in known), None)
        peers: set[str] = set()
        for handle, known in zip(handles, names, strict=True):
            if mine is not None and gpu_id not in known:
                status = nvml.nvmlDeviceGetP2PStatus(mine, handle, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
                if status == nvml.NVML_P2P_STATUS_OK:
                    peers |= known
        return frozenset(peers)
    finally:
        nvml.nvmlShutdown()
