"""Puts a LoRA adapter's matrices into the slots beside one rank's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.extensions import Adapters
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.projections import Piece
from lockstep.workers.loading.adapters import AdaptedModule, AdapterFiles
from lockstep.workers.loading.formats import WeightFile, open_weight_file
from lockstep.workers.loading.matrices import own_rows

Update = tuple[Tensor, Tensor]  # down [rank, inputs] and up [outputs, rank]


@dataclass(frozen=True)
class AdapterTarget:
    """The slots for one packed matrix, which is `pieces` one below another."""

    slots: Adapters
    pieces: Sequence[Piece]
    inputs: range | None  # These are the rank's inputs. None means that it has them all.

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(piece.source.name for piece in self.pieces))

    def update(self, modules: Mapping[str, Update]) -> Update | None:
        """One update for all its modules: their downs stacked, and their ups in blocks."""
        adapted = [name for name in self.modules if name in modules]
        if not adapted:
            return None
        down = torch.cat([modules[name][0] for name in adapted])
        if (order := self.pieces[0].source.input_order) is not None:
            down = down[:, torch.from_numpy(order)]
        if self.inputs:
            down = down[:, self.inputs.start : self.inputs.stop].contiguous()

        def block(piece: Piece, name: str) -> Tensor:
            up = modules[name][1]
            if name == piece.source.name:
                return own_rows(up[piece.rows], piece)
            return up.new_zeros(len(piece.outputs), up.shape[1])

        rows = [torch.cat([block(piece, name) for name in adapted], 1) for piece in self.pieces]
        return down, torch.cat(rows)


def load_adapter(targets: Sequence[AdapterTarget], slot: int, files: AdapterFiles) -> None:
    """Fill a slot. After an error it holds a mixture, and must not be used."""
    file = open_weight_file(files.weights)
    for target in targets:
        modules = {
            name: read_update(file, module, files)
            for name in target.modules
            if (module := files.modules.get(name))
        }
        target.slots.load(slot, target.update(modules))


def read_update(file: WeightFile, module: AdaptedModule, files: AdapterFiles) -> Update:
    """One module's matrices in f32, the second with its scale."""

    def read(name: str, scale: float) -> Tensor:
        tensor = file.view(name, ()).float() * scale
        if not tensor.isfinite().all():
            raise ModelError(f"{files.weights}: tensor {name} holds NaN or infinity")
        return tensor

    return read(module.down, 1.0), read(module.up, module.scale)
