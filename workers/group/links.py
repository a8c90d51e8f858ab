"""How the ranks of a group find each other. Rank 0 makes an invitation, and every rank joins.

In a pipeline each stage meets by itself, and its first rank is rank 0 here.
"""

import os
import secrets
import socket
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

from lockstep.workers.group.star import Star, listen

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

    from lockstep.kernels.interface import Exchange
    from lockstep.workers.group.nccl import Nccl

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


class Link:
    """One rank's side of the meeting. `host` is the address that the other ranks can reach."""

    def __init__(self, rank: int, host: str) -> None:
        self._rank = rank
        self._host = host

    def invite(self, kind: LinkKind, size: int) -> Invitation:
        """On rank 0, before any rank joins."""
        if kind == "shared_memory":
            return Invitation(kind, size, path=_nameless_memory(size))
        self._star_listener = listen(self._host)
        # Left to itself, torch's store would listen on every interface.
        self._store_listener = listen(self._host)
        return Invitation(
            kind,
            size,
            host=self._host,
            star_port=self._star_listener.getsockname()[1],
            store_port=self._store_listener.getsockname()[1],
            key=secrets.token_bytes(32),
        )

    def join(self, invitation: Invitation, nccl: "Nccl | None" = None) -> "Exchange":
        """On every rank at once. An invitation to NCCL needs `nccl`."""
        if invitation.kind == "shared_memory":
            from lockstep.kernels.cpu.exchange import SharedMemoryExchange

            return SharedMemoryExchange(
                invitation.path, self._rank % invitation.size, invitation.size
            )
        return self._join_network(invitation, nccl)

    def _join_network(self, invitation: Invitation, nccl: "Nccl | None") -> "Exchange":
        from lockstep.workers.group.collectives import GlooExchange, NcclExchange

        rank, size, key = self._rank % invitation.size, invitation.size, invitation.key
        if rank == 0:
            star = Star.accept(self._star_listener, size, key, JOIN_TIMEOUT_S)
        else:
            star = Star.connect((invitation.host, invitation.star_port), rank, key, JOIN_TIMEOUT_S)
        listener = self._store_listener if rank == 0 else None
        store = open_store(invitation.host, invitation.store_port, size, listener)
        if invitation.kind == "gloo":
            return GlooExchange(rank, size, star, store, self._host)
        assert nccl is not None
        return NcclExchange(rank, size, star, store, nccl)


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


def _nameless_memory(size: int) -> str:
    """Unlink the file at once and share it by descriptor, so that no kill can leave it behind."""
    from lockstep.kernels.cpu.exchange import SharedMemoryExchange

    name = SharedMemoryExchange.create(size)
    try:
        descriptor = os.open(name, os.O_RDWR)
    finally:
        SharedMemoryExchange.unlink(name)
    return f"/proc/{os.getpid()}/fd/{descriptor}"
