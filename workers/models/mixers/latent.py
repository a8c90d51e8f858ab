"""Latent attention (MLA), which caches one short vector for each position.

No key or value is ever expanded. Each query is taken into the latent's space by its head's key
matrix, attends over the cached latents, and leaves through its head's value matrix. Prompts take
the same way as decodes, so both give the same bits.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from torch import Tensor

from lockstep.kernels.extensions import ExpertKernels
from lockstep.kernels.interface import Attention, KVCache, Norm, Rows, Step
from lockstep.workers.architectures.latent import LayerLatentAttention
from lockstep.workers.architectures.matrices.latent import latent_projections
from lockstep.workers.architectures.projections import Piece
from lockstep.workers.architectures.shares import split_heads
from lockstep.workers.models.blocks.layers import Linear
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.blocks.packer import require
from lockstep.workers.models.mixers.interface import CachePart, Mixer, PagedCache


class LatentAttention(Mixer):
    """This rank's heads of one layer. Every rank computes and caches the whole latent."""

    name = "attention"

    def __init__(self, make: PartMaker, index: int, table: int) -> None:
        arch, self._rank, layer = make.arch, make.rank, make.arch.layers[index]
        assert isinstance(layer, LayerLatentAttention) and layer.rope
        self._kernels = require(self._rank.kernels, ExpertKernels, "latent attention")  # type: ignore[type-abstract]
        shares = split_heads(arch.heads, arch.heads, self._rank.group_size)
        own, sources = self._rank.share(shares), latent_projections(arch, index)
        latent, plain, rotated = layer.latent, layer.plain_dim, layer.rotated_dim

        def heads(width: int) -> range:
            return range(own.start * width, own.stop * width)

        def norm(name: str, width: int) -> Norm:
            found = make.norm(f"{arch.names.layers}.{index}.self_attn.{name}", width)
            return replace(found, eps=layer.norm_eps)

        self._query_down: tuple[Linear, Norm] | None = None
        if source := sources.query_down:
            product = make.product([Piece(source, range(source.outputs))])
            self._query_down = product, norm("q_a_layernorm", source.outputs)
        self._query = make.product([Piece(sources.query, heads(plain + rotated))])
        # The kernels rotate the start of a key, so that part goes first.
        parts = (range(latent, latent + rotated), range(latent))
        self._key = make.product([Piece(sources.down, outputs) for outputs in parts])
        self._norm = norm("kv_a_layernorm", latent)
        # A quantized matrix has its groups along the latent, which a transposed one cannot keep.
        both = make.packer.matrices.as_floats(Piece(sources.up, heads(plain + layer.value_dim)))
        both = both.reshape(len(own), -1, latent)
        self._into = make.packer.pack_heads(self._kernels, both[:, :plain].mT)
        self._out_of = make.packer.pack_heads(self._kernels, both[:, plain:])
        self._attention = Attention(
            heads=len(own),
            kv_heads=1,
            head_dim=rotated + latent,
            scale=layer.scale,
            rotary=make.rotary(layer.rope),
            table=table,
            latent=latent,
        )
        # The scratch buffer holds the queries that attend and the key, then the queries as they
        # are projected, whose room the attended latents take over, and last any narrow query.
        self._projected_width = len(own) * (plain + rotated)
        room = max(self._projected_width, len(own) * latent)
        ends = accumulate((self._attention.qkv_width, room, layer.query_rank or 0), initial=0)
        self._regions = [slice(start, stop) for start, stop in pairwise(ends)]
        self.scratch_width = self._regions[-1].stop
        self.caches = [PagedCache(1, rotated + latent, latent)]
        self.parts = [CachePart(table, 0)]
        self.columns = tuple(head * layer.value_dim for head in shares)
        self.closing = make.closing(sources.out, self.columns)

    def __call__(
        self, step: Step, x: Tensor, caches: Sequence[KVCache], scratch: Tensor, mixed: Tensor
    ) -> None:
        kernels, tokens, attention = self._rank.kernels, Rows(step, "tokens"), self._attention
        qk, room, narrow = (scratch[:, region] for region in self._regions)
        dim, latent = attention.head_dim, attention.latent
        self._key(tokens, x, qk[:, -dim:])
        kernels.norm(tokens, qk[:, -latent:], self._norm, qk[:, -latent:])
        if self._query_down:
            product, norm = self._query_down
            product(tokens, x, narrow)
            kernels.norm(tokens, narrow, norm, narrow)
            x = narrow
        projected, attended = room[:, : self._projected_width], room[:, : attention.heads * latent]
        self._query(tokens, x, projected)
        self._kernels.linear_by_head(tokens, projected, self._into, qk[:, :-dim], dim - latent)
        kernels.attend(step, qk, attention, caches[0], attended)
        own = self._rank.columns(mixed, self.columns)
        self._kernels.linear_by_head(tokens, attended, self._out_of, own)
