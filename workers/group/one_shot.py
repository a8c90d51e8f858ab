"""A low-latency all-reduce for small messages, between GPUs that NVLink joins.

It is torch's one-shot all-reduce: each rank puts its part in symmetric memory, and one kernel on
each reads every part and adds them in rank order, so all get the same bits. The kernel keeps no
state on the host, so a CUDA graph can replay it. Its ranks signal each other by compare-and-swap in
each other's memory, which PCIe does not make atomic, and they wait with no time limit.
"""

import hashlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lockstep.workers.group.errors import LinkError
from lockstep.workers.group.link_check import within
from lockstep.workers.group.nccl import Nccl
from lockstep.workers.group.nccl_settings import peer_to_peer_is_off
from lockstep.workers.rank.peers import Peers

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A rank reads all the parts, so NCCL's ring moves less once they come to more than this together.
ALL_PARTS_BYTES = 2**21
SELF_CHECK_TIMEOUT_S = 60.0

_LINK = "the one-shot all-reduce"
_VECTOR_BYTES = 16  # the kernel's widest load and store
# The type in which each type is added. The kernel has no float16.
_ADDED_AS = {
    torch.bfloat16: torch.bfloat16,
    torch.float16: torch.float32,
    torch.float32: torch.float32,
}


class OneShot:
    """Its calls must not overlap on the card, since they share the memory and the signals."""

    def __init__(self, memory: Tensor, group_name: str) -> None:
        self._staging = {dtype: memory.view(added) for dtype, added in _ADDED_AS.items()}
        self._group_name = group_name

    def most_values(self, dtype: torch.dtype) -> int:
        return len(self._staging[dtype]) if dtype in self._staging else 0

    def takes(self, packed: Tensor) -> bool:
        """The answer depends only on the size and the type, so every rank gives the same one."""
        fits = packed.numel() <= self.most_values(packed.dtype)
        return fits and packed.nbytes % _VECTOR_BYTES == 0

    def all_reduce(self, packed: Tensor) -> None:
        flat = packed.view(-1)
        staged = self._staging[flat.dtype][: len(flat)]
        # `copy_` would put a memory copy in a graph, where this is a kernel like its neighbours.
        # torch has a one-shot kernel that copies too, but in some versions it signals too early.
        torch.mul(flat, 1, out=staged)
        # torch checks neither the type of the output nor its alignment before it launches.
        is_direct = flat.dtype == staged.dtype and flat.data_ptr() % _VECTOR_BYTES == 0
        total = flat if is_direct else torch.empty_like(staged)
        torch.ops.symm_mem.one_shot_all_reduce_out(staged, "sum", self._group_name, total)
        if not is_direct:
            flat.copy_(total)


class _SelfCheckError(Exception):
    """Every rank raises it at the same point, with nothing left running on its card."""


def start_one_shot(nccl: Nccl, peers: Peers, group: Any) -> OneShot | None:
    """On every rank of a stage at once. All get a `OneShot` that has passed, or all get None."""
    cards = peers.poll(nccl.card)
    others = [card for rank, card in enumerate(cards) if rank != group.rank()]
    is_allowed = "one_shot" not in nccl.without and not peer_to_peer_is_off()
    if not all(peers.poll(is_allowed and all(map(nccl.has_atomics_with, others)))):
        return None
    try:
        return within(SELF_CHECK_TIMEOUT_S, nccl, lambda: _checked(nccl, peers, group))
    except _SelfCheckError as error:
        if group.rank() == 0:
            logger.warning("NCCL replaces %s, which failed its self-check: %s", _LINK, error)
        return None
    except RuntimeError as error:  # a kernel still waits, or CUDA is broken in this process
        raise LinkError(f"the self-check of {_LINK} failed: {error}", _LINK, "one_shot") from error


def _checked(nccl: Nccl, peers: Peers, group: Any) -> OneShot:
    """Add the smallest and largest message of each type, eagerly and then from a graph."""
    rank, size = group.rank(), group.size()

    def agreed(step: Callable[[], T]) -> T:
        fault = None
        try:
            result = step()
        except Exception as error:  # the API is young, and differs between versions of torch
            fault = f"rank {rank}: {type(error).__name__}: {error}"
        nccl.synchronize()
        if fault := next(filter(None, peers.poll(fault)), None):
            raise _SelfCheckError(fault)
        return result

    size_bytes = ALL_PARTS_BYTES // size // _VECTOR_BYTES * _VECTOR_BYTES
    one_shot = agreed(lambda: OneShot(nccl.symmetric_memory(size_bytes, group), group.group_name))
    messages = [
        torch.empty(count, dtype=dtype, device=nccl.device)
        for dtype in _ADDED_AS
        for count in (8, one_shot.most_values(dtype) // 8 * 8)
    ]
    generator = torch.Generator().manual_seed(0)  # so that every rank knows every rank's parts

    def add_all() -> None:
        for message in messages:  # with no wait between them, so that a stale read shows
            one_shot.all_reduce(message)

    def digest_of(run: Callable[[], None]) -> str:
        drawn = [torch.rand(size, len(m), generator=generator).to(m.dtype) for m in messages]
        for message, parts in zip(messages, drawn, strict=True):
            message.copy_(parts[rank])
        run()
        digest = hashlib.sha256()
        for message, parts in zip(messages, drawn, strict=True):
            total, tolerance = message.cpu(), size * torch.finfo(message.dtype).eps
            if not torch.allclose(total.float(), parts.float().sum(0), rtol=tolerance):
                raise ValueError(f"a sum of {len(total)} values in {total.dtype} is wrong")
            digest.update(total.view(torch.uint8).numpy().data)
        return digest.hexdigest()

    digests = [agreed(lambda: digest_of(add_all))]
    replay = nccl.capture(add_all)  # a capture that fails may spoil later ones, so it is fatal
    digests += [agreed(lambda: digest_of(replay)) for _ in range(2)]
    if any(theirs != digests for theirs in peers.poll(digests)):
        raise _SelfCheckError("the ranks' sums differ in their last bits")
    return one_shot
