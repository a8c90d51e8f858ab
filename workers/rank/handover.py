"""Stages that hand their rows over through the host: on CPUs, and on GPUs that NCCL cannot join."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lockstep.workers.rank.peers import Peers


class HostHandover:
    """A `Handover` over the pipes that carry the orders."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def send(self, parts: Sequence[Tensor]) -> None:
        if self._peers.stage.pipe:
            # The pipe needs a copy, since the next batch may overwrite the rows before it is sent.
            arrays = (rows.cpu().contiguous().view(torch.uint8).numpy() for rows in parts)
            self._peers.send(b"".join(array.data for array in arrays))

    def receive(self, parts: Sequence[Tensor]) -> None:
        rest = np.frombuffer(self._peers.receive(), np.uint8)
        for rows in parts:
            on_host = rows if rows.is_cpu else torch.empty_like(rows, device="cpu")
            own, rest = rest[: rows.nbytes], rest[rows.nbytes :]
            on_host.view(torch.uint8).numpy()[:] = own.reshape(len(rows), -1)
            if on_host is not rows:
                rows.copy_(on_host)
