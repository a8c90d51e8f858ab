"""A model's two ends: from tokens to the residual stream, and from that to logits."""

from dataclasses import dataclass, replace
from typing import cast

from torch import Tensor

from lockstep.kernels.interface import Kernels, Norm, Weight
from lockstep.kernels.pictures import PictureKernels
from lockstep.kernels.spans import SpanKernels
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.shares import split_columns
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.models.blocks.layers import Embedding, Linear
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.layer_inputs import LayerEmbedding
from lockstep.workers.models.parts import Activations, Exit
from lockstep.workers.models.pooling_head import PoolingHead


@dataclass(frozen=True)
class TokenEntry:
    """The `Entry` of a whole model."""

    kernels: Kernels
    embedding: Embedding
    project_in: Linear | None
    positions: Weight | None
    layer_embedding: LayerEmbedding | None
    token_types: Weight | None
    norm: Norm | None
    pictures: Tensor | None = None  # a tower's rows, which stand in for some tokens' embeddings

    def __call__(self, x: Activations, first_norm: Norm | None) -> Tensor:
        kernels, step = self.kernels, x.rows.step
        if self.project_in and x.narrow is not None:
            self.embedding(x.rows, x.narrow)
            self.project_in(x.rows, x.narrow, x.residual)
        else:
            self.embedding(x.rows, x.residual)
        if self.pictures is not None:
            cast(PictureKernels, kernels).place_pictures(step, self.pictures, x.residual)
        if self.positions is not None:
            kernels.add_positions(step, self.positions, x.residual)
        if self.token_types is not None:
            cast(SpanKernels, kernels).add_token_types(step, self.token_types, x.residual)
        if self.norm:
            kernels.norm(x.rows, x.residual, self.norm, x.residual)
        if self.layer_embedding and x.layer_inputs:
            self.layer_embedding(x.rows, x.residual, x.layer_inputs)
        kernels.norm(x.rows, x.residual, first_norm, x.normed)
        return x.normed


def build_ends(
    make: PartMaker, checkpoint: Checkpoint, has_entry: bool, has_exit: bool
) -> tuple[TokenEntry | None, Exit | None]:
    """Those of the two that a stage has. Tied tables are packed once for both."""
    if not (has_entry or has_exit):
        return None, None
    arch, names = make.arch, make.arch.names
    vocab = split_columns(arch.vocab_size, make.rank.group_size)
    embedding, head = _find_tables(make, checkpoint, make.rank.share(vocab))
    entry = _entry(make, embedding) if has_entry else None
    if not has_exit:
        return entry, None
    final_norm = make.optional_norm("", names.final_norm, arch.hidden_size)
    if arch.pooling:
        return entry, Exit(final_norm, None, PoolingHead(make, arch.pooling.pooler, head.source), 0)
    table = entry.embedding.table if entry and head == embedding else make.table(head)
    project_out = make.optional_linear(names.project_out, arch.embedding_size, arch.hidden_size)
    return entry, Exit(final_norm, project_out, make.logits(table, vocab), table.nbytes)


def _find_tables(make: PartMaker, checkpoint: Checkpoint, own: range) -> tuple[Piece, Piece]:
    """Where the embedding and the head are."""
    arch, names, matrices = make.arch, make.arch.names, make.packer.matrices
    both = [
        Piece(Projection(name, arch.vocab_size, arch.embedding_size), own)
        for name in (names.embedding, names.head)
    ]
    for name in (names.embedding, names.positions):
        if name and matrices.storage(replace(both[0].source, name=name)):
            raise checkpoint.error(name, "is quantized, which an embedding may not be")
    if arch.tied_head and not matrices.storage(both[1].source):
        # Either or both may be saved. As in `transformers`, two that differ stay apart.
        both = [x for x in both if checkpoint.stores(f"{x.source.name}.weight")] or both[:1]
        if len(both) == 2 and matrices.are_equal(*both):
            del both[1]
    return both[0], both[-1]


def _entry(make: PartMaker, embedding: Piece) -> TokenEntry:
    arch, names, hidden = make.arch, make.arch.names, make.arch.hidden_size

    def added(name: str | None, height: int, used: range) -> Weight | None:
        """A table whose rows are added to the stream. It is small, so it is never quantized."""
        if name is None:
            return None
        return make.packer.pack_table(Piece(Projection(name, height, hidden), used), None)

    table, first = make.table(embedding), arch.position_offset
    return TokenEntry(
        make.rank.kernels,
        Embedding(make.rank, table, embedding.outputs.start, arch.embedding_scale),
        make.optional_linear(names.project_in, hidden, arch.embedding_size),
        added(names.positions, first + arch.max_positions, range(first, first + make.max_length)),
        LayerEmbedding(make, arch.layer_inputs) if arch.layer_inputs else None,
        added(names.token_types, arch.token_types, range(arch.token_types)),
        make.optional_norm("", names.embedding_norm, hidden),
    )
