"""One rank's links: to the others of its stage, and on a stage's first rank to the next stage."""

import logging
import secrets
from dataclasses import replace
from typing import TYPE_CHECKING

from lockstep.protos.config import GroupConfig
from lockstep.workers.group.links import (
    JOIN_TIMEOUT_S,
    Invitation,
    LinkKind,
    nameless_memory,
    open_store,
)
from lockstep.workers.group.ring import Address, RingPipe
from lockstep.workers.group.star import Star
from lockstep.workers.pages.wire import listen
from lockstep.workers.rank.peers import Peers, Stage

if TYPE_CHECKING:
    from lockstep.kernels.interface import Exchange
    from lockstep.workers.group.nccl import Nccl
    from lockstep.workers.group.nccl_handover import NcclHandover

logger = logging.getLogger(__name__)


class Member:
    """`host` is the address at which the other ranks can reach this one."""

    def __init__(self, rank: int, host: str) -> None:
        self._rank = rank
        self._host = host
        self._exchange: Exchange | None = None
        self._pipe: RingPipe | None = None
        self._handover: NcclHandover | None = None

    def invite(self, kind: LinkKind, size: int) -> Invitation:
        """On the first rank of a stage that has several, before any of them joins."""
        if kind == "shared_memory":
            return Invitation(kind, size, path=nameless_memory(size))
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

    def open_pipe(self) -> Address:
        """On the first rank of a pipeline's stage: where the stage before it may connect."""
        self._pipe = RingPipe(self._host)
        return self._pipe.address

    def join(
        self,
        config: GroupConfig,
        invitation: Invitation | None,
        next_stage: Address | None,
        nccl: "Nccl | None" = None,
    ) -> tuple["Exchange | None", Stage]:
        """On every rank at once. Ranks on GPUs bring `nccl`."""
        if invitation is not None:
            logger.debug("Joining %d ranks over %s", invitation.size, invitation.kind)
            self._exchange = self.join_stage(invitation, nccl)
        if self._pipe is not None and next_stage is not None:
            self._pipe.join(next_stage)
        # Ranks count from the last stage, since the leader needs the logits.
        stages = config.pipeline_parallel_size
        index = stages - 1 - self._rank // config.tensor_parallel_size
        stage = Stage(index, stages, self._pipe)
        if nccl is not None and stages > 1:
            from lockstep.workers.group.nccl_handover import start_nccl_handover

            self._handover = start_nccl_handover(nccl, Peers(self._exchange, stage))
        return self._exchange, replace(stage, handover=self._handover)

    def join_stage(self, invitation: Invitation, nccl: "Nccl | None" = None) -> "Exchange":
        """On every rank of a stage at once. An invitation to NCCL needs `nccl`."""
        rank, size, key = self._rank % invitation.size, invitation.size, invitation.key
        if invitation.kind == "shared_memory":
            from lockstep.kernels.cpu.exchange import SharedMemoryExchange

            return SharedMemoryExchange(invitation.path, rank, size)
        from lockstep.workers.group.collectives import GlooExchange, NcclExchange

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

    def close(self) -> None:
        """Release the links. A call that waits on one raises."""
        # The exchange goes last, since its work on a card may be queued behind a hand-over.
        for link in (self._pipe, self._handover, self._exchange):
            if link is not None:
                link.close()
