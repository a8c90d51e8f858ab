"""A rank's GPU as its links use it: every call of theirs that only a card can answer."""

import ctypes
import os
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from lockstep.kernels.cuda.device.probe import check_software
from lockstep.workers.group.errors import Shortcut
from lockstep.workers.group.nccl_settings import choose_interface

# Ranks load their weights at different speeds, and then meet in a collective. A rank that hangs
# is found much sooner, by its heartbeat or by the step time-out.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)

_NATIVE_ATOMICS = 3  # the driver's CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED


class Nccl:
    """A process has at most one. `host` is the address at which the other ranks reach it."""

    def __init__(self, cuda_index: int, host: str, without: Collection[Shortcut] = ()) -> None:
        check_software()  # this comes before the back end, which would have named the fix
        if "peer_to_peer" in without:
            os.environ["NCCL_P2P_DISABLE"] = "1"
        choose_interface(host)
        self.host = host
        self.without = without
        self.device = torch.device("cuda", cuda_index)
        # A card's UUID, unlike its index, is the same in every process and on no other host.
        self._cards = [
            str(torch.cuda.get_device_properties(index).uuid)
            for index in range(torch.cuda.device_count())
        ]
        self.card = self._cards[cuda_index]
        self.activate()

    def activate(self) -> None:
        """Make this the calling thread's card."""
        torch.cuda.set_device(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record `work` in a CUDA graph, and return its replay."""
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread may keep calling CUDA meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def join_ranks(self, store: Store, rank: int, size: int) -> Any:
        """The process group of a stage's ranks. NCCL connects them in their first collective."""
        dist.init_process_group(
            "nccl", store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
        )
        return dist.group.WORLD

    def join_stages(self, store: Store, stage: int, stages: int) -> Any:
        """The group of the stages' first ranks. NCCL connects each pair in its first message."""
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = COLLECTIVE_TIMEOUT
        return nccl(store, stage, stages, options)

    def leave_ranks(self) -> None:
        if dist.is_initialized():
            # Destroying waits for every graph that captured a collective; aborting does not.
            dist.distributed_c10d._abort_process_group()

    def has_atomics_with(self, card: str) -> bool:
        """Whether this card can do atomic operations in another's memory, as NVLink allows."""
        if card not in self._cards:
            return False
        driver = ctypes.CDLL("libcuda.so.1")
        own, other, supported = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        failed = (
            driver.cuDeviceGet(ctypes.byref(own), self.device.index)
            or driver.cuDeviceGet(ctypes.byref(other), self._cards.index(card))
            or driver.cuDeviceGetP2PAttribute(ctypes.byref(supported), _NATIVE_ATOMICS, own, other)
        )
        return not failed and supported.value == 1

    def symmetric_memory(self, size_bytes: int, group: Any) -> Tensor:
        """Bytes on this card that the other ranks of `group` map too. They all call it at once."""
        import torch.distributed._symmetric_memory as symmetric

        # Only NVSwitch has multicast. Its set-up is one more thing to fail, and we do not use it.
        os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
        memory = symmetric.empty(size_bytes, dtype=torch.uint8, device=self.device)
        symmetric.rendezvous(memory, group)
        return memory
