"""What the engine needs of a model."""

from typing import Protocol

from lockstep.kernels.inputs import PendingSamples, SamplingInputs, StepInputs


class Executor(Protocol):
    """A model with its pages."""

    def forward(self, inputs: StepInputs) -> None:
        """Compute a batch, or begin to."""

    def sample(self, inputs: SamplingInputs) -> PendingSamples:
        """Pick from the latest batch's logit rows. Not called for a batch that has none."""
