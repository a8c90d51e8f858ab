"""A draft head: a short decoder whose input is a token and the served model's hidden state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from lockstep.kernels.interface import Kernels, KVCache, Norm, Step
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.draft_heads import DraftHead
from lockstep.workers.models.blocks.layers import Embedding, Linear, Rank
from lockstep.workers.models.decoder import Activations, Decoder
from lockstep.workers.models.parts import Parts


@dataclass
class FinalState:
    """A `HiddenReader` that copies the served model's state after its final norm."""

    kernels: Kernels
    depth: int
    hidden: Tensor  # [tokens, hidden]

    def __call__(self, layers_done: int, x: Activations) -> None:
        if layers_done == self.depth:
            self.kernels.norm(x.rows, x.normed, None, self.hidden)


@dataclass
class Taps:
    """A `HiddenReader` that joins the served model's residual stream after several layers."""

    kernels: Kernels
    depth: int
    hidden: Tensor  # [tokens, the head's hidden]
    taps: Sequence[tuple[int, Norm | None]]  # each after so many layers, with its own norm
    joined: Tensor  # [tokens, taps * the served model's hidden]
    joined_norm: Norm | None
    fc: Linear

    def __call__(self, layers_done: int, x: Activations) -> None:
        places = self.joined.chunk(len(self.taps), dim=1)
        for (after, norm), place in zip(self.taps, places, strict=True):
            if after == layers_done:
                self.kernels.norm(x.rows, x.residual, norm, place)
        if layers_done == self.depth:
            if self.joined_norm:
                self.kernels.norm(x.rows, self.joined, self.joined_norm, self.joined)
            self.fc(x.rows, self.joined, self.hidden)


@dataclass(frozen=True)
class HeadEntry:
    """What a head has in place of an `Entry`. See `DraftHead`."""

    hidden: Tensor  # [tokens, hidden], which the served model's `reader` fills
    embedding: Embedding
    embedding_norm: Norm | None
    hidden_norm: Norm
    joiner: Linear | None


class HeadDecoder(Decoder):
    """It reads `entry.hidden` row for row, and leaves there its own output for each logit row."""

    def __init__(
        self,
        model: ResolvedModel,
        head: DraftHead,
        parts: Parts,
        rank: Rank,
        step: Step,
        entry: HeadEntry,
        token_ids: Sequence[int],
    ) -> None:
        super().__init__(model, head.architecture, parts, rank, step)
        self.token_ids = token_ids  # the served model's token for each of its logits
        self._head, self._entry = head, entry
        self._joined = rank.kernels.buffer(step.limits.max_tokens, 2 * self._arch.hidden_size)

    def forward(
        self, caches: Sequence[KVCache], watch: Callable[[str, Tensor], None] = lambda *_: None
    ) -> None:
        super().forward(caches, watch)
        x = self._wanted
        output = x.normed if self._head.normed_output else x.residual
        self._kernels.norm(x.rows, output, None, self._entry.hidden)

    def _enter(self, x: Activations, watch: Callable[[str, Tensor], None]) -> Tensor:
        entry, norm, first_norm = self._entry, self._kernels.norm, self._parts.first_norm
        of_token, of_hidden = self._joined.chunk(2, dim=1)
        entry.embedding(x.rows, x.update)
        norm(x.rows, x.update, entry.embedding_norm or first_norm, of_token)
        norm(x.rows, entry.hidden, entry.hidden_norm, of_hidden)
        watch("the head's input", self._joined)
        if entry.joiner is None:
            norm(
                x.rows, of_hidden if self._head.normed_residual else entry.hidden, None, x.residual
            )
            return self._joined
        entry.joiner(x.rows, self._joined, x.residual)
        norm(x.rows, x.residual, first_norm, x.normed)
        return x.normed
