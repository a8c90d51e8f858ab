"""One rank's share of a vision tower, which encodes a picture a few passes at a time.

Its layers are the decoder's kind. Their kernels are called at once and not recorded, since each
pass has other rows of the buffers, and is long beside the time that its calls take.
"""

import math
import re
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.inputs import StepInputs, StepLimits
from lockstep.kernels.interface import Norm, Rows, Step
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.page_tables import CachePlace
from lockstep.workers.architectures.projections import Indices
from lockstep.workers.architectures.towers.layout import Encoding, Pass, TowerLayout
from lockstep.workers.loading.checkpoint import open_checkpoint
from lockstep.workers.loading.vision import pixel_scaling
from lockstep.workers.models.blocks.layers import Rank
from lockstep.workers.models.blocks.packer import Packer
from lockstep.workers.models.builder import UNREAD_IF_QUANTIZED, build_layer
from lockstep.workers.models.mixers.attention import SelfAttention
from lockstep.workers.models.mlp import new_mlp_buffers
from lockstep.workers.models.vision.maker import TowerMaker
from lockstep.workers.models.vision.merger import PatchMerger
from lockstep.workers.models.vision.patches import PatchEmbedding, PatchGrid, PatchRotation


@dataclass(frozen=True)
class _Job:
    """The picture in a track."""

    grid: PatchGrid
    pixels: NDArray[np.uint8]  # [height, width, 3]
    slots: Tensor  # for its tokens, in the tower's order
    passes: list[Pass]


@dataclass
class _Track:
    """What lasts from pass to pass, with a row for each patch."""

    residual: Tensor
    qkv: Tensor
    mixed: Tensor
    job: _Job | None = None


class _Spans:
    """A step descriptor whose rows are cut into whole sequences."""

    def __init__(self, rank: Rank, rows: int, spans: int) -> None:
        self._step = rank.kernels.new_step(StepLimits(rows, spans, spans, 1, page_size=rows))
        self._starts: Indices = np.zeros(1, np.int32)

    def cut_at(self, starts: Indices) -> Step:
        if not np.array_equal(starts, self._starts):
            self._starts = cuts = starts.astype(np.int32)
            ids, pages = np.zeros(cuts[-1], np.int32), np.zeros((len(cuts) - 1, 1), np.int32)
            self._step.load(StepInputs(ids, cuts, np.diff(cuts), pages, logit_rows=cuts[:-1]))
        return self._step


class VisionTower:
    """Every rank of a stage makes the same calls, and ends with all of each encoded picture."""

    def __init__(self, model: ResolvedModel, layout: TowerLayout, rank: Rank) -> None:
        assert model.vision
        self._layout, self._tower, self._kernels = layout, layout.tower, rank.kernels
        tower, blocks, buffer = layout.tower, layout.tower.blocks, rank.kernels.buffer
        checkpoint = open_checkpoint(model.config, blocks)
        packer = Packer(checkpoint, rank.kernels, getattr(torch, model.dtype), blocks)
        self._rotation = None
        if blocks.attention_layers[0].rope:
            self._rotation = PatchRotation(layout, packer, rank.kernels.device)
        rotary = self._rotation.rotary if self._rotation else None
        make = TowerMaker(model, layout, checkpoint, packer, rank, rotary)
        scaling = pixel_scaling(model.vision.settings, tower.patches)
        self._embedding = PatchEmbedding(layout, packer, rank, scaling)
        depth = len(blocks.layers)
        self._layers = [build_layer(make, checkpoint, i, CachePlace(0, 0)) for i in range(depth)]
        self._mixers = [x.mixer for x in self._layers if isinstance(x.mixer, SelfAttention)]
        for mixer in self._mixers:
            mixer.spans = [replace(spans, rotates_by_row=True) for spans in mixer.spans]
        # The layers after which they read, in the order of their columns in `encoded`.
        self._mergers = [
            (after, PatchMerger(make, layout, merger))
            for after, merger in ((depth - 1, tower.merger), *tower.deepstack)
        ]
        others = rf"(?!({'|'.join(map(re.escape, tower.modules))})\.).*"
        checkpoint.check_all_read(f"{others}|{blocks.names.ignored}|{UNREAD_IF_QUANTIZED}")
        self.resident = tuple(packer.resident)

        rows, unit, hidden = layout.pass_rows, tower.token_patches, blocks.hidden_size
        self._normed, self._update = buffer(rows, hidden), buffer(rows, hidden)
        self._mlp = new_mlp_buffers((x.mlp for x in self._layers if x.mlp), self._update)
        qkv, mixed = self._mixers[0].scratch_width, self._mixers[0].columns[-1]
        self._tracks = [
            _Track(buffer(n * unit, hidden), buffer(n * unit, qkv), buffer(n * unit, mixed))
            for n in layout.tracks
        ]
        self._rows = _Spans(rank, rows, rows // unit)
        windows = layout.max_tokens if tower.window else 1
        self._spans = _Spans(rank, layout.max_tokens * unit, windows)
        # A slot has what replaces a token's embedding, then what each first layer's output gains.
        self.encoded = torch.split(buffer(layout.slots, layout.slot_width), tower.width, 1)

    def encode(self, work: Encoding) -> None:
        """Run some passes. The last ones leave the picture in its slots of `encoded`."""
        rows, columns = self._tower.grid(work.height, work.width)
        track = self._tracks[self._layout.track_of(rows * columns)]
        if work.first == 0:
            grid = PatchGrid(self._tower, rows, columns)
            pixels = np.frombuffer(work.pixels, np.uint8).reshape(work.height, work.width, 3)
            slots = torch.from_numpy(work.slots[grid.tokens]).to(self._kernels.device, torch.int64)
            track.job = _Job(grid, pixels, slots, self._layout.passes(rows * columns))
        job = track.job
        assert job is not None
        for layer, own, heads_part, _ in job.passes[work.first : work.stop]:
            if own is None:
                self._attend(track, job.grid, layer, heads_part)
            else:
                self._advance(track, job, layer, own)
        if work.stop == len(job.passes):
            track.job = None

    def rehearse(self, largest: bool = False) -> bool:
        """Run each kind of pass on a grey picture, before any slot is in use. Say if it is finite.

        It skips the layers in between, since they would add seconds to the start on a CPU.
        """
        tower, depth = self._tower, len(self._layers)
        tokens = self._layout.max_tokens if largest else 1
        rows = next(n for n in range(math.isqrt(tokens), 0, -1) if tokens % n == 0)
        grid, track = PatchGrid(tower, rows, tokens // rows), self._tracks[-1]
        side = tower.merge * tower.patches.size
        pixels = np.full((grid.rows * side, grid.columns * side, 3), 128, np.uint8)
        job = _Job(grid, pixels, torch.arange(tokens, device=self._kernels.device), [])
        for layer, own, heads_part, _ in self._layout.passes(tokens):
            if own is None and layer == 0:
                self._attend(track, grid, layer, heads_part)
            elif own is not None and layer in (0, depth):
                self._advance(track, job, layer, own)
        return bool(self.encoded[0][:tokens].isfinite().all())

    def _attend(self, track: _Track, grid: PatchGrid, layer: int, heads_part: int) -> None:
        if self._rotation:
            self._rotation.turn_to(grid)
        is_windowed = layer in self._tower.windowed
        step = self._spans.cut_at(
            grid.window_starts if is_windowed else np.array([0, grid.patches])
        )
        self._mixers[layer].attend(step, (), track.qkv, track.mixed, heads_part)

    def _advance(self, track: _Track, job: _Job, layer: int, own: range) -> None:
        """Bring some patches from one layer's attention to the next's."""
        unit, here = self._tower.token_patches, slice(own.start, own.stop)
        step = self._rows.cut_at(np.arange(0, len(own) + 1, unit))
        rows, residual, norm = Rows(step, "tokens"), track.residual[here], self._kernels.norm
        if layer == 0:
            self._embedding.fill_positions(job.grid, own, residual)
            self._embedding(rows, job.pixels, job.grid, own, self._update)
        else:
            ending = self._layers[layer - 1]
            assert ending.mlp
            self._mixers[layer - 1].closing(rows, track.mixed[here], self._update)
            self._norm_update(rows, ending.mixer_out_norm)
            norm(rows, self._update, ending.mlp_norm, self._normed, residual)
            ending.mlp(rows, self._normed, self._mlp, self._update)
            self._norm_update(rows, ending.mlp_out_norm)
        if layer < len(self._layers):
            norm(rows, self._update, self._layers[layer].mixer_norm, self._normed, residual)
            self._mixers[layer].project(rows, self._normed, track.qkv[here])
        else:
            norm(rows, self._update, None, self._normed, residual)
        slots = job.slots[own.start // unit : own.stop // unit]
        for (after, merger), encoded in zip(self._mergers, self.encoded, strict=True):
            if after == layer - 1:
                encoded.index_copy_(0, slots, merger(step, residual, self._normed)[: len(slots)])

    def _norm_update(self, rows: Rows, norm: Norm | None) -> None:
        if norm:
            self._kernels.norm(rows, self._update, norm, self._update)
