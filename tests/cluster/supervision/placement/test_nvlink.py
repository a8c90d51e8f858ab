import random
from types import SimpleNamespace

import pynvml
import pytest

from lockstep.cluster.supervision.placement.nvlink import GpuPlace, group_by_links, read_peers
from tests.support.counting import count_calls


def bridged(ids, node="a"):
    """A6000s bridged as 0-1, 2-3 and so on."""
    return [GpuPlace(node, str(i), frozenset({str(i ^ 1)})) for i in ids]


def named(gpus, size):
    groups = group_by_links(gpus, size)
    return sorted(sorted(gpus[i].node_id + gpus[i].id for i in group) for group in groups)


@pytest.mark.parametrize("seed", range(20))
def test_bridged_pairs_are_found_in_any_order(seed):
    gpus = bridged(range(8))
    random.Random(seed).shuffle(gpus)
    assert named(gpus, 2) == [["a0", "a1"], ["a2", "a3"], ["a4", "a5"], ["a6", "a7"]]
    for group in group_by_links(gpus, 4):
        ids = {int(gpus[index].id) for index in group}
        assert ids == {i ^ 1 for i in ids}


def test_gpus_whose_peer_is_taken_break_no_pair():
    assert named(bridged([1, 2, 3, 4, 5, 6]), 2) == [["a1", "a6"], ["a2", "a3"], ["a4", "a5"]]


def test_equal_ids_on_two_nodes_are_not_peers():
    gpus = [*bridged([0], "a"), *bridged([1], "b"), *bridged([2], "a"), *bridged([3], "b")]
    assert named(gpus, 2) == [["a0", "a2"], ["b1", "b3"]]


def test_the_work_for_a_gpu_does_not_grow_with_the_nodes():
    def calls(nodes):
        gpus = [gpu for node in range(nodes) for gpu in bridged(range(7), str(node))]
        groups = group_by_links(gpus, 2)
        assert sorted(index for group in groups for index in group) == list(range(len(gpus)))
        assert sum(len({gpus[index].node_id for index in g}) == 1 for g in groups) == 3 * nodes
        return count_calls(lambda: group_by_links(gpus, 2))

    assert calls(64) <= 32 * calls(2)


def test_with_no_links_the_order_is_kept():
    assert group_by_links([GpuPlace("a", str(i)) for i in range(4)], 2) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("gpu_id", "peers"), [("2", {"3", "GPU-3"}), ("GPU-1", {"0", "GPU-0"}), ("MIG-9", set())]
)
def test_peers_are_read_by_index_or_uuid(gpu_id, peers):
    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 4,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda handle: f"GPU-{handle}",
        nvmlDeviceGetP2PStatus=lambda a, b, kind: 0 if a ^ 1 == b and kind == 2 else 5,
        NVML_P2P_CAPS_INDEX_NVLINK=pynvml.NVML_P2P_CAPS_INDEX_NVLINK,
        NVML_P2P_STATUS_OK=pynvml.NVML_P2P_STATUS_OK,
    )
    assert all(hasattr(pynvml, name) for name in vars(nvml))
    assert read_peers(nvml, gpu_id) == peers
