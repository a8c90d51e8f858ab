"""Reads new weights or an adapter as a load would, and keeps nothing.

So whatever a load refuses is refused here, in the same words, while the old weights still serve.
"""

from dataclasses import replace
from typing import Any

import torch

from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.reference import ReferenceKernels, ReferenceWeight
from lockstep.protos.model import Adapter, ResolvedModel
from lockstep.workers.loading.adapters import reopen_adapter
from lockstep.workers.loading.formats import open_weight_file
from lockstep.workers.loading.vision import tower_layout
from lockstep.workers.models.blocks.adapters import read_update
from lockstep.workers.models.decoder import load_decoder


class _Forgetful(ReferenceKernels):
    """Packs every matrix into nothing."""

    def pack(self, *_: Any, **__: Any) -> ReferenceWeight:
        return ReferenceWeight(torch.empty(0, 0), None, None, None)

    pack_integers = pack_minifloats = pack


def rehearse(model: ResolvedModel, adapter: Adapter | None = None) -> None:
    """Raise `ModelError` for a tensor that is missing, unknown, misshapen or not finite.

    It reads the adapter if there is one, and else the model's weights.
    """
    if adapter is not None:
        files = reopen_adapter(adapter, model)
        file = open_weight_file(files.weights)
        for module in files.modules.values():
            read_update(file, module, files)
        return
    kernels = _Forgetful()
    step = kernels.new_step(StepLimits(1, 1, 1, 1, 1))
    # Long rotary tables take time, in the decoder and in a tower.
    vision = model.vision and replace(model.vision, max_tokens=1)
    model = replace(model, max_model_len=1, vision=vision)
    load_decoder(model, kernels, step, tower=tower_layout(model, 1))
