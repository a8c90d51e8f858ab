"""The one decoder. Its forward pass is kernel calls alone, so a back end can replay it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from lockstep.kernels.interface import Exchange, Kernels, KVCache, Norm, Rows, Step
from lockstep.kernels.pictures import PictureKernels
from lockstep.kernels.recurrence import RecurrentKernels, StateShape
from lockstep.protos.errors import ConfigError, ModelError
from lockstep.protos.model import Adapter, ResolvedModel
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.page_tables import cache_owner
from lockstep.workers.architectures.shares import split_layers
from lockstep.workers.architectures.towers.layout import TowerLayout
from lockstep.workers.architectures.towers.tower import taking_pictures
from lockstep.workers.loading.adapters import reopen_adapter
from lockstep.workers.loading.checkpoint import open_checkpoint
from lockstep.workers.loading.vision import TEXT_ALONE
from lockstep.workers.models.blocks.adapters import load_adapter
from lockstep.workers.models.blocks.layers import Embedding, Rank
from lockstep.workers.models.builder import Builder
from lockstep.workers.models.ends import TokenEntry
from lockstep.workers.models.layer_inputs import LayerInputBuffers
from lockstep.workers.models.mixers.interface import CachePart, Mixer, PagedCache
from lockstep.workers.models.mlp import new_mlp_buffers
from lockstep.workers.models.parts import Activations, Exit, Layer, Parts
from lockstep.workers.models.pooling_head import PoolingHead
from lockstep.workers.models.vision.tower import VisionTower


def load_decoder(
    model: ResolvedModel,
    kernels: Kernels,
    step: Step,
    exchange: Exchange | None = None,
    *,
    stage: int = 0,
    stages: int = 1,
    tower: TowerLayout | None = None,
) -> "Decoder":
    """Load this rank's share of a model, fetching its files if this host lacks them.

    With a `tower`, the step must allow pictures, and the first stage loads that too.
    """
    architecture = describe(model.hf_config)
    architecture.check_stages(stages)
    if tower:
        tower.tower.check_stages(len(architecture.layers), stages)
        architecture = taking_pictures(architecture, tower.tower)
    rank = Rank(kernels, exchange if exchange and exchange.size > 1 else None)
    checkpoint = open_checkpoint(model.config, architecture)
    layers = range(*split_layers(len(architecture.layers), stages)[stage : stage + 2])
    parts = Builder(model, architecture, checkpoint, rank).build(layers, step.limits.page_tables)
    vision = None
    if tower and isinstance(parts.entry, TokenEntry):
        try:
            vision = VisionTower(model, tower, rank)
        except (ConfigError, ModelError) as error:
            raise type(error)(f"in the vision tower, {error}; {TEXT_ALONE}") from error
        parts = replace(parts, entry=replace(parts.entry, pictures=vision.encoded[0]))
    return Decoder(model, architecture, parts, rank, step, vision)


# A cache as (shelf, number within its layer, shape).
_CacheName = tuple[int, int, PagedCache | StateShape]


def _cache_names(layers: Sequence[Layer]) -> list[_CacheName]:
    """The caches, layer by layer. No two layers share states, so there the index is the shelf."""
    return [
        (layer.index if isinstance(shape, StateShape) else layer.shelf, number, shape)
        for layer in layers
        if layer.mixer
        for number, shape in enumerate(layer.mixer.caches)
    ]


def _homes(names: Sequence[_CacheName]) -> dict[_CacheName, _CacheName]:
    """The cache whose memory each one lies in: the widest of those that take turns in its pages."""
    widths = {x: x[-1].position_values for x in names if isinstance(x[-1], PagedCache)}
    widest = {name[:2]: name for name in sorted(widths, key=widths.__getitem__)}
    return {name: widest[name[:2]] if name in widths else name for name in names}


class FilledCache(NamedTuple):
    """A cache, and the layer that writes it."""

    layer: int
    window: int | None
    shape: PagedCache | StateShape
    part: CachePart
    cache: KVCache


class HiddenReader(Protocol):
    """Reads a model's hidden states for a draft head, through kernel calls alone."""

    depth: int  # It needs a row for every token after up to so many layers.

    def __call__(self, layers_done: int, x: Activations) -> None:
        """Take what it needs. Past `depth`, `x` may have only the logit rows."""


class SharedParts(NamedTuple):
    """What a draft head uses of the model that it drafts for."""

    architecture: Architecture
    rank: Rank
    embedding: Embedding
    exit: Exit


class Decoder:
    """One rank's share of a model, bound to the step descriptor that its kernels read."""

    def __init__(
        self,
        model: ResolvedModel,
        architecture: Architecture,
        parts: Parts,
        rank: Rank,
        step: Step,
        tower: VisionTower | None = None,
    ) -> None:
        self._model = model
        self._arch = architecture
        self._parts = parts
        self._rank = rank
        self._kernels = kernels = rank.kernels
        self._step = step
        self._mixers = [layer.mixer for layer in parts.layers if layer.mixer]
        limits = step.limits
        self._tokens = self._new_activations(Rows(step, "tokens"), limits.max_tokens)
        self._wanted = self._new_activations(Rows(step, "logits"), limits.max_logit_rows)
        self._scratch = self._buffers(limits.max_tokens, lambda mixer: mixer.scratch_width)
        self._cache_names = _cache_names(parts.layers)
        self._homes = _homes(self._cache_names)
        # [logit rows, vocab], whole on every rank. A model that pools leaves its results there.
        self.logits = kernels.buffer(limits.max_logit_rows, architecture.output_size, torch.float32)
        self.pools = (pooling := architecture.pooling) is not None
        self._pools_every_row = pooling is not None and not pooling.pooler.reads_one_row
        if parts.exit and isinstance(parts.exit.head, PoolingHead):
            parts.exit.head.reserve(limits.max_logit_rows)
        self.weight_bytes = parts.weight_bytes
        self.token_ids = parts.exit.token_ids if parts.exit else ()
        self.tower = tower
        self.reader: HiddenReader | None = None  # A draft head sets it, before any recording.
        # What a pipeline stage reads from the one before, and leaves for the next. The next adds
        # them itself, in the call that a lone rank makes, since a fused add may round differently.
        self.handover = (self._tokens.residual, self._tokens.update)
        if not parts.entry:
            for buffer in self.handover:
                buffer.zero_()  # a back end may rehearse before any has arrived

    def shared_parts(self) -> SharedParts:
        """Only a model in one stage has them all."""
        entry, exit_ = self._parts.entry, self._parts.exit
        assert entry and exit_
        return SharedParts(self._arch, self._rank, entry.embedding, exit_)

    def kv_page_bytes(self, dtype: torch.dtype, *, of_one_table: bool = False) -> int:
        """What one page costs this rank: over all layers, or over those of one page table."""
        owners = [x for x in self._parts.layers if cache_owner(self._arch.layers[x.index]) is None]
        names = set(self._homes.values()) if of_one_table else _cache_names(owners)
        paged = [shape for _, _, shape in names if not isinstance(shape, StateShape)]
        values = sum(shape.position_values for shape in paged)
        return values * self._step.limits.page_size * dtype.itemsize

    @property
    def state_slot_bytes(self) -> int:
        """What one state slot costs this rank, over all of its recurrent layers."""
        return sum(x.slot_bytes for _, _, x in self._cache_names if isinstance(x, StateShape))

    def new_caches(self, num_pages: int, dtype: torch.dtype, state_slots: int = 0) -> list[KVCache]:
        """The caches that `forward` takes, layer by layer, with so many pages for all tables."""
        names, size = self._cache_names, self._step.limits.page_size

        def new(shape: PagedCache | StateShape) -> KVCache:
            if isinstance(shape, StateShape):
                assert isinstance(self._kernels, RecurrentKernels)
                return self._kernels.new_states(state_slots, shape)
            kv_heads, head_dim, latent = shape
            return self._kernels.new_kv_cache(num_pages, size, kv_heads, head_dim, dtype, latent)

        caches = {name: new(name[-1]) for name in dict.fromkeys(self._homes.values())}
        for name, home in self._homes.items():
            if name != home and isinstance(shape := name[-1], PagedCache):
                heads = shape.kv_heads, shape.head_dim
                caches[name] = self._kernels.narrow_kv_cache(caches[home], *heads)
        return [caches[name] for name in names]

    def filled_caches(self, caches: Sequence[KVCache]) -> list[FilledCache]:
        """What `new_caches` gave, without the mentions by layers that only read another's."""
        filled, unused = [], iter(caches)
        for layer in self._parts.layers:
            if (mixer := layer.mixer) and (described := self._arch.layers[layer.index]):
                for shape, part, cache in zip(mixer.caches, mixer.parts, unused, strict=False):
                    if cache_owner(described) is None:
                        filled.append(
                            FilledCache(layer.index, described.window, shape, part, cache)
                        )
        return filled

    def resident_tensors(self) -> list[Tensor]:
        """Where all that it has loaded lies, but for adapters. Call it after a forward pass."""
        return [
            tensor
            for part in (*self._parts.resident, *(self.tower.resident if self.tower else ()))
            for tensor in ([part] if isinstance(part, Tensor) else self._kernels.memory_of(part))
        ]

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Fill a LoRA slot between steps, or raise `ModelError` and leave it unusable."""
        load_adapter(self._parts.adapter_targets, slot, reopen_adapter(adapter, self._model))

    def forward(
        self, caches: Sequence[KVCache], watch: Callable[[str, Tensor], None] = lambda *_: None
    ) -> None:
        """Run the step: write its tokens to `caches`, and fill `logits` or `handover`.

        Outside a recording, `watch` can look at each part's output, which is whole on every rank.
        """
        parts, x, unused = self._parts, self._tokens, iter(caches)
        first_input, reader = self._enter(x, watch), self.reader
        deepstack = self.tower.encoded[1:] if self.tower else ()
        if reader:
            reader(0, x)
        for i, layer in enumerate(parts.layers):
            if mixer := layer.mixer:
                own_caches, width = [next(unused) for _ in mixer.caches], mixer.columns[-1]
                scratch = self._scratch[mixer.scratch_width]
                mixer(
                    self._step, x.normed if i else first_input, own_caches, scratch, x.mixed[width]
                )
                needs_every_row = (
                    self._pools_every_row or (reader and reader.depth > i) or deepstack[i:]
                )
                if mixer is self._mixers[-1] and parts.exit and not needs_every_row:
                    # All caches are written, so from here on only the rows that give logits matter.
                    x = self._select_wanted(width, layer)
                mixer.closing(x.rows, x.mixed[width], x.update)
                self._finish_update(x, layer.mixer_out_norm)
                watch(f"the {mixer.name} of layer {layer.index}", x.update)
            if mixer and layer.mlp:
                self._add(x, then=self._norm_within(layer))
            if layer.mlp:
                layer.mlp(x.rows, x.normed, x.mlp, x.update)
                self._finish_update(x, layer.mlp_out_norm)
                watch(f"the MLP of layer {layer.index}", x.update)
            if layer.own_input and x.layer_inputs:
                self._add(x, then=None)
                layer.own_input(x.rows, x.normed, x.layer_inputs, x.update)
            self._scale(x.rows, x.residual, layer.scale)
            if i < len(deepstack):
                kernels = cast(PictureKernels, self._kernels)
                kernels.place_pictures(self._step, deepstack[i], x.residual, add=True)
            if parts.exit or layer is not parts.layers[-1]:
                self._add(x, then=self._norm_before(i + 1))
            if reader:
                reader(i + 1, x)
        if parts.exit and self._pools_every_row:
            parts.exit.head(self._wanted.rows, x.normed, self.logits)
        elif parts.exit:
            if x is self._tokens:
                self._kernels.select_logit_rows(self._step, x.normed, self._wanted.normed)
            self._unembed(self._wanted, parts.exit)
            watch("the head", self.logits)

    def _enter(self, x: Activations, watch: Callable[[str, Tensor], None]) -> Tensor:
        """Fill the residual stream, and return what the first mixer reads."""
        if self._parts.entry is None:
            self._add(x, then=self._parts.first_norm)
            return x.normed
        first_input = self._parts.entry(x, self._parts.first_norm)
        watch("the embedding", first_input)
        return first_input

    def _finish_update(self, x: Activations, norm: Norm | None) -> None:
        if norm:
            self._kernels.norm(x.rows, x.update, norm, x.update)
        self._scale(x.rows, x.update, self._arch.update_scale)

    def _scale(self, rows: Rows, buffer: Tensor, factor: float) -> None:
        if factor != 1:
            self._kernels.scale(rows, buffer, factor)

    def _add(self, x: Activations, then: Norm | None) -> None:
        """`residual += update; normed = then(residual)`."""
        self._kernels.norm(x.rows, x.update, then, x.normed, x.residual)

    def _norm_within(self, layer: Layer) -> Norm | None:
        """The norm between a layer's mixer and its MLP."""
        return layer.mixer_norm if self._arch.post_norm else layer.mlp_norm

    def _norm_before(self, index: int) -> Norm | None:
        """The norm ahead of a layer but the first, or of the head after the last."""
        layers = self._parts.layers
        if self._arch.post_norm:
            return layers[index - 1].mlp_norm
        if index < len(layers):
            return layers[index].mixer_norm or layers[index].mlp_norm
        return self._parts.exit.final_norm if self._parts.exit else None

    def _select_wanted(self, width: int, layer: Layer) -> Activations:
        both = (x.mixed[width] for x in (self._tokens, self._wanted))
        self._kernels.select_logit_rows(self._step, *both)
        self._kernels.select_logit_rows(self._step, self._tokens.residual, self._wanted.residual)
        if layer.own_input:
            inputs = (x.layer_inputs for x in (self._tokens, self._wanted))
            vectors = (own.vectors[:, layer.own_input.columns] for own in inputs if own)
            self._kernels.select_logit_rows(self._step, *vectors)
        return self._wanted

    def _unembed(self, x: Activations, parts: Exit) -> None:
        if parts.project_out and x.narrow is not None:
            parts.project_out(x.rows, x.normed, x.narrow)
            parts.head(x.rows, x.narrow, self.logits)
        else:
            parts.head(x.rows, x.normed, self.logits)
        self._scale(x.rows, self.logits, self._arch.logit_scale)
        if self._arch.logit_softcap:
            self._kernels.softcap(x.rows, self.logits, self._arch.logit_softcap)

    def _buffers(self, capacity: int, width_of: Callable[[Mixer], int]) -> dict[int, Tensor]:
        """A buffer of each width that a mixer declares. The layers take turns in them."""
        widths = set(map(width_of, self._mixers))
        return {width: self._kernels.buffer(capacity, width) for width in widths}

    def _new_activations(self, rows: Rows, capacity: int) -> Activations:
        arch, buffer = self._arch, self._kernels.buffer
        residual = buffer(capacity, arch.hidden_size)
        layer_inputs = None
        if arch.layer_inputs:
            size, count = arch.layer_inputs.size, len(arch.layers)
            widths = (count * size, count * size, size)
            layer_inputs = LayerInputBuffers(*(buffer(capacity, width) for width in widths))
        return Activations(
            rows=rows,
            residual=residual,
            normed=residual if arch.post_norm else buffer(capacity, arch.hidden_size),
            update=buffer(capacity, arch.hidden_size),
            mixed=self._buffers(capacity, lambda mixer: mixer.columns[-1]),
            mlp=new_mlp_buffers((x.mlp for x in self._parts.layers if x.mlp), residual),
            narrow=buffer(capacity, arch.embedding_size) if arch.names.project_in else None,
            layer_inputs=layer_inputs,
        )
