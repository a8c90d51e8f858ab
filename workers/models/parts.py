"""All that one rank holds of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from lockstep.kernels.interface import Norm, Rows
from lockstep.workers.models.blocks.adapters import AdapterTarget
from lockstep.workers.models.blocks.layers import Embedding, Linear
from lockstep.workers.models.layer_inputs import LayerInput, LayerInputBuffers
from lockstep.workers.models.mixers.interface import Mixer
from lockstep.workers.models.mlp import Mlp, MlpBuffers


@dataclass(frozen=True)
class Activations:
    """The buffers for one kind of row: every token of the step, or only its logit rows."""

    rows: Rows
    residual: Tensor  # [rows, hidden]
    normed: Tensor  # [rows, hidden]; the residual itself in a post-norm model
    update: Tensor  # [rows, hidden], about to be added to the residual
    mixed: dict[int, Tensor]  # [rows, width], for each width that a mixer fills
    mlp: MlpBuffers
    narrow: Tensor | None  # [rows, embedding], where that differs from hidden
    layer_inputs: LayerInputBuffers | None


@dataclass(frozen=True)
class Layer:
    """One transformer block. An `_out_norm` acts on an output before it joins the residual.

    It may lack its mixer or its MLP, and then lacks that half's norms too.
    """

    index: int
    shelf: int  # layers with one shelf have different page tables, and so can share their caches
    mixer_norm: Norm | None
    mixer: Mixer | None
    mixer_out_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Mlp | None
    mlp_out_norm: Norm | None
    own_input: LayerInput | None = None  # a third update, after the MLP's
    # It multiplies the layer's output. The norm of the last update has it in its weight already.
    scale: float = 1.0


class Entry(Protocol):
    """From a step's tokens to the residual stream."""

    @property
    def embedding(self) -> Embedding:
        """The table of tokens, which a draft head may share."""

    def __call__(self, x: Activations, first_norm: Norm | None) -> Tensor:
        """Fill `x.residual`, and return what the first mixer reads."""


@dataclass(frozen=True)
class Exit:
    """From the residual stream to logits."""

    final_norm: Norm | None
    project_out: Linear | None
    head: Linear
    head_bytes: int
    token_ids: Sequence[int] = ()  # in a draft head, the served model's token for each logit


@dataclass(frozen=True)
class Parts:
    """In a pipeline, only the first stage has the entry and only the last the exit."""

    entry: Entry | None
    first_norm: Norm | None  # ahead of its first layer
    layers: tuple[Layer, ...]
    exit: Exit | None
    adapter_targets: tuple[AdapterTarget, ...]
    weight_bytes: int
    resident: tuple[object, ...]  # the tensors, weights and experts that never change
