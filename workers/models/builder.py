"""Reads one rank's share of a checkpoint, a tensor at a time, and packs it into layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from lockstep.kernels.interface import Activation, Attention, Norm, Quantization, Rotary, Weight
from lockstep.protos.model import ResolvedModel
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.models.architecture import Architecture, LayerAttention
from lockstep.workers.models.layers import (
    ColumnLinear,
    Embedding,
    Layer,
    Linear,
    Mlp,
    Parts,
    Rank,
    RowLinear,
    SelfAttention,
)
from lockstep.workers.models.rope import Rope
from lockstep.workers.models.rotary import rotary_tables
from lockstep.workers.models.shares import Bounds, head_runs, split_columns, split_heads


@dataclass(frozen=True)
class Projection:
    """A linear module in the checkpoint, or the rows from `first` on of a fused one."""

    name: str
    outputs: int  # of the whole module
    inputs: int
    has_bias: bool = False
    transposed: bool = False
    first: int = 0


class Builder:
    """Builds one rank's `Parts`, once."""

    def __init__(
        self, model: ResolvedModel, architecture: Architecture, checkpoint: Checkpoint, rank: Rank
    ) -> None:
        self._arch = architecture
        self._names = architecture.names
        self._checkpoint = checkpoint
        self._rank = rank
        self._dtype: torch.dtype = getattr(torch, model.dtype)
        self._quantization = model.config.quantization
        self._max_model_len = model.max_model_len
        self._heads = split_heads(architecture.heads, architecture.kv_heads, rank.group_size)
        self._rotaries: dict[Rope, Rotary] = {}
        self._weight_bytes = 0
        # Every layer's Q, K and V are joined here. The allocator would keep freed temporaries.
        self._joined = torch.empty(0, dtype=self._dtype)

    def build(self) -> Parts:
        arch, names = self._arch, self._names
        # The largest tensors go first: each is held twice while it is packed.
        embedding, head = self._embedding_and_head()
        parts = Parts(
            embedding=embedding,
            project_in=self._plain_linear(names.project_in, arch.hidden_size, arch.embedding_size),
            positions=self._positions(),
            layers=tuple(self._layer(i, attention) for i, attention in enumerate(arch.layers)),
            final_norm=self._optional_norm("", names.final_norm, arch.hidden_size),
            project_out=self._plain_linear(
                names.project_out, arch.embedding_size, arch.hidden_size
            ),
            head=head,
            weight_bytes=self._weight_bytes,
        )
        self._checkpoint.check_all_read(names.ignored)
        return parts

    def _embedding_and_head(self) -> tuple[Embedding, Linear]:
        arch, names = self._arch, self._names
        vocab = split_columns(arch.vocab_size, self._rank.group_size)
        own = self._rank.share(vocab)

        def read(name: str) -> Tensor:
            return self._matrix(Projection(name, arch.vocab_size, arch.embedding_size), own)

        sources = [names.embedding, names.head]
        if arch.tied_head:
            # Either or both may be saved. As in `transformers`, two that differ stay apart.
            sources = [n for n in sources if self._checkpoint.stores(f"{n}.weight")] or sources[:1]
            if len(sources) == 2 and torch.equal(*map(read, sources)):
                del sources[1]
        # Four bits cost far more accuracy here than anywhere else.
        width: Quantization | None = "int8" if self._quantization else None
        tables = [self._pack(read(name), quantization=width) for name in sources]
        return (
            Embedding(self._rank, tables[0], own.start, arch.embedding_scale),
            ColumnLinear(self._rank, tables[-1], vocab),
        )

    def _positions(self) -> Weight | None:
        arch = self._arch
        if self._names.positions is None:
            return None
        rows = arch.position_offset + arch.max_positions
        used = range(arch.position_offset, arch.position_offset + self._max_model_len)
        table = Projection(self._names.positions, rows, arch.hidden_size)
        return self._pack(self._matrix(table, used), quantization=None)

    def _layer(self, index: int, attention: LayerAttention) -> Layer:
        arch, names = self._arch, self._names
        at, hidden = f"{names.layers}.{index}.", arch.hidden_size
        heads = tuple(head * arch.head_dim for head in self._heads)
        return Layer(
            attention_norm=self._norm(at + names.attention_norm, hidden),
            attention=self._self_attention(at, attention, heads),
            attention_out=self._closing(at + names.attention_out, heads, arch.attention_out_bias),
            attention_out_norm=self._optional_norm(at, names.attention_out_norm, hidden),
            mlp_norm=self._norm(at + names.mlp_norm, hidden),
            mlp=self._mlp(at),
            mlp_out_norm=self._optional_norm(at, names.mlp_out_norm, hidden),
        )

    def _self_attention(self, at: str, layer: LayerAttention, outputs: Bounds) -> SelfAttention:
        arch, dim = self._arch, self._arch.head_dim
        widths = (arch.heads * dim, arch.kv_heads * dim, arch.kv_heads * dim)
        q, k, v = self._opening(at, self._names.qkv, widths, arch.qkv_bias)
        runs = head_runs(self._rank.share(self._heads), arch.heads // arch.kv_heads)
        pieces = [
            (projection, range(heads.start * dim, heads.stop * dim))
            for run in runs
            for projection, heads in ((q, run.heads), (k, run.kv_heads), (v, run.kv_heads))
        ]
        biases = [bias for piece in pieces if (bias := self._bias(*piece)) is not None]
        qkv = self._pack(
            torch.cat([self._matrix(*piece) for piece in pieces], out=self._joined),
            torch.cat(biases) if biases else None,
            quantization=self._quantization,
        )
        q_norm = self._optional_norm(at, self._names.q_norm, dim)
        k_norm = self._optional_norm(at, self._names.k_norm, dim)
        attentions = tuple(
            Attention(
                heads=len(run.heads),
                kv_heads=len(run.kv_heads),
                head_dim=dim,
                scale=layer.scale,
                window=layer.window,
                softcap=arch.attention_softcap,
                rotary=self._rotary(layer.rope) if layer.rope else None,
                q_norm=q_norm,
                k_norm=k_norm,
            )
            for run in runs
        )
        return SelfAttention(self._rank, qkv, attentions, outputs)

    def _mlp(self, at: str) -> Mlp:
        arch = self._arch
        inner = split_columns(arch.mlp_size, self._rank.group_size)
        own = self._rank.share(inner)
        widths = (arch.mlp_size,) * (2 if arch.gated_mlp else 1)
        *gate, up = self._opening(at, self._names.mlp_in, widths, arch.mlp_bias)
        weight = self._pack(
            self._matrix(up, own),
            self._bias(up, own),
            activation=arch.activation,
            gate=self._matrix(gate[0], own) if gate else None,
            quantization=self._quantization,
        )
        down = self._closing(at + self._names.mlp_out, inner, arch.mlp_bias)
        return Mlp(self._rank, weight, inner, down)

    def _opening(
        self, at: str, names: Sequence[str], widths: Sequence[int], has_bias: bool
    ) -> list[Projection]:
        """The projections that read the residual stream, stored apart or fused under one name."""
        hidden, transposed = self._arch.hidden_size, self._names.transposed
        if len(names) == len(widths):
            return [
                Projection(at + name, width, hidden, has_bias, transposed)
                for name, width in zip(names, widths, strict=True)
            ]
        return [
            Projection(at + names[0], sum(widths), hidden, has_bias, transposed, first)
            for first in accumulate(widths[:-1], initial=0)
        ]

    def _closing(self, name: str, inputs: Bounds, has_bias: bool) -> Linear:
        """The projection back to the residual stream, from columns that the ranks divide."""
        hidden, rank = self._arch.hidden_size, self._rank
        projection = Projection(name, hidden, inputs[-1], has_bias, self._names.transposed)
        if rank.kernels.fixed_order:
            return self._column_linear(projection, inputs)
        bias = self._bias(projection, range(hidden))
        weight = self._pack(
            self._matrix(projection, range(hidden), rank.share(inputs)),
            bias if rank.index == 0 else None,
            quantization=self._quantization,
        )
        return RowLinear(rank, weight, inputs)

    def _plain_linear(self, name: str | None, outputs: int, inputs: int) -> Linear | None:
        return self._column_linear(Projection(name, outputs, inputs), None) if name else None

    def _column_linear(self, projection: Projection, inputs: Bounds | None) -> Linear:
        outputs = split_columns(projection.outputs, self._rank.group_size)
        own = self._rank.share(outputs)
        matrix, bias = self._matrix(projection, own), self._bias(projection, own)
        weight = self._pack(matrix, bias, quantization=self._quantization)
        return ColumnLinear(self._rank, weight, outputs, inputs)

    def _matrix(self, source: Projection, outputs: range, inputs: range | None = None) -> Tensor:
        """Some of a weight, as [outputs, inputs]."""
        rows = slice(source.first + outputs.start, source.first + outputs.stop)
        columns = slice(inputs.start, inputs.stop) if inputs else slice(None)
        name, shape = f"{source.name}.weight", (source.outputs, source.inputs)
        if source.transposed:
            return self._checkpoint.read(name, shape[::-1], (columns, rows), self._dtype).T
        return self._checkpoint.read(name, shape, (rows, columns), self._dtype)

    def _bias(self, source: Projection, outputs: range) -> Tensor | None:
        if not source.has_bias:
            return None
        part = slice(source.first + outputs.start, source.first + outputs.stop)
        return self._checkpoint.read(f"{source.name}.bias", (source.outputs,), (part,), self._dtype)

    def _pack(
        self,
        matrix: Tensor,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: Tensor | None = None,
        quantization: Quantization | None,
    ) -> Weight:
        weight = self._rank.kernels.pack(
            matrix, bias, activation=activation, gate=gate, quantization=quantization
        )
        self._weight_bytes += weight.nbytes
        return weight

    def _optional_norm(self, at: str, name: str | None, width: int) -> Norm | None:
        return self._norm(at + name, width) if name else None

    def _norm(self, name: str, width: int) -> Norm:
        arch = self._arch
        weight = self._vector(f"{name}.weight", width).add_(arch.norm_offset)
        bias = self._vector(f"{name}.bias", width) if arch.norm == "layer" else None
        return Norm(arch.norm, weight, bias, arch.norm_eps)

    def _vector(self, name: str, width: int) -> Tensor:
        vector = self._checkpoint.read(name, (width,), (slice(None),), torch.float32)
        self._weight_bytes += vector.nbytes
        return vector.to(self._rank.kernels.device, copy=True)

    def _rotary(self, rope: Rope) -> Rotary:
        if rope not in self._rotaries:
            device = self._rank.kernels.device
            self._rotaries[rope] = rotary_tables(rope, self._max_model_len, device)
        return self._rotaries[rope]
