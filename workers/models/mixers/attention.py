"""Causal self-attention, over all of a sequence or a sliding window."""

from collections.abc import Sequence

from torch import Tensor

from lockstep.kernels.interface import Attention, KVCache, Rows, Step
from lockstep.workers.architectures.architecture import LayerAttention
from lockstep.workers.architectures.projections import Piece, dense_projections
from lockstep.workers.architectures.shares import head_runs, split_heads
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.mixers.interface import Mixer, PagedCache


class SelfAttention(Mixer):
    """This rank's heads of one layer, in runs that each have a cache."""

    name = "attention"

    def __init__(self, make: PartMaker, index: int, table: int) -> None:
        arch, self._rank = make.arch, make.rank
        layer, dense, dim = arch.layers[index], dense_projections(arch, index), arch.head_dim
        assert isinstance(layer, LayerAttention)
        shares = split_heads(arch.heads, arch.kv_heads, self._rank.group_size)
        runs = head_runs(self._rank.share(shares), arch.heads // arch.kv_heads)
        at = f"{arch.names.layers}.{index}."
        q_norm = make.optional_norm(at, arch.names.q_norm, dim)
        k_norm = make.optional_norm(at, arch.names.k_norm, dim)
        self._runs = [
            Attention(
                heads=len(run.heads),
                kv_heads=len(run.kv_heads),
                head_dim=dim,
                scale=layer.scale,
                window=layer.window,
                softcap=arch.attention_softcap,
                rotary=make.rotary(layer.rope) if layer.rope else None,
                q_norm=q_norm,
                k_norm=k_norm,
                table=table,
            )
            for run in runs
        ]
        pieces = [  # Q, K and V of the first run, then of the next
            Piece(source, range(heads.start * dim, heads.stop * dim))
            for run in runs
            for source, heads in zip(dense.qkv, (run.heads, *[run.kv_heads] * 2), strict=True)
        ]
        self._qkv = make.product(pieces)
        self.caches = [PagedCache(run.kv_heads, dim) for run in self._runs]
        self.scratch_width = sum(len(piece.outputs) for piece in pieces)
        self.columns = tuple(head * dim for head in shares)
        self.closing = make.closing(dense.attention_out, self.columns)

    def __call__(
        self, step: Step, x: Tensor, caches: Sequence[KVCache], scratch: Tensor, mixed: Tensor
    ) -> None:
        self._qkv(Rows(step, "tokens"), x, scratch)
        qkv, out = scratch, self._rank.columns(mixed, self.columns)
        for run, cache in zip(self._runs, caches, strict=True):
            read, written = (run.heads + 2 * run.kv_heads) * run.head_dim, run.heads * run.head_dim
            self._rank.kernels.attend(step, qkv[:, :read], run, cache, out[:, :written])
            qkv, out = qkv[:, read:], out[:, written:]
