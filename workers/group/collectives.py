"""Exchanges over `torch.distributed`: gloo between hosts, and NCCL between GPUs."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from lockstep.kernels.cuda.device.probe import check_software
from lockstep.workers.group.errors import LinkHangError
from lockstep.workers.group.star import Star

# Ranks load their weights at different speeds, and then meet in a collective. A rank that hangs
# is found much sooner, by its heartbeat or by the step time-out.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
FIRST_ALL_REDUCE_TIMEOUT_S = 90.0
_CLOSE_CHECK = timedelta(milliseconds=200)


class TorchExchange:
    """What gloo and NCCL share. No call reads a value back, so each can be captured in a graph."""

    def __init__(self, rank: int, size: int, star: Star) -> None:
        self.rank = rank
        self.size = size
        self._star = star

    def all_gather(self, buffer: Tensor, bounds: Sequence[int]) -> None:
        # Both libraries want equal contiguous parts, so narrow shares are padded.
        spans = list(pairwise(bounds))
        width = max(stop - start for start, stop in spans)
        if width == 0 or len(buffer) == 0:
            return
        start, stop = spans[self.rank]
        mine = buffer.new_empty(len(buffer), width)
        mine[:, : stop - start] = buffer[:, start:stop]
        parts = buffer.new_empty(self.size, len(buffer), width)
        self._gather(parts, mine)
        for rank, (start, stop) in enumerate(spans):
            if rank != self.rank:
                buffer[:, start:stop] = parts[rank, :, : stop - start]

    def all_reduce(self, buffer: Tensor) -> None:
        if buffer.numel() == 0:
            return
        packed = buffer.contiguous()
        self._reduce(packed)
        if packed is not buffer:
            buffer.copy_(packed)

    def broadcast(self, message: bytes | None, source: int = 0) -> bytes:
        return self._star.broadcast(message, source)

    def _gather(self, parts: Tensor, mine: Tensor) -> None:
        raise NotImplementedError

    def _reduce(self, packed: Tensor) -> None:
        raise NotImplementedError


class GlooExchange(TorchExchange):
    """CPU ranks on several hosts. It listens on `host`, whatever the hostname resolves to."""

    def __init__(self, rank: int, size: int, star: Star, store: Store, host: str) -> None:
        super().__init__(rank, size, star)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout = COLLECTIVE_TIMEOUT
        options._threads = 1
        self._group = gloo(store, rank, size, options)
        self._store = store  # gloo may connect its pairs only when it first needs them
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._star.close()

    def _gather(self, parts: Tensor, mine: Tensor) -> None:
        self._run(lambda: self._group.allgather([list(parts)], [mine]))

    def _reduce(self, packed: Tensor) -> None:
        self._run(lambda: self._group.allreduce([packed]))

    def _run(self, collective: Callable[[], Any]) -> None:
        """Gloo's waits cannot be interrupted, so wait in slices."""
        self._check_open()
        work = collective()
        while not work.is_completed():
            try:
                work.wait(_CLOSE_CHECK)
            except RuntimeError:
                self._check_open()
        work.wait()  # raises if it failed

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectionError("the link between the ranks is closed")


class NcclExchange(TorchExchange):
    """One GPU per rank, and one such group per process."""

    def __init__(
        self, rank: int, size: int, star: Star, store: Store, device: torch.device
    ) -> None:
        super().__init__(rank, size, star)
        check_software()  # this comes before the back end, which would have named the fix
        torch.cuda.set_device(device)
        dist.init_process_group(
            "nccl", store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
        )
        check_first_all_reduce(self, device, FIRST_ALL_REDUCE_TIMEOUT_S)

    def close(self) -> None:
        self._star.close()
        if dist.is_initialized():
            # Destroying waits for every graph that captured a collective; aborting does not.
            dist.distributed_c10d._abort_process_group()

    def _gather(self, parts: Tensor, mine: Tensor) -> None:
        dist.all_gather_into_tensor(parts.flatten(0, 1), mine)

    def _reduce(self, packed: Tensor) -> None:
        dist.all_reduce(packed)


def check_first_all_reduce(exchange: TorchExchange, device: torch.device, timeout_s: float) -> None:
    """Raise `LinkHangError` if a small sum never ends, or is wrong: both mean broken peer access.

    The sum runs on a thread of its own, which a hang loses. The process must then be replaced.
    """
    total: Future[float] = Future()

    def add_up() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            ones = torch.ones(1, 1024, device=device)
            exchange.all_reduce(ones)
            total.set_result(ones.mean().item())
        except Exception as error:
            total.set_exception(error)

    thread = threading.Thread(target=add_up, name="first-all-reduce", daemon=True)
    thread.start()
    thread.join(timeout_s)
    if not total.done():
        raise LinkHangError(f"the first all-reduce did not finish in {timeout_s:g} s")
    if total.result() != exchange.size:
        raise LinkHangError(f"the first all-reduce gave {total.result()}, not {exchange.size}")
