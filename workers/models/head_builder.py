"""Reads one rank's share of a draft head, and joins it to the model that it drafts for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.kernels.interface import Step, Weight
from lockstep.protos.config import DraftHeadKind
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.draft_heads import DraftHead
from lockstep.workers.architectures.families import describe_head
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.shares import Bounds, split_columns
from lockstep.workers.loading.checkpoint import Checkpoint, DummyCheckpoint, open_checkpoint
from lockstep.workers.models.blocks.layers import Embedding
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.builder import Builder
from lockstep.workers.models.decoder import Decoder, HiddenReader, SharedParts
from lockstep.workers.models.draft_head import FinalState, HeadEntry, OwnOutput, Taps
from lockstep.workers.models.parts import Exit


def load_draft_head(
    model: ResolvedModel, kind: DraftHeadKind, served: Decoder, step: Step
) -> Decoder:
    """The head in this checkpoint. From now on the served model's forward pass feeds it.

    Its `weight_bytes` are those that one guess reads, which may include the served model's.
    """
    shared = served.shared_parts()
    head, kernels = describe_head(kind, model.hf_config, shared.architecture), shared.rank.kernels
    checkpoint = open_checkpoint(model.config, head.architecture)
    sign = f"{head.hidden_norm}.weight"
    if not (isinstance(checkpoint, DummyCheckpoint) or checkpoint.stores(sign)):
        raise checkpoint.error(sign, "is missing, so this checkpoint holds no such draft head")
    builder = Builder(model, head.architecture, checkpoint, shared.rank)
    ends = _HeadEnds(builder.make, checkpoint, head, shared)
    hidden = kernels.buffer(step.limits.max_tokens, head.architecture.hidden_size)
    hidden.zero_()  # a back end may rehearse before the served model has run
    served.reader, embedding = ends.reader(hidden), ends.embedding()
    unread_bytes = builder.make.packer.nbytes
    entry, exit_ = ends.entry(hidden, embedding), ends.exit()
    parts = builder.build_between(entry, exit_, head.layers, page_tables=1)
    shared_bytes = exit_.head_bytes if exit_.head is shared.exit.head else 0
    parts = replace(parts, weight_bytes=parts.weight_bytes - unread_bytes + shared_bytes)
    decoder = Decoder(model, head.architecture, parts, shared.rank, step)
    decoder.reader = OwnOutput(kernels, len(head.layers), hidden, head.normed_output)
    return decoder


@dataclass(frozen=True)
class _HeadEnds:
    """Makes all of a head but its layers, from its own tensors or the served model's parts."""

    make: PartMaker
    checkpoint: Checkpoint
    head: DraftHead
    served: SharedParts

    def reader(self, hidden: Tensor) -> HiddenReader:
        """What fills `hidden` in the served model's forward pass."""
        head, served, kernels = self.head, self.served.architecture, self.make.rank.kernels
        if not head.taps:
            return FinalState(kernels, len(served.layers), hidden)
        width, norm = len(head.taps) * served.hidden_size, self.make.norm
        taps = [
            (after, norm(f"fc_norm.{i}", served.hidden_size) if head.tap_norm == "apart" else None)
            for i, after in enumerate(head.taps)
        ]
        joined_norm = norm("input_norm", width) if head.tap_norm == "together" else None
        fc = self.make.linear("fc", head.architecture.hidden_size, width)
        joined = kernels.buffer(len(hidden), width)
        return Taps(kernels, max(head.taps), hidden, taps, joined, joined_norm, fc)

    def embedding(self) -> Embedding:
        name, rank = self.make.arch.names.embedding, self.make.rank
        if not self._has_own(name):
            return replace(self.served.embedding, scale=1.0)
        vocab = split_columns(self.served.architecture.vocab_size, rank.group_size)
        return Embedding(rank, self._table(name, vocab), rank.share(vocab).start, 1.0)

    def entry(self, hidden: Tensor, embedding: Embedding) -> HeadEntry:
        make, head, width = self.make, self.head, self.make.arch.hidden_size
        return HeadEntry(
            make.rank.kernels,
            hidden,
            make.rank.kernels.buffer(len(hidden), 2 * width),
            embedding,
            make.optional_norm("", head.embedding_norm, width),
            make.norm(head.hidden_norm, width),
            make.optional_linear(head.joiner, width, 2 * width),
            head.normed_residual,
        )

    def exit(self) -> Exit:
        make, arch, served = self.make, self.make.arch, self.served
        final_norm = make.optional_norm("", arch.names.final_norm, arch.hidden_size)
        logits, size_bytes = served.exit.head, served.exit.head_bytes
        if arch.vocab_size < served.architecture.vocab_size or self._has_own(arch.names.head):
            vocab = split_columns(arch.vocab_size, make.rank.group_size)
            table = self._table(arch.names.head, vocab)
            logits, size_bytes = make.logits(table, vocab), table.nbytes
        return Exit(final_norm, None, logits, size_bytes, self._token_ids())

    def _token_ids(self) -> Sequence[int]:
        """The served model's token for each logit. `d2t` holds how far each is from its index."""
        count, served = self.make.arch.vocab_size, self.served.architecture.vocab_size
        checkpoint = self.checkpoint
        needs_map = count < served and not isinstance(checkpoint, DummyCheckpoint)
        if not (needs_map or checkpoint.stores("d2t")):
            return range(count)
        ids = torch.arange(count) + checkpoint.read("d2t", (count,), (slice(None),), torch.int64)
        if ids.min() < 0 or ids.max() >= served:
            raise checkpoint.error("d2t", f"names tokens outside the vocabulary of {served}")
        return ids.tolist()

    def _has_own(self, table: str) -> bool:
        """Whether it reads this table, as it must if the served model's has another width."""
        fits = self.make.arch.hidden_size == self.served.architecture.embedding_size
        return self.head.own_tables and (self.checkpoint.stores(f"{table}.weight") or not fits)

    def _table(self, name: str, vocab: Bounds) -> Weight:
        source = Projection(name, vocab[-1], self.make.arch.hidden_size)
        return self.make.table(Piece(source, self.make.rank.share(vocab)))
