"""Sizes the KV pool on a CPU."""

from collections.abc import Iterable

from lockstep.kernels.inputs import StepLimits
from lockstep.protos.errors import StartupError
from lockstep.workers.rank.host import MemoryLimit

# Ray kills actors once 95% of a node's memory is in use.
_HEADROOM = 0.07
# The pool is touched only as it fills, long after the host's other programs have grown too.
_USUAL_SHARE = 0.5
_GIB = 2**30


def count_host_pages(
    memory: Iterable[MemoryLimit],
    ranks_on_host: int,
    page_bytes: int,
    limits: StepLimits,
    override: int | None,
) -> int:
    """Half of this rank's share of the free memory, or as much as one full sequence takes."""
    free_bytes = min(m.available_bytes - _HEADROOM * m.total_bytes for m in memory)
    share_bytes = max(0.0, free_bytes / ranks_on_host)
    most = int(share_bytes // page_bytes)
    if (override or 1) > most:
        raise StartupError(
            f"a KV cache of {override or 1} pages takes {(override or 1) * page_bytes / _GIB:.3f} "
            f"GiB, and each of this host's {ranks_on_host} ranks has {share_bytes / _GIB:.3f} GiB "
            "left after the weights: "
            + ("lower --num-gpu-blocks-override" if override else "free memory, or use fewer ranks")
        )
    if override:
        return override
    usable = limits.max_seqs * limits.max_pages_per_seq
    return min(usable, most, max(int(most * _USUAL_SHARE), limits.max_pages_per_seq))
