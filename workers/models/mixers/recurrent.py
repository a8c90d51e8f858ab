"""The gated delta net and Mamba2, which keep their past in a state slot and have no pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.kernels.interface import KVCache, Norm, Rows, Step
from lockstep.kernels.recurrence import Recurrence, RecurrentKernels, StateShape
from lockstep.workers.architectures.matrices.recurrent import recurrent_projections
from lockstep.workers.architectures.recurrent import LayerMamba2, LayerRecurrence
from lockstep.workers.architectures.shares import split_columns, split_evenly
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.blocks.packer import require
from lockstep.workers.models.mixers.interface import CachePart, Mixer

# A row of scratch is a multiple of this many values, so that every row is aligned for a matmul.
_ROW_UNIT = 16


class RecurrentMixer(Mixer):
    """This rank's groups of one layer.

    A group shares its keys, and in Mamba2 its norm, so a rank computes whole groups. Where ranks
    outnumber them, several compute one group and each hands on some of its columns.
    """

    name = "recurrent mixer"

    def __init__(self, make: PartMaker, index: int, table: int) -> None:
        layer, rank = make.arch.layers[index], make.rank
        assert isinstance(layer, LayerRecurrence)
        self._kernels = require(rank.kernels, RecurrentKernels, "a recurrent layer")  # type: ignore[type-abstract]
        total = layer.heads * layer.value_dim
        width = total // layer.groups
        if rank.group_size <= layer.groups:
            self.columns = split_evenly(total, rank.group_size, width)
        else:
            self.columns = split_columns(total, rank.group_size)
        own = rank.share(self.columns)
        groups = range(own.start // width, -(-own.stop // width))
        self._written = slice(groups.start * width, groups.stop * width)

        projections = recurrent_projections(make.arch, index, groups)
        self._opening = make.product(projections.opening)
        self._opened = sum(len(piece.outputs) for piece in projections.opening)
        # The gates are never quantized at load: they are tiny, and an error in a decay compounds.
        self._gates = make.product(projections.gates, as_stored=True) if projections.gates else None
        at = f"{make.arch.names.layers}.{index}.{layer.module}."
        self._recurrence = _read_recurrence(make, at, layer, groups, projections.channels)
        self.caches = [self._recurrence.shape]
        self.parts = [CachePart(0, groups.start)]
        self.scratch_width = -(-sum(self._recurrence.widths) // _ROW_UNIT) * _ROW_UNIT
        self.closing = make.closing(projections.closing, self.columns)

    def __call__(
        self, step: Step, x: Tensor, caches: Sequence[KVCache], scratch: Tensor, mixed: Tensor
    ) -> None:
        rows, inputs = Rows(step, "tokens"), scratch[:, : sum(self._recurrence.widths)]
        self._opening(rows, x, inputs[:, : self._opened])
        if self._gates:
            self._gates(rows, x, inputs[:, self._opened :])
        self._kernels.recur(step, inputs, self._recurrence, caches[0], mixed[:, self._written])


def _read_recurrence(
    make: PartMaker, at: str, layer: LayerRecurrence, groups: range, channels: Sequence[range]
) -> Recurrence:
    read, keep = make.packer.tensor, make.packer.keep
    each, is_mamba = layer.heads // layer.groups, isinstance(layer, LayerMamba2)
    heads = slice(groups.start * each, groups.stop * each)
    whole = StateShape(layer.groups, layer.heads, layer.key_dim, layer.value_dim, layer.taps)

    def of_channels(name: str, *shape: int) -> Tensor:
        tensor = read(f"{at}conv1d.{name}", whole.channels, *shape)
        return torch.cat([tensor[span.start : span.stop] for span in channels])

    def of_heads(name: str) -> Tensor:
        return keep(read(at + name, layer.heads)[heads])

    # The heads of a delta net share one weight. Unlike the model's other norms, it has no offset.
    weight = read(f"{at}norm.weight", layer.value_dim * (layer.heads if is_mamba else 1))
    weight = weight.view(-1, layer.value_dim).expand(layer.heads, -1)[heads].flatten()
    return Recurrence(
        rule="mamba2" if is_mamba else "delta",
        shape=whole._replace(groups=len(groups), heads=len(groups) * each),
        filters=keep(of_channels("weight", 1, layer.taps)[:, 0].T),
        filter_bias=keep(of_channels("bias")) if layer.conv_bias else None,
        log_rate=of_heads("A_log"),
        step_bias=of_heads("dt_bias"),
        step_limits=layer.step_limits,
        skip=of_heads("D") if is_mamba else None,
        norm=Norm("rms", keep(weight), None, make.arch.norm_eps),
    )
