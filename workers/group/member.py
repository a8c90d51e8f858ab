"""One rank's links: to the others of its stage, and on a stage's first rank to the next stage."""

import logging
from typing import TYPE_CHECKING

from lockstep.protos.config import GroupConfig
from lockstep.workers.group.links import Invitation, Link, LinkKind
from lockstep.workers.group.ring import Address, RingPipe
from lockstep.workers.rank.peers import Stage

if TYPE_CHECKING:
    from lockstep.kernels.interface import Exchange

logger = logging.getLogger(__name__)


class Member:
    """`host` is the address at which the other ranks can reach this one."""

    def __init__(self, rank: int, host: str) -> None:
        self._rank = rank
        self._host = host
        self._link = Link(rank, host)
        self._exchange: Exchange | None = None
        self._pipe: RingPipe | None = None

    def invite(self, kind: LinkKind, size: int) -> Invitation:
        """On the first rank of a stage that has several."""
        return self._link.invite(kind, size)

    def open_pipe(self) -> Address:
        """On the first rank of a pipeline's stage: where the stage before it may connect."""
        self._pipe = RingPipe(self._host)
        return self._pipe.address

    def join(
        self,
        config: GroupConfig,
        invitation: Invitation | None,
        next_stage: Address | None,
        cuda_index: int = 0,
    ) -> tuple["Exchange | None", Stage]:
        """On every rank at once."""
        if invitation is not None:
            logger.debug("Joining %d ranks over %s", invitation.size, invitation.kind)
            self._exchange = self._link.join(invitation, cuda_index)
        if self._pipe is not None and next_stage is not None:
            self._pipe.join(next_stage)
        # Ranks count from the last stage, since the leader needs the logits.
        stages = config.pipeline_parallel_size
        index = stages - 1 - self._rank // config.tensor_parallel_size
        return self._exchange, Stage(index, stages, self._pipe)

    def close(self) -> None:
        """Release the links. A call that waits on one raises."""
        if self._exchange is not None:
            self._exchange.close()
        if self._pipe is not None:
            self._pipe.close()
