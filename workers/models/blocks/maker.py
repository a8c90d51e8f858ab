"""Makes the matmuls, norms and RoPE tables from which mixers and MLPs are built."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby

import torch
from torch import Tensor

from lockstep.kernels.extensions import AdapterKernels, LogitKernels
from lockstep.kernels.integers import GROUP_SIZE
from lockstep.kernels.interface import Norm, Rotary, Weight
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.rope import QueryGrowth, Rope
from lockstep.workers.architectures.shares import Bounds, split_columns, split_groups
from lockstep.workers.models.blocks.adapters import AdapterTarget
from lockstep.workers.models.blocks.layers import (
    AdaptedProduct,
    ColumnLinear,
    Linear,
    Product,
    Rank,
    RoundedHead,
    RowLinear,
    SideBySide,
)
from lockstep.workers.models.blocks.packer import Packer, require
from lockstep.workers.models.blocks.rope_tables import query_scales, rope_tables


class PartMaker:
    """Reads and packs for one rank, and lists the matrices that adapters may change."""

    def __init__(
        self, model: ResolvedModel, arch: Architecture, packer: Packer, rank: Rank
    ) -> None:
        self.arch, self.rank, self.packer = arch, rank, packer
        self.targets: list[AdapterTarget] = []
        self.left_to_others: list[str] = []  # the modules of which this rank has no share
        self.quantization = model.quantization
        self.max_length = model.max_model_len
        # An MLP's activation is fused with its matrix unless something must come between them.
        self.activates_apart = model.config.lora is not None
        self._model = model
        self._rotaries: dict[Rope, Rotary] = {}
        self._query_scales: dict[QueryGrowth, Tensor] = {}

    def inner_shares(self, width: int) -> Bounds:
        """How the ranks divide an MLP's inner values, which are its down matrix's inputs."""
        integers, ranks = self.arch.integers, self.rank.group_size
        usual = GROUP_SIZE if self.quantization or self.arch.minifloats else None
        group_size = integers.group_size if integers else usual
        if group_size and not self.rank.kernels.fixed_order:
            return split_groups(width, ranks, group_size)
        return split_columns(width, ranks)

    def renumbered(self, *mlp: Projection) -> list[Projection]:
        """An MLP's matrices, the down one last, with the inner values in the order of its groups.

        Under act-order, a rank's share of the inner values is then whole groups again.
        """
        *openings, down = mlp
        if (
            self.rank.kernels.fixed_order
            or (order := self.packer.matrices.input_order(down)) is None
        ):
            return list(mlp)
        openings = [replace(source, output_order=order) for source in openings]
        return [*openings, replace(down, input_order=order)]

    def sums_shares(self, source: Projection, inputs: Bounds) -> bool:
        """Whether the ranks divide this matrix by its inputs, and not by its outputs."""
        if self.rank.kernels.fixed_order:
            return False
        return self.packer.can_split(source, inputs, self.quantization)

    def closing(self, source: Projection, inputs: Bounds) -> Linear:
        """The projection back to the residual stream, from columns that the ranks divide."""
        return self.divided(source, inputs, self.sums_shares(source, inputs))

    def divided(
        self, source: Projection, inputs: Bounds | None, by_inputs: bool = False
    ) -> ColumnLinear | RowLinear:
        """A matrix that the ranks divide. Without `inputs`, each rank has all of them."""
        rank = self.rank
        if not (by_inputs and inputs):
            outputs = split_columns(source.outputs, rank.group_size)
            product = self.product([Piece(source, rank.share(outputs))])
            return ColumnLinear(rank, product, outputs, inputs)
        whole = Piece(source, range(source.outputs))
        return RowLinear(rank, self.product([whole], rank.share(inputs)), inputs)

    def product(
        self, pieces: Sequence[Piece], inputs: range | None = None, *, as_stored: bool = False
    ) -> Linear:
        """A layer's matrix, with slots for adapters if there may be any."""
        quantization = None if as_stored else self.quantization
        storage = self.packer.matrices.storage
        runs = [list(run) for _, run in groupby(pieces, lambda piece: storage(piece.source))]
        weights = (self.packer.pack(run, quantization, inputs=inputs) for run in runs)
        products = tuple(Product(self.rank.kernels, weight) for weight in weights)
        widths = (sum(len(piece.outputs) for piece in run) for run in runs)
        product = products[0] if len(runs) == 1 else SideBySide(products, (0, *accumulate(widths)))
        if not (lora := self._model.config.lora):
            return product
        kernels = require(self.rank.kernels, AdapterKernels, "LoRA")  # type: ignore[type-abstract]
        slots = kernels.new_adapters(
            lora.max_loras,
            lora.max_rank * len({piece.source.name for piece in pieces}),
            outputs=sum(len(piece.outputs) for piece in pieces),
            inputs=len(inputs) if inputs else pieces[0].source.inputs,
        )
        self.targets.append(AdapterTarget(slots, pieces, inputs))
        return AdaptedProduct(product, kernels, slots)

    def optional_linear(self, name: str | None, outputs: int, inputs: int) -> Linear | None:
        return self.linear(name, outputs, inputs) if name else None

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """A matrix outside the layers, which takes no adapter. Each rank has all of its inputs."""
        rank, bounds = self.rank, split_columns(outputs, self.rank.group_size)
        piece = Piece(Projection(name, outputs, inputs), rank.share(bounds))
        weight = self.packer.pack([piece], self.quantization)
        return ColumnLinear(rank, Product(rank.kernels, weight), bounds)

    def table(self, piece: Piece) -> Weight:
        """Rows for tokens. Four bits cost far more accuracy here than anywhere else."""
        return self.packer.pack_table(piece, "int8" if self.quantization else None)

    def logits(self, table: Weight, vocab: Bounds) -> Linear:
        """The product with a `table` that the ranks divide, gathered in 16 bits where it may be."""
        rank, kernels = self.rank, self.rank.kernels
        product = Product(kernels, table)
        may_round = rank.exchange and not kernels.fixed_order and self._model.dtype != "float32"
        if may_round and isinstance(kernels, LogitKernels):
            return RoundedHead(rank, kernels, product, vocab)
        return ColumnLinear(rank, product, vocab)

    def optional_norm(self, at: str, name: str | None, width: int) -> Norm | None:
        return self.norm(at + name, width) if name else None

    def norm(self, name: str, width: int) -> Norm:
        arch, vector = self.arch, self.packer.vector
        if not arch.norm_weights:
            return self.unweighted_norm(width)
        weight = vector(f"{name}.weight", width).add_(arch.norm_offset)
        bias = vector(f"{name}.bias", width) if arch.norm == "layer" and arch.norm_bias else None
        return Norm(arch.norm, weight, bias, arch.norm_eps)

    def unweighted_norm(self, width: int) -> Norm:
        ones = torch.ones(width, dtype=torch.float32, device=self.rank.kernels.device)
        self.packer.resident.append(ones)
        return Norm(self.arch.norm, ones, None, self.arch.norm_eps)

    def query_scales(self, growth: QueryGrowth) -> Tensor:
        if growth not in self._query_scales:
            scales = query_scales(growth, self.max_length, self.rank.kernels.device)
            self._query_scales[growth] = scales
            self.packer.resident.append(scales)
        return self._query_scales[growth]

    def rotary(self, rope: Rope) -> Rotary:
        if rope not in self._rotaries:
            device = self.rank.kernels.device
            self._rotaries[rope] = tables = rope_tables(rope, self.max_length, device)
            self.packer.resident += [tables.cos, tables.sin]
        return self._rotaries[rope]
