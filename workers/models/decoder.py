"""The one decoder. Its forward pass is kernel calls alone, so a back end can replay it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.interface import Attention, Exchange, Kernels, KVCache, Norm, Rows, Step
from lockstep.protos.model import ResolvedModel
from lockstep.workers.loading.checkpoint import open_checkpoint
from lockstep.workers.models.architecture import Architecture
from lockstep.workers.models.builder import Builder
from lockstep.workers.models.families import describe
from lockstep.workers.models.layers import Layer, Parts, Rank


def load_decoder(
    model: ResolvedModel, kernels: Kernels, step: Step, exchange: Exchange | None = None
) -> "Decoder":
    """Load this rank's share of a model, fetching its files if this host lacks them."""
    architecture = describe(model.hf_config)
    rank = Rank(kernels, exchange if exchange and exchange.size > 1 else None)
    checkpoint = open_checkpoint(model.config, architecture.names.prefixes)
    return Decoder(architecture, Builder(model, architecture, checkpoint, rank).build(), rank, step)


@dataclass(frozen=True)
class Activations:
    """The buffers for one kind of row: every token of the step, or only its logit rows."""

    rows: Rows
    residual: Tensor  # [rows, hidden]
    normed: Tensor  # [rows, hidden]; the residual itself in a post-norm model
    update: Tensor  # [rows, hidden], about to be added to the residual
    heads: Tensor  # [rows, heads * head_dim]
    inner: Tensor  # [rows, mlp]
    narrow: Tensor | None  # [rows, embedding], where that differs from hidden


class Decoder:
    """One rank's share of a model, bound to the step descriptor that its kernels read."""

    def __init__(self, architecture: Architecture, parts: Parts, rank: Rank, step: Step) -> None:
        self._arch = architecture
        self._parts = parts
        self._rank = rank
        self._kernels = kernels = rank.kernels
        self._step = step
        limits = step.limits
        self._tokens = self._new_activations(Rows(step, "tokens"), limits.max_tokens)
        self._wanted = self._new_activations(Rows(step, "logits"), limits.max_logit_rows)
        self._qkv = kernels.buffer(limits.max_tokens, parts.layers[0].attention.qkv_width)
        # [logit rows, vocab], whole on every rank.
        self.logits = kernels.buffer(limits.max_logit_rows, architecture.vocab_size, torch.float32)
        self.weight_bytes = parts.weight_bytes

    def kv_page_bytes(self, dtype: torch.dtype) -> int:
        """What one page costs this rank, over all layers."""
        values = sum(2 * run.kv_heads * run.head_dim for run in self._runs())
        return values * self._step.limits.page_size * dtype.itemsize

    def new_caches(self, num_pages: int, dtype: torch.dtype) -> list[KVCache]:
        """The caches that `forward` takes. A layer has several where heads divide unevenly."""
        page_size = self._step.limits.page_size
        return [
            self._kernels.new_kv_cache(num_pages, page_size, run.kv_heads, run.head_dim, dtype)
            for run in self._runs()
        ]

    def forward(self, caches: Sequence[KVCache]) -> None:
        """Run the step: write its tokens' K and V to `caches`, and fill `logits`."""
        layers, x = self._parts.layers, self._tokens
        each = len(layers[0].attention.runs)
        self._embed(x)
        self._kernels.norm(x.rows, x.residual, self._norm_before(0), x.normed)
        for i, layer in enumerate(layers):
            own_caches = caches[i * each : (i + 1) * each]
            layer.attention(self._step, x.normed, own_caches, self._qkv, x.heads)
            if i == len(layers) - 1:
                # All K and V are written, so from here on only the rows that give logits matter.
                x = self._select_wanted(layer)
            layer.attention_out(x.rows, x.heads, x.update)
            self._add(x, layer.attention_out_norm, then=self._norm_within(layer))
            layer.mlp(x.rows, x.normed, x.inner, x.update)
            self._add(x, layer.mlp_out_norm, then=self._norm_before(i + 1))
        self._unembed(x)

    def _embed(self, x: Activations) -> None:
        parts = self._parts
        if parts.project_in and x.narrow is not None:
            parts.embedding(x.rows, x.narrow)
            parts.project_in(x.rows, x.narrow, x.residual)
        else:
            parts.embedding(x.rows, x.residual)
        if parts.positions is not None:
            self._kernels.add_positions(self._step, parts.positions, x.residual)

    def _add(self, x: Activations, update_norm: Norm | None, then: Norm | None) -> None:
        """`residual += update_norm(update); normed = then(residual)`."""
        if update_norm:
            self._kernels.norm(x.rows, x.update, update_norm, x.update)
        self._kernels.norm(x.rows, x.update, then, x.normed, x.residual)

    def _norm_within(self, layer: Layer) -> Norm:
        """The norm between a layer's attention and its MLP."""
        return layer.attention_norm if self._arch.post_norm else layer.mlp_norm

    def _norm_before(self, index: int) -> Norm | None:
        """The norm ahead of a layer, or of the head after the last."""
        layers = self._parts.layers
        if self._arch.post_norm:
            return layers[index - 1].mlp_norm if index else None
        return layers[index].attention_norm if index < len(layers) else self._parts.final_norm

    def _select_wanted(self, layer: Layer) -> Activations:
        heads = (
            self._rank.columns(x.heads, layer.attention.outputs)
            for x in (self._tokens, self._wanted)
        )
        self._kernels.select_logit_rows(self._step, *heads)
        self._kernels.select_logit_rows(self._step, self._tokens.residual, self._wanted.residual)
        return self._wanted

    def _unembed(self, x: Activations) -> None:
        parts = self._parts
        if parts.project_out and x.narrow is not None:
            parts.project_out(x.rows, x.normed, x.narrow)
            parts.head(x.rows, x.narrow, self.logits)
        else:
            parts.head(x.rows, x.normed, self.logits)
        if self._arch.logit_softcap:
            self._kernels.softcap(x.rows, self.logits, self._arch.logit_softcap)

    def _runs(self) -> list[Attention]:
        return [run for layer in self._parts.layers for run in layer.attention.runs]

    def _new_activations(self, rows: Rows, capacity: int) -> Activations:
        arch, buffer = self._arch, self._kernels.buffer
        residual = buffer(capacity, arch.hidden_size)
        return Activations(
            rows=rows,
            residual=residual,
            normed=residual if arch.post_norm else buffer(capacity, arch.hidden_size),
            update=buffer(capacity, arch.hidden_size),
            heads=buffer(capacity, arch.heads * arch.head_dim),
            inner=buffer(capacity, arch.mlp_size),
            narrow=buffer(capacity, arch.embedding_size) if self._parts.project_in else None,
        )
