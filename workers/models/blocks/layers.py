"""The decoder's parts, as one rank holds them. They compute through kernel calls alone."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from torch import Tensor

from lockstep.kernels.extensions import AdapterKernels, Adapters, LogitKernels
from lockstep.kernels.interface import Exchange, Kernels, Rows, Weight
from lockstep.workers.architectures.shares import Bounds


@dataclass(frozen=True)
class Rank:
    """Where a part runs: a back end, and a place in a group. A lone rank has no exchange."""

    kernels: Kernels
    exchange: Exchange | None

    @property
    def index(self) -> int:
        return self.exchange.rank if self.exchange else 0

    @property
    def group_size(self) -> int:
        return self.exchange.size if self.exchange else 1

    def share(self, bounds: Bounds) -> range:
        return range(bounds[self.index], bounds[self.index + 1])

    def columns(self, buffer: Tensor, bounds: Bounds) -> Tensor:
        """This rank's columns of a full-width buffer."""
        return buffer[:, bounds[self.index] : bounds[self.index + 1]]

    def all_gather(self, rows: Rows, buffer: Tensor, bounds: Bounds) -> None:
        if self.exchange:
            self.kernels.all_gather(rows, self.exchange, buffer, bounds)

    def all_reduce(self, rows: Rows, buffer: Tensor) -> None:
        if self.exchange:
            self.kernels.all_reduce(rows, self.exchange, buffer)


class Linear(Protocol):
    """A matmul."""

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None: ...


@dataclass(frozen=True)
class Product:
    """This rank's own part of a matmul."""

    kernels: Kernels
    weight: Weight

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        self.kernels.linear(rows, x, self.weight, out)


@dataclass(frozen=True)
class SideBySide:
    """Products of one input whose weights are in different formats, and so cannot be fused."""

    products: tuple[Linear, ...]
    columns: Bounds

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        for product, (start, stop) in zip(self.products, pairwise(self.columns), strict=True):
            product(rows, x, out[:, start:stop])


@dataclass(frozen=True)
class AdaptedProduct:
    """A product, plus the low-rank update of each row's adapter."""

    base: Linear
    kernels: AdapterKernels
    slots: Adapters

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        self.base(rows, x, out)
        self.kernels.adapt(rows, x, self.slots, out)


@dataclass(frozen=True)
class ColumnLinear:
    """Each rank computes some outputs whole, so no sum depends on the number of ranks."""

    rank: Rank
    product: Linear
    outputs: Bounds
    inputs: Bounds | None = None  # set where each rank has only its own columns of `x`

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        self.own_part(rows, x, out)
        self.rank.all_gather(rows, out, self.outputs)

    def own_part(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        """Fill only this rank's columns of `out`."""
        if self.inputs:
            self.rank.all_gather(rows, x, self.inputs)
        self.product(rows, x, self.rank.columns(out, self.outputs))


@dataclass(frozen=True)
class RoundedHead:
    """Each rank computes some of the logits, and they are gathered in 16 bits."""

    rank: Rank
    kernels: LogitKernels
    product: Linear
    vocab: Bounds

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        assert self.rank.exchange
        self.product(rows, x, self.rank.columns(out, self.vocab))
        self.kernels.gather_logits(rows, self.rank.exchange, out, self.vocab)


@dataclass(frozen=True)
class RowLinear:
    """Each rank sums over its own inputs: one exchange for two, but the bits follow the split."""

    rank: Rank
    product: Linear  # only rank 0's has the bias
    inputs: Bounds

    def __call__(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        self.own_part(rows, x, out)
        self.rank.all_reduce(rows, out)

    def own_part(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        """Leave only this rank's term of the sum in `out`."""
        self.product(rows, self.rank.columns(x, self.inputs), out)


@dataclass(frozen=True)
class Embedding:
    """Each rank looks up its share of the vocabulary. The rest add zeros, so the sum is exact."""

    rank: Rank
    table: Weight
    first_id: int
    scale: float

    def __call__(self, tokens: Rows, out: Tensor) -> None:
        self.rank.kernels.embed_tokens(tokens.step, self.table, out, self.first_id, self.scale)
        self.rank.all_reduce(tokens, out)
