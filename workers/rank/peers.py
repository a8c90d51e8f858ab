"""How a rank reaches the others of its group. No torch.

The ranks of a pipeline stage share an `Exchange`, and the first of each has a `Pipe`. The pipes
form a ring: the leader is in the last stage, where the logits are, and its orders go to the first.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from lockstep.kernels.interface import Exchange

T = TypeVar("T")


class Pipe(Protocol):
    """A stage's place in the ring. Messages keep their order."""

    def send(self, message: bytes) -> None:
        """Queue a message for the next stage, without waiting for it to be read."""

    def receive(self) -> bytes:
        """Wait for one from the stage before."""


class Handover(Protocol):
    """How a batch's rows pass from stage to stage. Every rank of a stage makes each call."""

    def send(self, parts: "Sequence[Tensor]") -> None:
        """Give the next stage these rows, which the caller may then overwrite."""

    def receive(self, parts: "Sequence[Tensor]") -> None:
        """Fill these rows with what the stage before sent."""


@dataclass(frozen=True)
class Stage:
    """A rank's place in the pipeline."""

    index: int = 0
    count: int = 1
    pipe: Pipe | None = None
    handover: Handover | None = None  # None sends the rows through the pipes

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


class Peers:
    """Every rank makes matching calls, in one order. For a lone rank they do nothing."""

    def __init__(self, exchange: "Exchange | None" = None, stage: Stage | None = None) -> None:
        self.exchange = exchange if exchange is not None and exchange.size > 1 else None
        self.stage = stage or Stage()

    @property
    def is_leader(self) -> bool:
        return self.stage.is_last and (self.exchange is None or self.exchange.rank == 0)

    def share(self, message: bytes | None) -> bytes:
        """Hand the message of this stage's first rank to its others."""
        if self.exchange is not None:
            return self.exchange.broadcast(message)
        assert message is not None
        return message

    def send(self, message: bytes) -> None:
        """To the next stage, if this rank holds the pipe."""
        if self.stage.pipe:
            self.stage.pipe.send(message)

    def receive(self) -> bytes:
        """From the stage before, on every rank of this one."""
        return self.share(self.stage.pipe.receive() if self.stage.pipe else None)

    def order(self, message: bytes) -> None:
        """On the leader: tell every other rank."""
        self.send(message)
        self.share(message)

    def next_order(self) -> bytes:
        """On a follower: wait for the leader's next message, and pass it on."""
        message = self.receive()
        if self.stage.index < self.stage.count - 2:  # the last stage hears from the leader itself
            self.send(message)
        return message

    def poll(self, own: T) -> list[T]:
        """Every rank's JSON value, on every rank. No batch may be in the pipeline."""
        values, exchange = [own], self.exchange
        if exchange is not None:
            said = json.dumps(own).encode()
            values = [
                json.loads(exchange.broadcast(said if source == exchange.rank else None, source))
                for source in range(exchange.size)
            ]
        if self.stage.count == 1:
            return values
        # One lap gathers the values, and a second hands them out.
        earlier = [] if self.stage.is_last else json.loads(self.receive())
        self.send(json.dumps(earlier + values).encode())
        if not self.stage.is_last:
            return list(json.loads(self.next_order()))
        everyone = self.receive()
        self.send(everyone)
        return list(json.loads(everyone))
