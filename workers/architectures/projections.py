"""A matrix in a checkpoint, and the piece of it that a rank reads. No torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Projection:
    """A linear module in the checkpoint, or the rows from `first` on of a fused one."""

    name: str
    outputs: int  # of the whole module
    inputs: int
    has_bias: bool = False
    transposed: bool = False
    first: int = 0
    stacked: tuple[int, int] | None = None  # (index, count), where one tensor holds every expert
    step: int = 1  # 2 where its rows alternate with another's
    # Where an MLP's inner values are renumbered: the stored output or input that each one is.
    output_order: Indices | None = field(default=None, compare=False)
    input_order: Indices | None = field(default=None, compare=False)


class Piece(NamedTuple):
    """Some of a projection's outputs."""

    source: Projection
    outputs: range

    @property
    def rows(self) -> slice:
        """Where they are in the stored module. Renumbered ones are scattered over these rows."""
        first, step, order = self.source.first, self.source.step, self.source.output_order
        span = self.outputs if order is None else range(len(order))
        if step == 1:
            return slice(first + span.start, first + span.stop)
        return slice(first + step * span.start, first + step * (span.stop - 1) + 1, step)

    @property
    def scattered(self) -> Indices | None:
        """Which of `rows` they are, if they are renumbered."""
        order = self.source.output_order
        return None if order is None else order[self.outputs.start : self.outputs.stop]
