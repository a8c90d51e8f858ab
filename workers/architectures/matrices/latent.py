"""Where the matrices of latent attention are in a checkpoint. No torch."""

from typing import NamedTuple

from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.latent import LayerLatentAttention
from lockstep.workers.architectures.projections import Projection


class LatentProjections(NamedTuple):
    """One layer's matrices."""

    query_down: Projection | None
    query: Projection  # each head's plain part and then its rotated part
    down: Projection  # the latent and then the rotated key
    up: Projection  # from the latent, each head's plain key and then its value
    out: Projection

    @property
    def adaptable(self) -> list[Projection]:
        """`up` is applied to queries and outputs, head by head, so LoRA cannot change it."""
        return [source for source in self if source and source is not self.up]


def latent_projections(arch: Architecture, index: int) -> LatentProjections:
    layer, hidden, heads = arch.layers[index], arch.hidden_size, arch.heads
    assert isinstance(layer, LayerLatentAttention)
    at, rank = f"{arch.names.layers}.{index}.self_attn.", layer.query_rank
    queries = heads * (layer.plain_dim + layer.rotated_dim)
    key = layer.latent + layer.rotated_dim
    return LatentProjections(
        Projection(f"{at}q_a_proj", rank, hidden, arch.qkv_bias) if rank else None,
        Projection(at + ("q_b_proj" if rank else "q_proj"), queries, rank or hidden),
        Projection(f"{at}kv_a_proj_with_mqa", key, hidden, arch.qkv_bias),
        Projection(f"{at}kv_b_proj", heads * (layer.plain_dim + layer.value_dim), layer.latent),
        Projection(f"{at}o_proj", hidden, heads * layer.value_dim, arch.attention_out_bias),
    )
