"""Exchanges over `torch.distributed`: gloo between hosts, and NCCL between GPUs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from lockstep.workers.group.link_check import FIRST_MESSAGE_VALUES, check_link
from lockstep.workers.group.nccl import COLLECTIVE_TIMEOUT, Nccl
from lockstep.workers.group.one_shot import start_one_shot
from lockstep.workers.group.star import Star
from lockstep.workers.rank.peers import Peers

logger = logging.getLogger(__name__)

_CLOSE_CHECK = timedelta(milliseconds=200)
# torch 2.13 warns of the older name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class TorchExchange(ABC):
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
        self.gather_packed(parts, mine)
        for rank, (start, stop) in enumerate(spans):
            if rank != self.rank:
                buffer[:, start:stop] = parts[rank, :, : stop - start]

    def all_reduce(self, buffer: Tensor) -> None:
        if buffer.numel() == 0:
            return
        packed = buffer.contiguous()
        self.reduce_packed(packed)
        if packed is not buffer:
            buffer.copy_(packed)

    def broadcast(self, message: bytes | None, source: int = 0) -> bytes:
        return self._star.broadcast(message, source)

    @abstractmethod
    def gather_packed(self, parts: Tensor, mine: Tensor) -> None:
        """Fill `parts` [ranks, rows, width] with each rank's `mine`. Both are contiguous."""

    @abstractmethod
    def reduce_packed(self, packed: Tensor) -> None:
        """Sum a contiguous tensor over the ranks, in place."""


def gloo_group(store: Store, rank: int, size: int, host: str) -> Any:
    """It listens on `host`, whatever the hostname resolves to."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = COLLECTIVE_TIMEOUT
    options._threads = 1
    return gloo(store, rank, size, options)


class GlooExchange(TorchExchange):
    """CPU ranks on several hosts."""

    def __init__(self, rank: int, size: int, star: Star, store: Store, host: str) -> None:
        super().__init__(rank, size, star)
        self._group = gloo_group(store, rank, size, host)
        self._store = store  # gloo may connect its pairs only when it first needs them
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._star.close()

    def gather_packed(self, parts: Tensor, mine: Tensor) -> None:
        self._run(lambda: self._group.allgather([list(parts)], [mine]))

    def reduce_packed(self, packed: Tensor) -> None:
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
    """One GPU per rank. Small sums take the one-shot all-reduce where the cards allow it."""

    def __init__(self, rank: int, size: int, star: Star, store: Store, nccl: Nccl) -> None:
        super().__init__(rank, size, star)
        self._nccl = nccl
        self._group = nccl.join_ranks(store, rank, size)
        peers, ones = Peers(self), torch.ones(FIRST_MESSAGE_VALUES, device=nccl.device)
        check_link(
            "the all-reduce between ranks",
            nccl,
            peers,
            hosts=peers.poll(nccl.host),
            launch=lambda: dist.all_reduce(ones, group=self._group),
            arrived=lambda: bool((ones == size).all()),
        )
        self._one_shot = start_one_shot(nccl, peers, self._group)
        if rank == 0:
            logger.info("Small all-reduces: %s", "one-shot" if self._one_shot else "NCCL")

    def copy_from_first(self, packed: Tensor) -> None:
        """Give every rank the values of rank 0, in place."""
        dist.broadcast(packed, group=self._group, group_src=0)

    def close(self) -> None:
        self._star.close()
        self._nccl.leave_ranks()

    def gather_packed(self, parts: Tensor, mine: Tensor) -> None:
        _all_gather(parts.flatten(0, 1), mine, group=self._group)

    def reduce_packed(self, packed: Tensor) -> None:
        if self._one_shot and self._one_shot.takes(packed):
            self._one_shot.all_reduce(packed)
        else:
            dist.all_reduce(packed, group=self._group)
