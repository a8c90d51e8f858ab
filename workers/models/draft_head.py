"""What joins a draft head, a short decoder, to the hidden states of the model that it serves."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lockstep.kernels.interface import Kernels, Norm
from lockstep.workers.models.blocks.layers import Embedding, Linear
from lockstep.workers.models.parts import Activations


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


@dataclass
class OwnOutput:
    """The head's own `HiddenReader`. It leaves each logit row's state for a further guess."""

    kernels: Kernels
    layers: int
    hidden: Tensor  # [tokens, hidden]
    normed: bool  # whether the state is taken after the final norm
    depth: int = 0

    def __call__(self, layers_done: int, x: Activations) -> None:
        if layers_done == self.layers:
            self.kernels.norm(x.rows, x.normed if self.normed else x.residual, None, self.hidden)


@dataclass(frozen=True)
class HeadEntry:
    """A head's `Entry`: each token's embedding meets a row of `hidden`. See `DraftHead`."""

    kernels: Kernels
    hidden: Tensor  # [tokens, hidden], which one of the readers above has filled
    joined: Tensor  # [tokens, 2 * hidden]
    embedding: Embedding
    embedding_norm: Norm | None
    hidden_norm: Norm
    joiner: Linear | None
    normed_residual: bool

    def __call__(self, x: Activations, first_norm: Norm | None) -> Tensor:
        norm = self.kernels.norm
        of_token, of_hidden = self.joined.chunk(2, dim=1)
        self.embedding(x.rows, x.update)
        norm(x.rows, x.update, self.embedding_norm or first_norm, of_token)
        norm(x.rows, self.hidden, self.hidden_norm, of_hidden)
        if self.joiner is None:
            norm(x.rows, of_hidden if self.normed_residual else self.hidden, None, x.residual)
            return self.joined
        self.joiner(x.rows, self.joined, x.residual)
        norm(x.rows, x.residual, first_norm, x.normed)
        return x.normed
