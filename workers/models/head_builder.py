"""Reads one rank's share of a draft head, and joins it to the model that it drafts for."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.kernels.interface import Step, Weight
from lockstep.protos.config import DraftHeadKind
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.draft_heads import DraftHead
from lockstep.workers.architectures.families import describe_head
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.shares import Bounds, split_columns
from lockstep.workers.loading.checkpoint import open_checkpoint
from lockstep.workers.models.blocks.layers import Embedding
from lockstep.workers.models.builder import Builder
from lockstep.workers.models.decoder import Decoder, HiddenReader, SharedParts
from lockstep.workers.models.draft_head import FinalState, HeadDecoder, HeadEntry, Taps
from lockstep.workers.models.parts import Exit


def load_draft_head(
    model: ResolvedModel, kind: DraftHeadKind, served: Decoder, step: Step
) -> HeadDecoder:
    """The head in this checkpoint. From now on the served model's forward pass feeds it.

    Its `weight_bytes` are those that one guess reads, which may include the served model's.
    """
    shared = served.shared_parts()
    head = describe_head(kind, model.hf_config, shared.architecture)
    builder = HeadBuilder(model, head, shared)
    hidden = shared.rank.kernels.buffer(step.limits.max_tokens, head.architecture.hidden_size)
    hidden.zero_()  # a back end may rehearse before the served model has run
    served.reader, embedding = builder.reader(hidden), builder.embedding()
    unread_bytes = builder.packed_bytes
    entry, token_ids = builder.entry(hidden, embedding), builder.token_ids()
    parts = builder.build(head.layers, page_tables=1)
    parts = replace(parts, weight_bytes=parts.weight_bytes - unread_bytes + builder.shared_bytes)
    return HeadDecoder(model, head, parts, shared.rank, step, entry, token_ids)


class HeadBuilder(Builder):
    """Builds a head's layers as any others, and its own two ends. Call `build` last."""

    def __init__(self, model: ResolvedModel, head: DraftHead, shared: SharedParts) -> None:
        checkpoint = open_checkpoint(model.config, head.architecture)
        super().__init__(model, head.architecture, checkpoint, shared.rank)
        self._draft_head, self._shared = head, shared
        self._is_dummy = model.config.load_format == "dummy"
        self.shared_bytes = 0  # of the served model's matrix for logits, if it uses that
        if not (self._is_dummy or checkpoint.stores(name := f"{head.hidden_norm}.weight")):
            raise checkpoint.error(name, "is missing, so this checkpoint holds no such draft head")

    @property
    def packed_bytes(self) -> int:
        return self._packer.nbytes

    def reader(self, hidden: Tensor) -> HiddenReader:
        """What fills `hidden` in the served model's forward pass."""
        head, served, kernels = self._draft_head, self._shared.architecture, self._rank.kernels
        if not head.taps:
            return FinalState(kernels, len(served.layers), hidden)
        width, norm = len(head.taps) * served.hidden_size, self._make.norm
        taps = [
            (after, norm(f"fc_norm.{i}", served.hidden_size) if head.tap_norm == "apart" else None)
            for i, after in enumerate(head.taps)
        ]
        joined_norm = norm("input_norm", width) if head.tap_norm == "together" else None
        fc = self._plain_linear("fc", self._arch.hidden_size, width)
        assert fc
        joined = kernels.buffer(len(hidden), width)
        return Taps(kernels, max(head.taps), hidden, taps, joined, joined_norm, fc)

    def embedding(self) -> Embedding:
        if not self._has_own(self._names.embedding):
            return replace(self._shared.embedding, scale=1.0)
        vocab = split_columns(self._shared.architecture.vocab_size, self._rank.group_size)
        table = self._table(self._names.embedding, vocab)
        return Embedding(self._rank, table, self._rank.share(vocab).start, 1.0)

    def entry(self, hidden: Tensor, embedding: Embedding) -> HeadEntry:
        head, width = self._draft_head, self._arch.hidden_size
        return HeadEntry(
            hidden,
            embedding,
            self._make.optional_norm("", head.embedding_norm, width),
            self._make.norm(head.hidden_norm, width),
            self._plain_linear(head.joiner, width, 2 * width),
        )

    def token_ids(self) -> Sequence[int]:
        """The served model's token for each logit. `d2t` holds how far each is from its index."""
        count, served = self._arch.vocab_size, self._shared.architecture.vocab_size
        if self._is_dummy or (count == served and not self._checkpoint.stores("d2t")):
            return range(count)
        ids = torch.arange(count) + self._checkpoint.read(
            "d2t", (count,), (slice(None),), torch.int64
        )
        if ids.min() < 0 or ids.max() >= served:
            raise self._checkpoint.error("d2t", f"names tokens outside the vocabulary of {served}")
        return ids.tolist()

    def _ends(self, has_entry: bool, has_exit: bool) -> tuple[None, Exit]:
        arch, names, served = self._arch, self._names, self._shared.exit
        final_norm = self._make.optional_norm("", names.final_norm, arch.hidden_size)
        if arch.vocab_size < self._shared.architecture.vocab_size or self._has_own(names.head):
            vocab = split_columns(arch.vocab_size, self._rank.group_size)
            table = self._table(names.head, vocab)
            return None, Exit(final_norm, None, self._head(table, vocab), table.nbytes)
        self.shared_bytes = served.head_bytes
        return None, Exit(final_norm, None, served.head, served.head_bytes)

    def _has_own(self, table: str) -> bool:
        """Whether it reads this table, as it must if the served model's has another width."""
        fits = self._arch.hidden_size == self._shared.architecture.embedding_size
        is_stored = self._checkpoint.stores(f"{table}.weight")
        return self._draft_head.own_tables and (is_stored or not fits)

    def _table(self, name: str, vocab: Bounds) -> Weight:
        piece = Piece(Projection(name, vocab[-1], self._arch.hidden_size), self._rank.share(vocab))
        return self._packer.pack_table(piece, "int8" if self._quantization else None)
