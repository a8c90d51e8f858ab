"""The end of a model that pools: from a sequence's rows to its vector or its scores."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.interface import Norm, Rows, Weight
from lockstep.kernels.spans import SpanKernels
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.pooling import Dense, HeadNorm, HeadStage, Pooler, TokenGap
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.blocks.packer import require


@dataclass(frozen=True)
class _Stage:
    outputs: int
    weight: Weight | None = None
    norm: Norm | None = None
    tanh: bool = False


class PoolingHead:
    """Every rank holds all of it, since it is tiny. It is never quantized at load.

    `vocabulary` is the language head, of which a `TokenGap` takes two rows.
    """

    def __init__(self, make: PartMaker, pooler: Pooler, vocabulary: Projection) -> None:
        self._kernels, self._pooler = make.rank.kernels, pooler
        self._spans = require(self._kernels, SpanKernels, "pooling")  # type: ignore[type-abstract]
        self._widths = [len(pooler.modes) * make.arch.hidden_size]
        self._stages: list[_Stage] = []
        self._buffers: list[Tensor] = []
        for stage in pooler.stages:
            self._stages.append(_load(make, stage, self._widths[-1], vocabulary))
            self._widths.append(self._stages[-1].outputs)

    def reserve(self, capacity: int) -> None:
        """Make room for so many sequences, before the first step."""
        self._buffers = [self._kernels.buffer(capacity, width) for width in self._widths]

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        """`x` has the logit rows if the pooler reads one row, and otherwise every token."""
        kernels = self._kernels
        if not self._pooler.reads_one_row:
            pools = self._buffers[0].chunk(len(self._pooler.modes), dim=1)
            for mode, pool in zip(self._pooler.modes, pools, strict=True):
                self._spans.pool_rows(rows.step, x, mode, pool)
            x = self._buffers[0]
        for stage, y in zip(self._stages, self._buffers[1:], strict=True):
            if stage.weight is None:
                kernels.norm(rows, x, stage.norm, y)
            else:
                kernels.linear(rows, x, stage.weight, y)
            if stage.tanh:
                kernels.softcap(rows, y, 1.0)
            x = y
        kernels.norm(rows, x, None, out)


def _load(make: PartMaker, stage: HeadStage, inputs: int, vocabulary: Projection) -> _Stage:
    packer = make.packer
    if isinstance(stage, HeadNorm):
        bias = packer.vector(f"{stage.name}.bias", inputs) if stage.has_bias else None
        weight = packer.vector(f"{stage.name}.weight", inputs)
        return _Stage(inputs, norm=Norm("layer", weight, bias, stage.eps))
    if isinstance(stage, Dense):
        source = Projection(stage.name, stage.outputs, inputs, stage.has_bias)
        fused = None if stage.activation == "tanh" else stage.activation
        packed = packer.pack([Piece(source, range(stage.outputs))], None, activation=fused)
        return _Stage(stage.outputs, packed, tanh=stage.activation == "tanh")
    gap = make.rank.kernels.pack(_gap(make, stage, vocabulary))
    packer.resident.append(gap)
    return _Stage(1, gap)


def _gap(make: PartMaker, stage: TokenGap, vocabulary: Projection) -> Tensor:
    """The one row whose product with a hidden state is the difference of two logits."""
    gap = torch.zeros(1, vocabulary.inputs, dtype=torch.float32)
    for sign, token in ((1, stage.true_id), (-1, stage.false_id)):
        if token is None:
            continue
        if token >= vocabulary.outputs:
            raise ModelError(f"the token {token} that gives the score is not in the vocabulary")
        gap += (
            sign
            * make.packer.matrices.as_floats(Piece(vocabulary, range(token, token + 1))).float()
        )
    return gap
