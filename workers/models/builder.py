"""Reads one rank's share of a checkpoint, a tensor at a time, and packs it into layers."""

import logging
import re
from dataclasses import replace
from functools import partial

import torch

from lockstep.kernels.extensions import LogitKernels
from lockstep.kernels.interface import Quantization, Weight
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.page_tables import CachePlace, place_layers
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.shares import Bounds, split_columns
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.models.blocks.layers import (
    ColumnLinear,
    Embedding,
    Linear,
    Product,
    Rank,
    RoundedHead,
)
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.blocks.packer import Packer
from lockstep.workers.models.layer_inputs import LayerEmbedding, LayerInput
from lockstep.workers.models.mixers import MIXERS
from lockstep.workers.models.mlp_builder import build_mlp
from lockstep.workers.models.parts import Entry, Exit, Layer, Parts
from lockstep.workers.models.pooling_head import PoolingHead

logger = logging.getLogger(__name__)

# A quantized checkpoint may say how to round activations and the KV cache. Ours stay wider.
UNUSED_SCALES = (
    r".*[._]((?:input|input_global|output|activation|prob|q|k|v|kv)_(?:scale|zero_point)|[kv]_bias)"
)


class Builder:
    """Builds one rank's `Parts`, once."""

    def __init__(
        self, model: ResolvedModel, architecture: Architecture, checkpoint: Checkpoint, rank: Rank
    ) -> None:
        self._arch = architecture
        self._names = architecture.names
        self._checkpoint = checkpoint
        self._rank = rank
        self._dtype = dtype = getattr(torch, model.dtype)
        self._packer = Packer(checkpoint, rank.kernels, dtype, architecture)
        self._quantization = model.quantization
        self._max_model_len = model.max_model_len
        self._make = PartMaker(model, architecture, self._packer, rank)

    def build(self, own_layers: range, page_tables: int) -> Parts:
        # The largest tensors go first: each is held twice while it is packed.
        entry, exit_ = self._ends(own_layers.start == 0, own_layers.stop == len(self._arch.layers))
        places = place_layers([self._arch.layers[index] for index in own_layers], page_tables)
        layers = tuple(map(partial(build_layer, self._make, self._checkpoint), own_layers, places))
        first_norm = layers[0].mixer_norm or layers[0].mlp_norm
        if entry and entry.norm:
            first_norm = None
        elif self._arch.post_norm:
            before = f"{self._names.layers}.{own_layers.start - 1}.{self._names.mlp_norm}"
            first_norm = None if entry else self._make.norm(before, self._arch.hidden_size)
        self._checkpoint.check_all_read(self._ignored(own_layers))
        if entry and self._rank.index == 0:
            self._report_unused_scales()
        targets, resident = tuple(self._make.targets), tuple(self._packer.resident)
        return Parts(entry, first_norm, layers, exit_, targets, self._packer.nbytes, resident)

    def _ignored(self, own_layers: range) -> str:
        """A pattern for the tensors that nobody reads, or that another stage or rank does."""
        names, count = self._names, len(self._arch.layers)
        theirs: list[str | None] = [
            f"{names.layers}.{i}" for i in range(count) if i not in own_layers
        ]
        theirs += self._make.left_to_others
        if own_layers.start > 0:
            theirs += [names.embedding, names.project_in, names.positions]
            theirs += [names.token_types, names.embedding_norm]
        if own_layers.stop < count:
            theirs += [names.final_norm, names.project_out, names.head]
            theirs += self._arch.pooling.pooler.modules if self._arch.pooling else ()
        patterns = [names.ignored, *(rf"{re.escape(name)}\..*" for name in theirs if name)]
        if self._arch.integers or self._arch.minifloats:
            patterns += [UNUSED_SCALES, r".*\.weight_shape"]  # The config has the shapes already.
        return "|".join(patterns)

    def _report_unused_scales(self) -> None:
        unread = self._checkpoint.unread(UNUSED_SCALES)
        if kinds := sorted({re.sub(UNUSED_SCALES, r"\1", name) for name in unread}):
            logger.info(
                "The checkpoint's scales for activations or the KV cache are not used (%s): "
                "neither is rounded to the checkpoint's types here",
                ", ".join(kinds),
            )

    def _ends(self, has_entry: bool, has_exit: bool) -> tuple[Entry | None, Exit | None]:
        if not (has_entry or has_exit):
            return None, None
        arch, names, rank = self._arch, self._names, self._rank
        vocab = split_columns(arch.vocab_size, rank.group_size)
        embedding, head = self._tables(rank.share(vocab))
        # Four bits cost far more accuracy here than anywhere else.
        width: Quantization | None = "int8" if self._quantization else None
        entry = exit_ = table = None
        if has_entry:
            table = self._packer.pack_table(embedding, width)
            entry = Entry(
                Embedding(rank, table, embedding.outputs.start, arch.embedding_scale),
                self._plain_linear(names.project_in, arch.hidden_size, arch.embedding_size),
                self._positions(),
                LayerEmbedding(self._make, arch.layer_inputs, width) if arch.layer_inputs else None,
                self._token_types(),
                self._make.optional_norm("", names.embedding_norm, arch.hidden_size),
            )
        if has_exit and arch.pooling:
            final_norm = self._make.optional_norm("", names.final_norm, arch.hidden_size)
            exit_ = Exit(
                final_norm, None, PoolingHead(self._make, arch.pooling.pooler, head.source), 0
            )
        elif has_exit:
            if table is None or head != embedding:
                table = self._packer.pack_table(head, width)
            exit_ = Exit(
                self._make.optional_norm("", names.final_norm, arch.hidden_size),
                self._plain_linear(names.project_out, arch.embedding_size, arch.hidden_size),
                self._head(table, vocab),
                table.nbytes,
            )
        return entry, exit_

    def _head(self, table: Weight, vocab: Bounds) -> Linear:
        rank, kernels = self._rank, self._rank.kernels
        product = Product(kernels, table)
        may_round = rank.exchange and not kernels.fixed_order and self._dtype.itemsize == 2
        if may_round and isinstance(kernels, LogitKernels):
            return RoundedHead(rank, kernels, product, vocab)
        return ColumnLinear(rank, product, vocab)

    def _tables(self, own: range) -> tuple[Piece, Piece]:
        """Where the embedding and the head are."""
        arch, stores = self._arch, self._checkpoint.stores
        both = [
            Piece(Projection(name, arch.vocab_size, arch.embedding_size), own)
            for name in (self._names.embedding, self._names.head)
        ]
        for name in (self._names.embedding, self._names.positions):
            if name and self._packer.storage(replace(both[0].source, name=name)):
                raise self._checkpoint.error(name, "is quantized, which an embedding may not be")
        if arch.tied_head and not self._packer.storage(both[1].source):
            # Either or both may be saved. As in `transformers`, two that differ stay apart.
            both = [table for table in both if stores(f"{table.source.name}.weight")] or both[:1]
            if len(both) == 2 and self._packer.are_equal(*both):
                del both[1]
        return both[0], both[-1]

    def _token_types(self) -> Weight | None:
        if (name := self._names.token_types) is None:
            return None
        table = Projection(name, self._arch.token_types, self._arch.hidden_size)
        return self._packer.pack_table(Piece(table, range(table.outputs)), None)

    def _positions(self) -> Weight | None:
        arch = self._arch
        if self._names.positions is None:
            return None
        rows = arch.position_offset + arch.max_positions
        used = range(arch.position_offset, arch.position_offset + self._max_model_len)
        table = Projection(self._names.positions, rows, arch.hidden_size)
        return self._packer.pack_table(Piece(table, used), None)

    def _plain_linear(self, name: str | None, outputs: int, inputs: int) -> Linear | None:
        if name is None:
            return None
        rank, bounds = self._rank, split_columns(outputs, self._rank.group_size)
        piece = Piece(Projection(name, outputs, inputs), rank.share(bounds))
        weight = self._packer.pack([piece], self._quantization)
        return ColumnLinear(rank, Product(rank.kernels, weight), bounds)


def build_layer(make: PartMaker, checkpoint: Checkpoint, index: int, place: CachePlace) -> Layer:
    """One rank's share of a layer."""
    arch, names = make.arch, make.arch.names
    at, hidden = f"{names.layers}.{index}.", arch.hidden_size
    mixer, has_mlp = arch.layers[index], index not in arch.without_mlp
    norm, inputs = make.optional_norm, arch.layer_inputs
    is_normed = index == 0 and names.embedding_norm and not arch.post_norm
    layer = Layer(
        index=index,
        shelf=place.shelf,
        mixer_norm=norm(at, names.mixer_norm, hidden) if mixer and not is_normed else None,
        mixer=MIXERS[type(mixer)](make, index, place.table) if mixer else None,
        mixer_out_norm=norm(at, names.mixer_out_norm, hidden),
        mlp_norm=norm(at, names.mlp_norm, hidden) if has_mlp else None,
        mlp=build_mlp(make, checkpoint, index) if has_mlp else None,
        mlp_out_norm=norm(at, names.mlp_out_norm, hidden),
        own_input=LayerInput(make, inputs, index) if inputs else None,
    )
    return _scaled(checkpoint, layer, at + names.layer_scale) if names.layer_scale else layer


def _scaled(checkpoint: Checkpoint, layer: Layer, name: str) -> Layer:
    scale = checkpoint.read(name, (1,), (slice(None),), torch.float32).item()
    last_norm = layer.own_input.out_norm if layer.own_input else layer.mlp_out_norm
    assert last_norm
    last_norm.weight.mul_(scale)
    return replace(layer, scale=scale)
