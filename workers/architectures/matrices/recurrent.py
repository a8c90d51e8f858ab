"""Where a recurrent layer's matrices are in a checkpoint. No torch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.recurrent import LayerDeltaNet, LayerMamba2, LayerRecurrence


class RecurrentProjections(NamedTuple):
    """What some of a layer's groups need."""

    opening: list[Piece]  # Q, K, V and `z`, and then Mamba2's `a`
    gates: list[Piece]  # a delta net's `a` and `b`
    channels: list[range]  # the convolution's channels for Q, K and V
    closing: Projection  # whole

    @property
    def sources(self) -> list[Projection]:
        return [*(piece.source for piece in self.opening + self.gates), self.closing]


def recurrent_projections(arch: Architecture, index: int, groups: range) -> RecurrentProjections:
    layer, hidden = arch.layers[index], arch.hidden_size
    assert isinstance(layer, LayerRecurrence)
    at = f"{arch.names.layers}.{index}.{layer.module}."
    bias = isinstance(layer, LayerMamba2) and layer.bias
    # How many values each group has of a query or key, of a gate, and of V or `z`.
    keys, heads = layer.key_dim, layer.heads // layer.groups
    values = heads * layer.value_dim

    def spans(*widths: int) -> list[range]:
        """The groups' share of each part, where one whole part follows another."""
        starts = accumulate((width * layer.groups for width in widths), initial=0)
        return [
            range(start + groups.start * width, start + groups.stop * width)
            for start, width in zip(starts, widths, strict=False)
        ]

    def parts(name: str, *widths: int) -> list[Piece]:
        source = Projection(at + name, sum(widths) * layer.groups, hidden, bias)
        return [Piece(source, span) for span in spans(*widths)]

    def interleaved(name: str, widths: Sequence[int], order: Sequence[int]) -> list[Piece]:
        """The parts in `order`, where one whole group follows another."""
        *starts, size = accumulate(widths, initial=0)
        source = Projection(at + name, size * layer.groups, hidden)
        return [
            Piece(source, range(first := group * size + starts[part], first + widths[part]))
            for part in order
            for group in groups
        ]

    channels = spans(keys, keys, values)
    if isinstance(layer, LayerMamba2):
        z, v, k, q, a = parts("in_proj", values, values, keys, keys, heads)
        opening, gates, channels = [q, k, v, z, a], [], spans(values, keys, keys)[::-1]
    elif isinstance(layer, LayerDeltaNet) and layer.fused:
        opening = interleaved("in_proj_qkvz", (keys, keys, values, values), range(4))
        gates = interleaved("in_proj_ba", (heads, heads), (1, 0))
    else:
        opening = parts("in_proj_qkv", keys, keys, values) + parts("in_proj_z", values)
        gates = parts("in_proj_a", heads) + parts("in_proj_b", heads)
    closing = Projection(f"{at}out_proj", hidden, values * layer.groups, bias)
    return RecurrentProjections(opening, gates, channels, closing)
