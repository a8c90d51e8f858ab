"""Sizes the KV pool and the slots of recurrent state on a CPU."""

from collections.abc import Callable, Iterable

from lockstep.kernels.inputs import StepLimits
from lockstep.protos.errors import StartupError
from lockstep.workers.rank.host import MemoryLimit
from lockstep.workers.rank.memory.slots import SlotDemand

# Ray kills actors once 95% of a node's memory is in use.
_HEADROOM = 0.07
# The pool is touched only as it fills, long after the host's other programs have grown too.
_USUAL_SHARE = 0.5
_GIB = 2**30


def count_host_slots(memory: Iterable[MemoryLimit], ranks_on_host: int, demand: SlotDemand) -> int:
    """As many as fill half of what the pages would otherwise get."""
    share_bytes = int(_share_bytes(memory, ranks_on_host))
    advice = "Free memory, or run fewer ranks on this host."
    return demand.fit(int(share_bytes * _USUAL_SHARE), share_bytes, advice)


def count_host_pages(
    memory: Iterable[MemoryLimit],
    ranks_on_host: int,
    page_bytes: int,
    limits: StepLimits,
    override: int | None,
    state_bytes: int = 0,
    pages_for: Callable[[int], int] = lambda count: count,
) -> int:
    """Half of this rank's share of the free memory, or as much as one full sequence takes."""
    share_bytes = _share_bytes(memory, ranks_on_host) - state_bytes
    most = int(share_bytes // page_bytes)
    if (override or 1) > most:
        raise StartupError(
            f"a KV cache of {override or 1} pages takes {(override or 1) * page_bytes / _GIB:.3f} "
            f"GiB, and each of this host's {ranks_on_host} ranks has {share_bytes / _GIB:.3f} GiB "
            f"left after the weights{' and the recurrent state' if state_bytes else ''}: "
            + ("lower --num-gpu-blocks-override" if override else "free memory, or use fewer ranks")
        )
    if override:
        return override
    usable = limits.max_seqs * limits.max_pages_per_seq
    as_pages = state_bytes // page_bytes  # the slots are part of that half
    usual = int((most + as_pages) * _USUAL_SHARE) - as_pages
    return min(usable, most, max(usual, pages_for(limits.max_pages_per_seq)))


def _share_bytes(memory: Iterable[MemoryLimit], ranks_on_host: int) -> float:
    free_bytes = min(m.available_bytes - _HEADROOM * m.total_bytes for m in memory)
    return max(0.0, free_bytes / ranks_on_host)
