"""How the ranks of a group find each other. Rank 0 makes an invitation, and every rank joins.

In a pipeline each stage meets by itself, and its first rank is rank 0 here.
"""

import os
import socket
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


LinkKind = Literal["shared_memory", "gloo", "nccl"]

JOIN_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class Invitation:
    """Where rank 0 waits for the others."""

    kind: LinkKind
    size: int
    path: str = ""  # of the shared memory
    host: str = ""
    star_port: int = 0
    store_port: int = 0
    key: bytes = field(default=b"", repr=False)


def open_store(host: str, port: int, size: int, listener: socket.socket | None) -> "Store":
    """Where `size` processes meet for `torch.distributed`. The one with the `listener` serves."""
    import torch
    from torch._C._distributed_c10d import TCPStore

    return TCPStore(
        host,
        port,
        size,
        is_master=listener is not None,
        timeout=timedelta(seconds=JOIN_TIMEOUT_S),
        master_listen_fd=listener.detach() if listener else None,
        # In older versions of torch, such as 2.6, libuv's server refuses a listener that we made.
        use_libuv=torch.__version__ >= "2.13",
    )


def nameless_memory(size: int) -> str:
    """Unlink the file at once and share it by descriptor, so that no kill can leave it behind."""
    from lockstep.kernels.cpu.exchange import SharedMemoryExchange

    name = SharedMemoryExchange.create(size)
    try:
        descriptor = os.open(name, os.O_RDWR)
    finally:
        SharedMemoryExchange.unlink(name)
    return f"/proc/{os.getpid()}/fd/{descriptor}"
