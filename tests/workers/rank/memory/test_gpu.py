from functools import partial

import pytest

from lockstep.protos.config import CacheConfig
from lockstep.protos.errors import StartupError

pytest.importorskip("triton")

from lockstep.kernels.cuda.device.gpu import GIB, Memory
from lockstep.workers.rank.memory.gpu import Footprint, fit_pages, fit_slots
from lockstep.workers.rank.memory.slots import SlotDemand

PAGE_BYTES = 2 * 2**20  # Llama-3-8B's, with 16 tokens


def pages(own=16, others=0, max_model_len=8192, **cache):
    memory = Memory(80 * GIB, (80 - own - others) * GIB, own * GIB)
    footprint = Footprint(memory, step_bytes=GIB, graph_bytes=3 * GIB // 4)
    return fit_pages(footprint, PAGE_BYTES, CacheConfig(**cache), max_model_len)


def test_the_pool_is_what_the_share_leaves():
    assert pages() == int((0.92 * 80 - 16 - 2) * GIB) // PAGE_BYTES
    assert pages(gpu_memory_utilization=0.5) * PAGE_BYTES == (40 - 16 - 2) * GIB


def test_other_processes_count_only_when_the_card_runs_out():
    assert pages(others=30, gpu_memory_utilization=0.5) == pages(gpu_memory_utilization=0.5)
    assert pages(others=30) * PAGE_BYTES == (80 - 30 - 16 - 2) * GIB


def test_an_override_may_pass_the_share_or_fall_short_of_the_context():
    assert pages(num_gpu_blocks_override=62 * 512) == 62 * 512
    assert pages(num_gpu_blocks_override=3) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"own": 72}, r"No memory is left.*72\.00 GiB.*--gpu-memory-utilization from 0\.92"),
        ({"others": 63}, r"other processes 63\.00 GiB.*Free the GPU"),
        (
            {"own": 69, "gpu_memory_utilization": 0.9, "max_model_len": 8193},
            r"8193 tokens.*--max-model-len to 8192",
        ),
        ({"num_gpu_blocks_override": 62 * 512 + 1}, "override 31745 .* at most 31744 pages"),
    ],
)
def test_refusals_give_the_numbers_and_the_flag(options, message):
    with pytest.raises(StartupError, match=message):
        pages(**options)


def test_a_context_needs_only_what_its_windows_keep():
    footprint = Footprint(Memory(80 * GIB, 64 * GIB, 16 * GIB), GIB, 3 * GIB // 4)
    fit = partial(fit_pages, footprint, PAGE_BYTES, CacheConfig(gpu_memory_utilization=0.25))
    assert fit(65_536, pages_for=lambda count: -(-count // 4)) == 1024
    with pytest.raises(StartupError, match=r"65537 tokens needs 2\.00 GiB.*-len to 65536"):
        fit(65_537, pages_for=lambda count: -(-count // 4))


def test_a_hybrids_slots_take_half_of_what_is_left_or_are_refused():
    footprint = Footprint(Memory(80 * GIB, 64 * GIB, 16 * GIB), GIB, 3 * GIB // 4)
    cache, demand = CacheConfig(gpu_memory_utilization=0.5), SlotDemand(GIB // 8, 256, 0, GIB)
    assert fit_slots(footprint, demand, cache) == 88
    assert fit_pages(footprint, PAGE_BYTES, cache, 8192, 11 * GIB) * PAGE_BYTES == 11 * GIB
    with pytest.raises(StartupError, match=r"4 slots of 6144\.0 MiB.*--gpu-memory-utilization"):
        fit_slots(footprint, demand._replace(slot_bytes=6 * GIB), cache)
