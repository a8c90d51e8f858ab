"""From the tower's stream to the decoder's width: one row for each square of patches."""

from math import sqrt
from typing import cast

import torch
from torch import Tensor

from lockstep.kernels.interface import Norm, Rows, Step, Weight
from lockstep.kernels.spans import SpanKernels
from lockstep.workers.architectures.towers.layout import TowerLayout
from lockstep.workers.architectures.towers.tower import Merger, TokenNorm
from lockstep.workers.models.blocks.maker import PartMaker


class PatchMerger:
    """Its step has a sequence for each token, whose first patch is that token's logit row."""

    def __init__(self, make: PartMaker, layout: TowerLayout, merger: Merger) -> None:
        self._kernels = kernels = make.rank.kernels
        hidden, tokens = make.arch.hidden_size, layout.pass_rows // layout.tower.token_patches
        self._width = width = merger.matrices[0].inputs
        self._patch_norm = make.optional_norm("", merger.patch_norm, hidden)
        self._averages = kernels.buffer(tokens, hidden) if merger.averages else None
        self._standardize = (
            _standardizer(make, merger.standardized) if merger.standardized else None
        )
        self._token_norm = _norm(make, merger.token_norm, width) if merger.token_norm else None
        self._matrices = [make.divided(source, None) for source in merger.matrices]
        self._outputs = [kernels.buffer(tokens, source.outputs) for source in merger.matrices]

    def __call__(self, step: Step, stream: Tensor, spare: Tensor) -> Tensor:
        """The buffer that then has the tokens. `spare` is as wide as `stream`, and contiguous."""
        kernels, tokens = self._kernels, Rows(step, "logits")
        kernels.norm(Rows(step, "tokens"), stream, self._patch_norm, spare)
        x = spare.view(-1, self._width)
        if self._averages is not None:
            cast(SpanKernels, kernels).pool_rows(step, spare, "mean", self._averages)
            x = self._averages
        if self._standardize:
            kernels.linear(tokens, x, self._standardize, spare)
            x = spare
        if self._token_norm:
            kernels.norm(tokens, x, self._token_norm, x)
        for index, (matrix, out) in enumerate(zip(self._matrices, self._outputs, strict=True)):
            if index:
                kernels.activate(tokens, x, "gelu", x)
            matrix(tokens, x, out)
            x = out
        return x


def _standardizer(make: PartMaker, module: str) -> Weight:
    """`(x - bias) * scale` as a matrix, for an `x` that is smaller by the root of its width."""
    hidden = make.arch.hidden_size
    bias, scale = (make.packer.tensor(f"{module}.std_{name}", hidden) for name in ("bias", "scale"))
    return make.packer.pack_made(torch.diag(scale), bias * scale * (-1 / sqrt(hidden)))


def _norm(make: PartMaker, norm: TokenNorm, width: int) -> Norm:
    packer = make.packer
    if norm.name is None:
        return Norm(norm.kind, packer.keep(torch.ones(width, dtype=torch.float32)), None, norm.eps)
    weight = packer.vector(f"{norm.name}.weight", width).add_(norm.offset)
    bias = packer.vector(f"{norm.name}.bias", width) if norm.kind == "layer" else None
    return Norm(norm.kind, weight, bias, norm.eps)
