"""Per-layer embeddings: made for all layers at the entry, and added after each layer's MLP."""

from dataclasses import dataclass, replace
from math import sqrt

from torch import Tensor

from lockstep.kernels.interface import Rows
from lockstep.workers.architectures.layer_inputs import LayerInputs
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.shares import split_columns
from lockstep.workers.models.blocks.layers import Embedding
from lockstep.workers.models.blocks.maker import PartMaker


@dataclass(frozen=True)
class LayerInputBuffers:
    """What per-layer embeddings work in."""

    vectors: Tensor  # [rows, layers * size]
    looked_up: Tensor  # [rows, layers * size]
    gated: Tensor  # [rows, size]


class LayerEmbedding:
    """Fills every layer's vectors with `(table[token] + norm(project(embedding))) / sqrt(2)`."""

    def __init__(self, make: PartMaker, inputs: LayerInputs) -> None:
        arch, rank = make.arch, make.rank
        self._kernels, self._size = rank.kernels, inputs.size
        source = inputs.for_all(len(arch.layers), arch.hidden_size)
        own = rank.share(split_columns(inputs.vocab_size, rank.group_size))
        rows = Piece(Projection(inputs.table, inputs.vocab_size, source.outputs), own)
        self._look_up = Embedding(rank, make.table(rows), own.start, sqrt(inputs.size / 2))
        self._project = make.divided(source, None)
        # The model divides the projection by sqrt(hidden), which a norm feels only through its eps.
        self._norm = replace(
            make.norm(inputs.norm, inputs.size), eps=arch.norm_eps * arch.hidden_size
        )
        self._norm.weight.mul_(sqrt(0.5))

    def __call__(self, tokens: Rows, embedded: Tensor, buffers: LayerInputBuffers) -> None:
        vectors = buffers.vectors
        self._project(tokens, embedded, vectors)
        for first in range(0, vectors.shape[1], self._size):
            own = vectors[:, first : first + self._size]
            self._kernels.norm(tokens, own, self._norm, own)
        self._look_up(tokens, buffers.looked_up)
        self._kernels.norm(tokens, buffers.looked_up, None, vectors, residual=vectors)


class LayerInput:
    """One layer's update from its vector. Every rank holds its two small matrices whole."""

    def __init__(self, make: PartMaker, inputs: LayerInputs, index: int) -> None:
        arch, at = make.arch, f"{make.arch.names.layers}.{index}."
        self._kernels, self._activation = make.rank.kernels, arch.activation
        gate, out = inputs.of_layer(at, arch.hidden_size)
        self._gate, self._out = (make.product([Piece(p, range(p.outputs))]) for p in (gate, out))
        self.columns = slice(index * inputs.size, (index + 1) * inputs.size)  # of `vectors`
        self.out_norm = make.norm(at + inputs.out_norm, arch.hidden_size)

    def __call__(self, rows: Rows, x: Tensor, buffers: LayerInputBuffers, out: Tensor) -> None:
        gated, vector = buffers.gated, buffers.vectors[:, self.columns]
        self._gate(rows, x, gated)
        self._kernels.activate(rows, vector, self._activation, gated, gate=gated)
        self._out(rows, gated, out)
        self._kernels.norm(rows, out, self.out_norm, out)
