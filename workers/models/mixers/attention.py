"""Self-attention over all of a sequence or a sliding window: causal, or both ways with no cache."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import cast

from torch import Tensor

from lockstep.kernels.extensions import SplitKernels
from lockstep.kernels.interface import Attention, KVCache, Rows, Split, Step
from lockstep.kernels.spans import SpanAttention, SpanKernels
from lockstep.workers.architectures.architecture import LayerAttention
from lockstep.workers.architectures.matrices.attention import (
    AttentionProjections,
    attention_projections,
)
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.shares import (
    HeadRun,
    cut_run,
    head_runs,
    split_columns,
    split_heads,
)
from lockstep.workers.models.blocks.distances import BUCKETS, distance_bias
from lockstep.workers.models.blocks.layers import ColumnLinear, Linear
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.blocks.packer import require
from lockstep.workers.models.mixers.interface import CachePart, Mixer, PagedCache


class SelfAttention(Mixer):
    """This rank's heads of one layer, in runs that each have a cache.

    The scratch buffer holds Q, K and V of the first run, then of the next, and then any gates.
    """

    name = "attention"

    def __init__(self, make: PartMaker, index: int, table: int) -> None:
        arch, self._rank, layer = make.arch, make.rank, make.arch.layers[index]
        assert isinstance(layer, LayerAttention)
        dim, kv_heads = layer.head_dim or arch.head_dim, layer.kv_heads or arch.kv_heads
        shares = split_heads(arch.heads, kv_heads, self._rank.group_size)
        own = self._rank.share(shares)
        group, split = arch.heads // kv_heads, _split(make, layer, kv_heads)
        if split:
            own = range(split.own_kv_heads.start * group, split.own_kv_heads.stop * group)
        self._parts = parts = layer.heads_parts
        runs = [cut for run in head_runs(own, group) for cut in cut_run(run, parts)]
        at, sources = f"{arch.names.layers}.{index}.", attention_projections(arch, index)
        self._runs = _attentions(make, layer, at, runs, table, split)
        query, *keys_and_values = sources.qkv
        pieces = []
        for run in runs:
            if layer.gated:
                pieces += [_heads(query, range(2 * h, 2 * h + 1), dim) for h in run.heads]
            else:
                pieces.append(_heads(query, run.heads, dim))
            pieces += [_heads(source, run.kv_heads, dim) for source in keys_and_values]
        if layer.gated:
            pieces += [_heads(query, range(2 * h + 1, 2 * h + 2), dim) for h in own]
        self._gated = layer.gated
        self.scratch_width = sum(len(piece.outputs) for piece in pieces)
        self.project: Linear
        if arch.norms_span_heads or split:
            self.project = gathered = _Gathered(make, at, sources, pieces)
            self.scratch_width = gathered.width
        else:
            self.project = make.product(pieces)
        self.caches = [PagedCache(run.kv_heads, dim) for run in self._runs if layer.causal]
        self.parts = [CachePart(table, run.kv_heads.start) for run in runs if layer.causal]
        # A vision tower may replace these, to give them rotations of its own.
        self.spans = [] if layer.causal else _both_ways(make, self._runs, runs)
        self.columns = tuple(head * dim for head in shares)
        out = sources.out
        self.closing = make.divided(out, None) if split else make.closing(out, self.columns)

    def __call__(
        self, step: Step, x: Tensor, caches: Sequence[KVCache], scratch: Tensor, mixed: Tensor
    ) -> None:
        self.project(Rows(step, "tokens"), x, scratch)
        self.attend(step, caches, scratch, mixed)

    def attend(
        self, step: Step, caches: Sequence[KVCache], scratch: Tensor, mixed: Tensor, part: int = 0
    ) -> None:
        """What follows `project`, for one of the layer's `heads_parts`."""
        kernels, tokens = self._rank.kernels, Rows(step, "tokens")
        own = self._rank.columns(mixed, self.columns)
        unread, out = scratch, own
        for index, run in enumerate(self._runs):
            read, written = run.qkv_width, run.heads * run.head_dim
            qkv, target = unread[:, :read], mixed if run.split else out[:, :written]
            if not self.spans:
                kernels.attend(step, qkv, run, caches[index], target)
            elif index % self._parts == part:
                cast(SpanKernels, kernels).attend_spans(step, qkv, self.spans[index], target)
            unread, out = unread[:, read:], out[:, written:]
        if self._gated:
            kernels.activate(tokens, own, "sigmoid", own, unread)


def _both_ways(
    make: PartMaker, attentions: Sequence[Attention], runs: Sequence[HeadRun]
) -> list[SpanAttention]:
    require(make.rank.kernels, SpanKernels, "an encoder")  # type: ignore[type-abstract]
    spans = [SpanAttention(attention) for attention in attentions]
    if (name := make.arch.names.distance_bias) is None:
        return spans
    bias = distance_bias(make.packer.tensor(f"{name}.weight", BUCKETS, make.arch.heads))
    return [
        replace(span, distance_bias=make.packer.keep(bias[run.heads.start : run.heads.stop]))
        for span, run in zip(spans, runs, strict=True)
    ]


def _split(make: PartMaker, layer: LayerAttention, kv_heads: int) -> Split | None:
    """Where KV heads do not divide, shares of the spans keep the ranks equally busy."""
    kernels, exchange = make.rank.kernels, make.rank.exchange
    if not exchange or kv_heads % exchange.size == 0 or layer.gated or make.arch.names.sinks:
        return None
    is_able = isinstance(kernels, SplitKernels) and kernels.can_split_attention(exchange)
    return Split(exchange, kv_heads) if is_able and layer.causal else None


def _heads(source: Projection, heads: range, dim: int) -> Piece:
    return Piece(source, range(heads.start * dim, heads.stop * dim))


def _attentions(
    make: PartMaker,
    layer: LayerAttention,
    at: str,
    runs: Sequence[HeadRun],
    table: int,
    split: Split | None,
) -> list[Attention]:
    """What the kernels need to know of each run."""
    arch, names, writes = make.arch, make.arch.names, layer.cache_of is None
    dim = layer.head_dim or arch.head_dim
    q_norm = k_norm = None
    if not arch.norms_span_heads:
        q_norm = make.optional_norm(at, names.q_norm, dim)
        k_norm = make.optional_norm(at, names.k_norm if writes else None, dim)
    v_norm = make.unweighted_norm(dim) if arch.value_norm and writes else None
    sinks = make.packer.vector(at + names.sinks, arch.heads) if names.sinks else None
    return [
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
            v_norm=v_norm,
            clip=arch.qkv_clip,
            query_scales=make.query_scales(layer.query_growth) if layer.query_growth else None,
            sinks=None if sinks is None else sinks[run.heads.start : run.heads.stop],
            queries_only=not writes,
            split=split,
            sees_ahead=layer.sees_ahead,
        )
        for run in runs
    ]


class _Gathered:
    """Q, K and V, computed in even shares and gathered.

    That is for a norm that spans all of Q or all of K, and for ranks that hold the same heads. In
    a group, the rank's `pieces` are copied from the whole, which lies behind them in `out`.
    """

    def __init__(
        self, make: PartMaker, at: str, sources: AttentionProjections, pieces: Sequence[Piece]
    ) -> None:
        rank, names = make.rank, make.arch.names
        self._kernels = rank.kernels
        widths = dict(zip(sources.qkv, sources.widths, strict=False))  # K and V may be one matrix
        *starts, total = accumulate(widths.values(), initial=0)
        start_of = dict(zip(widths, starts, strict=True))
        bounds = split_columns(total, rank.group_size)
        own = rank.share(bounds)
        computed = [
            Piece(source, outputs)
            for source, start in start_of.items()
            if (outputs := range(max(own.start - start, 0), min(own.stop - start, widths[source])))
        ]
        unread = set(widths) - {piece.source for piece in computed}
        make.left_to_others += [source.name for source in unread]
        self._project = ColumnLinear(rank, make.product(computed), bounds)
        self._norms = [
            (slice(*starts[i : i + 2]), make.optional_norm(at, name, sources.widths[i]))
            for i, name in enumerate((names.q_norm, names.k_norm))
            if make.arch.norms_span_heads
        ]
        self._copied = [(start_of[p.source] + p.outputs.start, len(p.outputs)) for p in pieces]
        if rank.group_size == 1:
            self._copied = []
        self._first = sum(width for _, width in self._copied)
        self.width = self._first + total

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        whole = out[:, self._first :]
        self._project(rows, x, whole)
        for columns, norm in self._norms:
            self._kernels.norm(rows, whole[:, columns], norm, whole[:, columns])
        for start, width in self._copied:
            self._kernels.norm(rows, whole[:, start : start + width], None, out[:, :width])
            out = out[:, width:]
