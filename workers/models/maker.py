"""Makes the matmuls, norms and RoPE tables from which mixers and MLPs are built."""

from collections.abc import Sequence

from lockstep.kernels.extensions import AdapterKernels
from lockstep.kernels.interface import Norm, Rotary
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.architectures.rope import Rope
from lockstep.workers.architectures.shares import Bounds, split_columns
from lockstep.workers.models.adapters import AdapterTarget
from lockstep.workers.models.layers import (
    AdaptedProduct,
    ColumnLinear,
    Linear,
    Product,
    Rank,
    RowLinear,
)
from lockstep.workers.models.packer import Packer, require
from lockstep.workers.models.rotary import rotary_tables


class PartMaker:
    """Reads and packs for one rank, and lists the matrices that adapters may change."""

    def __init__(
        self, model: ResolvedModel, arch: Architecture, packer: Packer, rank: Rank
    ) -> None:
        self.arch, self.rank, self.packer = arch, rank, packer
        self.targets: list[AdapterTarget] = []
        self._model = model
        self._rotaries: dict[Rope, Rotary] = {}

    def closing(self, source: Projection, inputs: Bounds) -> Linear:
        """The projection back to the residual stream, from columns that the ranks divide."""
        rank = self.rank
        # A share of the inputs would cut through the groups of a quantized matrix.
        if rank.kernels.fixed_order or self.arch.integers:
            outputs = split_columns(source.outputs, rank.group_size)
            product = self.product([Piece(source, rank.share(outputs))])
            return ColumnLinear(rank, product, outputs, inputs)
        whole = Piece(source, range(source.outputs))
        return RowLinear(rank, self.product([whole], rank.share(inputs)), inputs)

    def product(self, pieces: Sequence[Piece], inputs: range | None = None) -> Linear:
        """A layer's matrix, with slots for adapters if there may be any."""
        weight = self.packer.pack(pieces, self._model.quantization, inputs=inputs)
        product = Product(self.rank.kernels, weight)
        if not (lora := self._model.config.lora):
            return product
        kernels = self.adapter_kernels()
        slots = kernels.new_adapters(
            lora.max_loras,
            lora.max_rank * len({piece.source.name for piece in pieces}),
            outputs=sum(len(piece.outputs) for piece in pieces),
            inputs=len(inputs) if inputs else pieces[0].source.inputs,
        )
        self.targets.append(AdapterTarget(slots, pieces, inputs))
        return AdaptedProduct(product, kernels, slots)

    def adapter_kernels(self) -> AdapterKernels:
        return require(self.rank.kernels, AdapterKernels, "LoRA")  # type: ignore[type-abstract]

    def optional_norm(self, at: str, name: str | None, width: int) -> Norm | None:
        return self.norm(at + name, width) if name else None

    def norm(self, name: str, width: int) -> Norm:
        arch, vector = self.arch, self.packer.vector
        weight = vector(f"{name}.weight", width).add_(arch.norm_offset)
        bias = vector(f"{name}.bias", width) if arch.norm == "layer" else None
        return Norm(arch.norm, weight, bias, arch.norm_eps)

    def rotary(self, rope: Rope) -> Rotary:
        if rope not in self._rotaries:
            device = self.rank.kernels.device
            self._rotaries[rope] = rotary_tables(rope, self._model.max_model_len, device)
        return self._rotaries[rope]
