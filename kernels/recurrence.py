"""The kernel of recurrent layers, in which a matrix of fixed size stands for all earlier tokens.

The gated delta net and Mamba2 are two rules of one recurrence. Every back end takes it a token at a
time, so under `fixed_order` no bit depends on how a sequence is cut into steps.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from lockstep.kernels.interface import Norm, Step

UNIT_EPS = 1e-6  # is added to the sum of squares by which the delta rule divides Q and K


class StateShape(NamedTuple):
    """One rank's share of a recurrent layer. Head `h` reads group `h // (heads // groups)`."""

    groups: int  # of Q and K
    heads: int  # of V
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """The values of Q, K and V, which are convolved."""
        return 2 * self.groups * self.key_dim + self.heads * self.value_dim

    @property
    def slot_bytes(self) -> int:
        """A slot holds, in f32, the convolution's last inputs and a matrix for each head."""
        return 4 * ((self.taps - 1) * self.channels + self.heads * self.key_dim * self.value_dim)


@dataclass(frozen=True)
class Recurrence:
    """What `recur` needs of a layer. Its tensors are f32 and contiguous, on the back end's device.

    Each channel of Q, K and V is convolved with its own earlier values, and passes through SiLU.
    Then, for each token in turn, and each head with its matrix `S` of [key_dim, value_dim]:

        step = clamp(softplus(a + step_bias), *step_limits)
        S *= exp(-exp(log_rate) * step)

        delta:   q, k = q / |q| / sqrt(key_dim), k / |k|
                 S += outer(k, sigmoid(b) * (v - k @ S))
                 out = norm(q @ S) * silu(z), with a norm over each head
        mamba2:  S += outer(k, step * v)
                 out = norm((q @ S + skip * v) * silu(z)), with a norm over each group's heads

    Mamba's papers call Q, K, V and `a` by the names C, B, x and dt.
    """

    rule: Literal["delta", "mamba2"]
    shape: StateShape
    filters: Tensor  # [taps, channels]; the last row multiplies the token's own values
    filter_bias: Tensor | None  # [channels]
    log_rate: Tensor  # [heads]
    step_bias: Tensor  # [heads]
    step_limits: tuple[float, float]
    skip: Tensor | None  # [heads], under Mamba2's rule alone
    norm: Norm  # RMS with no bias, with a weight of [heads * value_dim]

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """Of the parts of an input row: Q, K and V together, then `z`, `a` and `b`."""
        heads = self.shape.heads
        b = heads if self.rule == "delta" else 0
        return self.shape.channels, heads * self.shape.value_dim, heads, b

    @property
    def norm_width(self) -> int:
        """How many neighbouring outputs are normed together."""
        shape = self.shape
        return shape.value_dim * (1 if self.rule == "delta" else shape.heads // shape.groups)


class States(Protocol):
    """One layer's part of every state slot, in a back end's own layout."""


@runtime_checkable
class RecurrentKernels(Protocol):
    """Runs recurrent layers. `StepInputs` says which slots a step reads and writes."""

    def new_states(self, slots: int, shape: StateShape) -> States:
        """Slots, perhaps none. On the host they are touched only as they are written."""

    def recur(
        self, step: Step, x: Tensor, recurrence: Recurrence, states: States, out: Tensor
    ) -> None:
        """Take each sequence through its tokens. `out` does not overlap `x`."""
