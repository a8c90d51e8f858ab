"""All that one rank holds of a model."""

from dataclasses import dataclass

from lockstep.kernels.interface import Norm, Weight
from lockstep.workers.models.blocks.adapters import AdapterTarget
from lockstep.workers.models.blocks.layers import Embedding, Linear
from lockstep.workers.models.layer_inputs import LayerEmbedding, LayerInput
from lockstep.workers.models.mixers.interface import Mixer
from lockstep.workers.models.mlp import Mlp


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


@dataclass(frozen=True)
class Entry:
    """From tokens to the residual stream."""

    embedding: Embedding
    project_in: Linear | None
    positions: Weight | None
    layer_embedding: LayerEmbedding | None
    token_types: Weight | None = None
    norm: Norm | None = None


@dataclass(frozen=True)
class Exit:
    """From the residual stream to logits."""

    final_norm: Norm | None
    project_out: Linear | None
    head: Linear
    head_bytes: int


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
