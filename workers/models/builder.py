"""Reads one rank's share of a checkpoint, a tensor at a time, and packs it into layers."""

import logging
import re
from dataclasses import replace
from functools import partial

import torch

from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.page_tables import CachePlace, place_layers
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.models.blocks.layers import Rank
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.blocks.packer import Packer
from lockstep.workers.models.ends import build_ends
from lockstep.workers.models.layer_inputs import LayerInput
from lockstep.workers.models.mixers import MIXERS
from lockstep.workers.models.mlp_builder import build_mlp
from lockstep.workers.models.parts import Entry, Exit, Layer, Parts

logger = logging.getLogger(__name__)

# A quantized checkpoint may say how to round activations and the KV cache. Ours stay wider.
UNUSED_SCALES = (
    r".*[._]((?:input|input_global|output|activation|prob|q|k|v|kv)_(?:scale|zero_point)|[kv]_bias)"
)
# No part of a quantized model reads these. The config has the shapes already.
UNREAD_IF_QUANTIZED = rf"{UNUSED_SCALES}|.*\.weight_shape"


class Builder:
    """Builds one rank's `Parts`, once."""

    def __init__(
        self, model: ResolvedModel, architecture: Architecture, checkpoint: Checkpoint, rank: Rank
    ) -> None:
        self._arch = architecture
        self._names = architecture.names
        self._checkpoint = checkpoint
        packer = Packer(checkpoint, rank.kernels, getattr(torch, model.dtype), architecture)
        self.make = PartMaker(model, architecture, packer, rank)

    def build(self, own_layers: range, page_tables: int) -> Parts:
        """A stage of a whole model."""
        is_first, is_last = own_layers.start == 0, own_layers.stop == len(self._arch.layers)
        # The largest tensors go first: each is held twice while it is packed.
        entry, exit_ = build_ends(self.make, self._checkpoint, is_first, is_last)
        parts = self.build_between(entry, exit_, own_layers, page_tables)
        if is_first and self.make.rank.index == 0:
            self._report_unused_scales()
        return parts

    def build_between(
        self, entry: Entry | None, exit_: Exit | None, own_layers: range, page_tables: int
    ) -> Parts:
        """The layers between ends that `make` has made. Any tensor still unread is then refused."""
        make, packer = self.make, self.make.packer
        places = place_layers([self._arch.layers[index] for index in own_layers], page_tables)
        layers = tuple(map(partial(build_layer, make, self._checkpoint), own_layers, places))
        first_norm = layers[0].mixer_norm or layers[0].mlp_norm
        if entry and (self._names.embedding_norm or self._arch.post_norm):
            first_norm = None
        elif self._arch.post_norm:
            before = f"{self._names.layers}.{own_layers.start - 1}.{self._names.mlp_norm}"
            first_norm = make.norm(before, self._arch.hidden_size)
        self._checkpoint.check_all_read(self._ignored(own_layers))
        targets, resident = tuple(make.targets), tuple(packer.resident)
        return Parts(entry, first_norm, layers, exit_, targets, packer.nbytes, resident)

    def _ignored(self, own_layers: range) -> str:
        """A pattern for the tensors that nobody reads, or that another stage or rank does."""
        names, count = self._names, len(self._arch.layers)
        theirs: list[str | None] = [
            f"{names.layers}.{i}" for i in range(count) if i not in own_layers
        ]
        theirs += self.make.left_to_others
        if own_layers.start > 0:
            theirs += [names.embedding, names.project_in, names.positions]
            theirs += [names.token_types, names.embedding_norm]
        if own_layers.stop < count:
            theirs += [names.final_norm, names.project_out, names.head]
            theirs += self._arch.pooling.pooler.modules if self._arch.pooling else ()
        patterns = [names.ignored, *(rf"{re.escape(name)}\..*" for name in theirs if name)]
        if self._arch.integers or self._arch.minifloats:
            patterns.append(UNREAD_IF_QUANTIZED)
        return "|".join(patterns)

    def _report_unused_scales(self) -> None:
        unread = self._checkpoint.unread(UNUSED_SCALES)
        if kinds := sorted({re.sub(UNUSED_SCALES, r"\1", name) for name in unread}):
            logger.info(
                "The checkpoint's scales for activations or the KV cache are not used (%s): "
                "neither is rounded to the checkpoint's types here",
                ", ".join(kinds),
            )


def build_layer(make: PartMaker, checkpoint: Checkpoint, index: int, place: CachePlace) -> Layer:
    """One rank's share of a layer."""
    arch, names = make.arch, make.arch.names
    at, hidden = f"{names.layers}.{index}.", arch.hidden_size
    mixer, has_mlp = arch.layers[index], index not in arch.without_mlp
    norm, inputs = make.optional_norm, arch.layer_inputs
    is_normed = index == 0 and names.embedding_norm and not arch.post_norm
    layer = Layer(
        index=index,
        shelf=place.shelf,
        mixer_norm=norm(at, names.mixer_norm, hidden) if mixer and not is_normed else None,
        mixer=MIXERS[type(mixer)](make, index, place.table) if mixer else None,
        mixer_out_norm=norm(at, names.mixer_out_norm, hidden),
        mlp_norm=norm(at, names.mlp_norm, hidden) if has_mlp else None,
        mlp=build_mlp(make, checkpoint, index) if has_mlp else None,
        mlp_out_norm=norm(at, names.mlp_out_norm, hidden),
        own_input=LayerInput(make, inputs, index) if inputs else None,
    )
    return _scaled(checkpoint, layer, at + names.layer_scale) if names.layer_scale else layer


def _scaled(checkpoint: Checkpoint, layer: Layer, name: str) -> Layer:
    scale = checkpoint.read(name, (1,), (slice(None),), torch.float32).item()
    last_norm = layer.own_input.out_norm if layer.own_input else layer.mlp_out_norm
    assert last_norm
    last_norm.weight.mul_(scale)
    return replace(layer, scale=scale)
