"""What the engine needs of a model."""

from collections.abc import Callable
from typing import Protocol

from lockstep.kernels.inputs import Float32s, PendingSamples, SamplingInputs, StepInputs


class Executor(Protocol):
    """A model with its pages."""

    def forward(self, inputs: StepInputs) -> None:
        """Compute a batch, or begin to. Its placeholders take tokens from the latest `sample`."""

    def sample(self, inputs: SamplingInputs) -> PendingSamples:
        """Pick from the latest batch's logit rows. Not called for a batch that has none."""

    def read_pooled(self, rows: int) -> Callable[[], Float32s]:
        """In place of `sample`, for a model that pools. The call waits for the rows' values."""

    def fence(self) -> Callable[[], None]:
        """A call that waits for the batches begun so far."""
