"""Where a layer's matrices are in a checkpoint. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.architectures.architecture import Architecture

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
        first, order = self.source.first, self.source.output_order
        span = self.outputs if order is None else range(len(order))
        return slice(first + span.start, first + span.stop)

    @property
    def scattered(self) -> Indices | None:
        """Which of `rows` they are, if they are renumbered."""
        order = self.source.output_order
        return None if order is None else order[self.outputs.start : self.outputs.stop]


class DenseProjections(NamedTuple):
    """A layer's attention, and its MLP if it has no experts."""

    qkv: list[Projection]
    attention_out: Projection
    mlp_in: list[Projection]  # any gate, then up
    mlp_out: Projection


class ExpertProjections(NamedTuple):
    """One expert's MLP."""

    gate: Projection
    up: Projection
    down: Projection


def dense_projections(arch: Architecture, layer: int) -> DenseProjections:
    names, hidden = arch.names, arch.hidden_size
    at = f"{names.layers}.{layer}."

    def opening(modules: Sequence[str], widths: Sequence[int], bias: bool) -> list[Projection]:
        if len(modules) == len(widths):
            return [
                Projection(at + name, width, hidden, bias, names.transposed)
                for name, width in zip(modules, widths, strict=True)
            ]
        return [
            Projection(at + modules[0], sum(widths), hidden, bias, names.transposed, first)
            for first in accumulate(widths[:-1], initial=0)
        ]

    def closing(name: str, inputs: int, bias: bool) -> Projection:
        return Projection(at + name, hidden, inputs, bias, names.transposed)

    q, kv = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    return DenseProjections(
        opening(names.qkv, (q, kv, kv), arch.qkv_bias),
        closing(names.attention_out, q, arch.attention_out_bias),
        opening(names.mlp_in, (arch.mlp_size,) * (1 + arch.gated_mlp), arch.mlp_bias),
        closing(names.mlp_out, arch.mlp_size, arch.mlp_bias),
    )


def stacked_experts_name(arch: Architecture, layer: int) -> str:
    """The tensor in which `transformers` 5 keeps every expert's gate and up."""
    return f"{arch.names.layers}.{layer}.mlp.experts.gate_up_proj"


def mixture_projections(
    arch: Architecture, layer: int, stacked: bool
) -> tuple[Projection, list[ExpertProjections]]:
    """A layer's router and experts."""
    assert arch.mixture
    count, size, hidden = arch.mixture.experts, arch.mixture.size, arch.hidden_size
    at = f"{arch.names.layers}.{layer}.{'mlp' if stacked else arch.names.mixture}."

    def expert(index: int) -> ExpertProjections:
        if stacked:
            both, place = stacked_experts_name(arch, layer), (index, count)
            return ExpertProjections(
                Projection(both, 2 * size, hidden, stacked=place),
                Projection(both, 2 * size, hidden, first=size, stacked=place),
                Projection(f"{at}experts.down_proj", hidden, size, stacked=place),
            )
        gate, up, down = (f"{at}experts.{index}.{name}" for name in arch.names.expert)
        return ExpertProjections(
            Projection(gate, size, hidden),
            Projection(up, size, hidden),
            Projection(down, hidden, size),
        )

    return Projection(f"{at}gate", count, hidden), list(map(expert, range(count)))
