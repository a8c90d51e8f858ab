"""Gemma 4's per-layer embeddings: a short vector of each token for each layer. No torch."""

from dataclasses import dataclass

from lockstep.workers.architectures.projections import Projection


@dataclass(frozen=True)
class LayerInputs:
    """Their sizes, and their modules' names in the checkpoint."""

    size: int  # of one layer's vector
    vocab_size: int

    # A token's vectors are its row of this table, plus a normed projection of its embedding.
    table: str = "embed_tokens_per_layer"
    projection: str = "per_layer_model_projection"
    norm: str = "per_layer_projection_norm"

    # Below `{layers}.{index}.`: the residual stream gates the vector, which is then added to it.
    gate: str = "per_layer_input_gate"
    out: str = "per_layer_projection"
    out_norm: str = "post_per_layer_input_norm"

    def for_all(self, layers: int, hidden: int) -> Projection:
        return Projection(self.projection, layers * self.size, hidden)

    def of_layer(self, at: str, hidden: int) -> tuple[Projection, Projection]:
        """The gate, and the way back to the residual stream. `at` is the layer's prefix."""
        size = self.size
        return Projection(at + self.gate, size, hidden), Projection(at + self.out, hidden, size)
