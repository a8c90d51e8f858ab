"""A model on a back end, as an `Executor`."""

from array import array

import torch

from lockstep.kernels.inputs import PendingSamples, RowStatus, SamplingInputs, StepInputs
from lockstep.kernels.interface import Kernels, Step
from lockstep.protos.errors import StartupError
from lockstep.workers.engine.plan import Span, pack_spans
from lockstep.workers.engine.sampling import GREEDY_ROW, pack_rows
from lockstep.workers.models.decoder import Decoder


class ModelRunner:
    """Holds one rank's KV pages, and replays its recorded forward pass."""

    def __init__(
        self, kernels: Kernels, decoder: Decoder, step: Step, num_pages: int, kv_dtype: torch.dtype
    ) -> None:
        self._kernels = kernels
        self._decoder = decoder
        self._step = step
        self._caches = caches = decoder.new_caches(num_pages, kv_dtype)
        self._replay = kernels.record(step, lambda: decoder.forward(caches))

    def forward(self, inputs: StepInputs) -> None:
        self._step.load(inputs)
        self._replay()

    def sample(self, inputs: SamplingInputs) -> PendingSamples:
        return self._kernels.sample(self._decoder.logits, inputs)

    def warm_up(self, name: str) -> None:
        """Run one token, on every rank at once, before any page is handed out."""
        self.forward(pack_spans([Span(array("i", [0]), 1, array("i", [0]), 1)]))
        if self.sample(pack_rows([GREEDY_ROW])).result().status[0] != RowStatus.OK:
            raise StartupError(
                f"{name} gives logits that are not finite (NaN or infinity): its weights are "
                "damaged, or it overflows 16 bits and needs --dtype or --kv-cache-dtype set to "
                "bfloat16 or float32"
            )
