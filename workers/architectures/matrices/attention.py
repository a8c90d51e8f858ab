"""Where the matrices of a layer's attention are in a checkpoint. No torch."""

from itertools import accumulate
from typing import NamedTuple

from lockstep.workers.architectures.architecture import Architecture, LayerAttention
from lockstep.workers.architectures.projections import Projection


class AttentionProjections(NamedTuple):
    """The projections into and out of a layer's heads."""

    qkv: list[Projection]  # Q alone in a layer that reads another's cache
    out: Projection
    widths: tuple[int, int, int]  # of Q, K and V, which may be parts of one module


def attention_projections(arch: Architecture, index: int) -> AttentionProjections:
    layer, names, hidden = arch.layers[index], arch.names, arch.hidden_size
    assert isinstance(layer, LayerAttention)
    at = f"{names.layers}.{index}."
    dim = layer.head_dim or arch.head_dim
    q, kv = arch.heads * dim, (layer.kv_heads or arch.kv_heads) * dim
    widths = (2 * q if layer.gated else q, kv, kv)
    inputs = layer.inputs or hidden
    if len(names.qkv) == 1:
        qkv = [
            Projection(at + names.qkv[0], sum(widths), inputs, arch.qkv_bias, names.transposed, top)
            for top in accumulate(widths[:-1], initial=0)
        ]
    else:
        qkv = [
            Projection(at + name, width, inputs, arch.qkv_bias, names.transposed)
            for name, width in zip(names.qkv, widths, strict=True)
        ]
    if layer.values_from_keys:
        qkv[2] = qkv[1]
    out = Projection(at + names.attention_out, hidden, q, arch.attention_out_bias, names.transposed)
    return AttentionProjections(qkv if layer.cache_of is None else qkv[:1], out, widths)
