"""How many KV pages and slots of recurrent state a group has. Every rank calls this at once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, cast

import torch

from lockstep.kernels.interface import Kernels, Step
from lockstep.protos.config import GroupConfig
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.models.decoder import Decoder
from lockstep.workers.rank.host import HostShare, MemoryLimit, memory_limits
from lockstep.workers.rank.memory.host import count_host_pages, count_host_slots
from lockstep.workers.rank.memory.slots import SlotDemand
from lockstep.workers.rank.peers import Peers

if TYPE_CHECKING:
    from lockstep.kernels.cuda.backend import CudaKernels


class CacheSizes(NamedTuple):
    """The least that any rank can hold. A draft model has as many of each as the served one."""

    pages: int  # of all layers
    table_pages: int  # how many pages of one table fit in the same memory
    slots: int  # besides the one for audits


def size_caches(
    kernels: Kernels,
    loaded: Sequence[tuple[Decoder, Step]],
    config: GroupConfig,
    kv_dtype: torch.dtype,
    max_model_len: int,
    unsized: PoolLayout,
    host: HostShare,
    peers: Peers,
    trial: Callable[[], AbstractContextManager[None]],
) -> CacheSizes:
    """Measure the free memory, once every rank has its weights. Too little fails in a `trial`."""
    peers.poll(None)
    limits, override = loaded[0][1].limits, config.cache.num_gpu_blocks_override
    page_bytes = sum(decoder.kv_page_bytes(kv_dtype) for decoder, _ in loaded)
    table_bytes = sum(d.kv_page_bytes(kv_dtype, of_one_table=True) for d, _ in loaded)
    counted_bytes = max(1, page_bytes)  # a stage may have no layer with pages

    def pages_for(count: int) -> int:
        """The pages of all layers that a sequence of `count` pages needs, given its windows."""
        return min(count, -(-unsized.most_pages(count) * table_bytes // counted_bytes))

    demand = SlotDemand(
        slot_bytes=sum(decoder.state_slot_bytes for decoder, _ in loaded),
        max_seqs=config.scheduler.max_num_seqs,
        replay_slots=int(config.audit_fraction > 0),
        for_pages_bytes=(override or limits.max_pages_per_seq) * page_bytes,
    )
    if config.device.device == "cuda" and config.device.kernel_backend != "reference":
        from lockstep.workers.rank.memory.gpu import fit_pages, fit_slots, measure_footprint

        footprint = measure_footprint(cast("CudaKernels", kernels), loaded, kv_dtype)
        with trial():
            slots = fit_slots(footprint, demand, config.cache)
            state_bytes = demand.bytes_for(slots)
            pages = fit_pages(
                footprint, counted_bytes, config.cache, max_model_len, state_bytes, pages_for
            )
    else:
        memory, sharers = _free_memory(kernels, config, host)
        with trial():
            slots = count_host_slots(memory, sharers, demand)
            pages = count_host_pages(
                memory, sharers, counted_bytes, limits, override, demand.bytes_for(slots), pages_for
            )
    if page_bytes:
        table_pages = pages * page_bytes // table_bytes
    else:
        pages = override or limits.max_seqs * limits.max_pages_per_seq
        table_pages = pages * limits.page_tables
    return CacheSizes(*map(min, zip(*peers.poll((pages, table_pages, slots)), strict=True)))


def _free_memory(
    kernels: Kernels, config: GroupConfig, host: HostShare
) -> tuple[list[MemoryLimit], int]:
    """The limits, and how many ranks share them. The reference back end measures no step."""
    if config.device.device == "cpu":
        return memory_limits(), host.ranks_on_host
    free_bytes, total_bytes = torch.cuda.mem_get_info(kernels.device)
    withheld_bytes = int(total_bytes * (1 - config.cache.gpu_memory_utilization))
    return [MemoryLimit(total_bytes, free_bytes - withheld_bytes)], 1
