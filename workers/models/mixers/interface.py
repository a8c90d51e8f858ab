"""What the decoder knows of a mixer."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from lockstep.kernels.interface import KVCache, Step
from lockstep.kernels.recurrence import StateShape
from lockstep.workers.architectures.shares import Bounds
from lockstep.workers.models.blocks.layers import Linear


class PagedCache(NamedTuple):
    """Keys and values for each position, in pages."""

    kv_heads: int
    head_dim: int
    latent: int = 0  # as in `Attention`: the pages then hold only keys

    @property
    def position_values(self) -> int:
        return self.kv_heads * self.head_dim * (1 if self.latent else 2)


class CachePart(NamedTuple):
    """Which part of a whole layer's past one of a rank's caches holds."""

    table: int
    first_unit: int  # the layer's KV head or recurrent group with which it begins


class Mixer(Protocol):
    """One rank's share of a mixer. It declares its buffers and caches, which the decoder makes."""

    name: str  # for error messages
    caches: Sequence[PagedCache | StateShape]
    parts: Sequence[CachePart]  # one for each cache
    scratch_width: int
    columns: Bounds  # the columns of `mixed` that each rank fills
    # From `mixed` to the layer's update. The last layer's runs only on the rows that give logits.
    closing: Linear

    def __call__(
        self, step: Step, x: Tensor, caches: Sequence[KVCache], scratch: Tensor, mixed: Tensor
    ) -> None:
        """Write the step's tokens to `caches`, and fill this rank's columns of `mixed`."""
