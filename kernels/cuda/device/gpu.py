"""One card: every call into the CUDA runtime that the back end makes."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.cuda.device.errors import GpuMemoryError, GpuUnusableError
from lockstep.kernels.cuda.device.first_launch import check_first_launch
from lockstep.kernels.cuda.device.probe import check_capability, check_software

GIB = 2**30
Download = Callable[[], NDArray[Any]]

_DTYPES = {"int32": torch.int32, "float32": torch.float32, "float64": torch.float64}


@dataclass(frozen=True)
class Memory:
    """The card's memory now."""

    total_bytes: int
    free_bytes: int
    own_bytes: int  # taken by this process since it opened the card, in torch or outside it


def _empty_cache() -> None:
    # After a capture that failed, older versions of torch believe that it is still under way, and
    # assert. The cached blocks then stay with torch, which can still use them.
    with suppress(RuntimeError):
        torch.cuda.empty_cache()


class Gpu:
    """A card. Work goes to the calling thread's current stream, which keeps it in order."""

    def __init__(self, device: torch.device) -> None:
        check_software()
        self.device = torch.device("cuda", device.index or 0)
        if self.device.index >= (count := torch.cuda.device_count()):
            raise GpuUnusableError(
                f"{self.device} was asked for, but {count} GPUs are visible: "
                "check CUDA_VISIBLE_DEVICES and --tensor-parallel-size."
            )
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.processors: int = properties.multi_processor_count
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        check_capability(self.name, self.capability)
        try:
            self.activate()
            torch.ones(1, device=self.device).sum().item()
        except RuntimeError as error:
            raise GpuUnusableError(
                f"torch {torch.__version__} cannot run on {self.name} "
                f"(sm_{properties.major}{properties.minor}): {error}\nIf `nvidia-smi` shows the "
                "card free, install a torch built for it. To run on the CPU, pass --device cpu."
            ) from error
        check_first_launch(self.device)
        self._free_at_start = torch.cuda.mem_get_info(self.device)[0]

    def activate(self) -> None:
        """Make this the calling thread's card. Triton launches on that, whatever the tensors."""
        torch.cuda.set_device(self.device)

    def synchronize(self) -> None:
        """Wait for all queued work. Never called inside a step."""
        torch.cuda.synchronize(self.device)

    def pinned(self, size: int, dtype: torch.dtype) -> Tensor:
        """Host memory for one queued copy.

        torch's pool does not hand a block out again until the copies that use it are done, so the
        host may run any number of steps ahead without waiting and without overwriting one.
        """
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)

    def fence(self) -> Callable[[], None]:
        """A call that waits for the work queued so far."""
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """Queue one copy of several arrays, which arrive flat."""
        # Triton compiles again for a pointer that is not a multiple of 16.
        starts = [0, *accumulate(-(-array.nbytes // 16) * 16 for array in arrays)]
        staging = self.pinned(starts[-1], torch.uint8)
        host = staging.numpy()
        for start, array in zip(starts, arrays, strict=False):
            host[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        block = staging.to(self.device, non_blocking=True, copy=True)
        return [
            block[start : start + array.nbytes].view(_DTYPES[array.dtype.name])
            for start, array in zip(starts, arrays, strict=False)
        ]

    def download(self, tensor: Tensor) -> Download:
        """Queue a copy to the host. The call that is returned waits for it."""
        staging = self.pinned(tensor.numel(), tensor.dtype).view(tensor.shape)
        staging.copy_(tensor, non_blocking=True)
        wait = self.fence()

        def finish() -> NDArray[Any]:
            wait()
            return np.array(staging.numpy())

        return finish

    @contextmanager
    def graph_pool(self) -> Iterator[object]:
        """A scope in which to warm up and capture graphs that share their temporaries.

        It runs on a side stream, as capture must. Warming up there too makes cuBLAS take that
        stream's workspace outside any graph. Some versions of torch free that workspace with the
        first graph to go, so each pool has its own stream, and its graphs must go together.
        """
        gc.collect()
        collecting = gc.isenabled()
        gc.disable()  # collecting an old graph in mid-capture would spoil the capture
        self.synchronize()
        side = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        try:
            with torch.cuda.stream(side):
                yield torch.cuda.graph_pool_handle()
        finally:
            if collecting:
                gc.enable()
            self.synchronize()
            _empty_cache()  # no other stream can reuse the side stream's blocks

    def capture(self, forward: Callable[[], None], pool: Any) -> Callable[[], None]:
        """Record the work that `forward` queues, without running it, and return its replay."""
        graph = torch.cuda.CUDAGraph()
        self.synchronize()
        # Other threads, such as NCCL's watchdog, may keep calling CUDA meanwhile.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            forward()
        finally:
            graph.capture_end()
        return graph.replay

    def memory(self) -> Memory:
        """Measure the memory, after handing back what torch only caches."""
        self.synchronize()
        _empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        own = max(self._free_at_start - free, torch.cuda.memory_reserved(self.device))
        return Memory(total, free, own)

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most memory that `work` holds at once, above what is held before it."""
        self.memory()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        work()
        self.synchronize()
        return torch.cuda.max_memory_reserved(self.device) - before

    @contextmanager
    def allocating(self, what: str, remedy: str) -> Iterator[None]:
        """Turn running out of memory into a refusal with the numbers and the remedy."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            memory = self.memory()
            raise GpuMemoryError(
                f"{self.name} has no room for {what}: of its {memory.total_bytes / GIB:.2f} GiB, "
                f"this process holds {memory.own_bytes / GIB:.2f} and "
                f"{memory.free_bytes / GIB:.2f} are free. {remedy}"
            ) from error
