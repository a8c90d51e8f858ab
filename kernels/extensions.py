"""Kernels that only some models need. A back end offers a set by having all of its methods.

Like the rest, they can be recorded, and under `fixed_order` an output's bits depend on its own row
of the input and its own row of the weight, and on nothing else in the batch or the matrix.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from lockstep.kernels.interface import Activation, Exchange, Quantization, Rows, Weight

BLOCK_ROWS = 1024


@dataclass(frozen=True)
class IntegerMatrix:
    """The tensors of `w[o, i] = scales[o, g] * (levels[o, i] - zeros[o, g])`.

    `g` is `i // group_size`, and the last group may be short. All are contiguous, and on the
    host or on the back end's device.
    """

    levels: Tensor  # uint8 [outputs, inputs], each below 2 ** bits
    scales: Tensor  # f32 [outputs, groups], finite, of either sign
    zeros: Tensor  # f32 [outputs, groups], whole numbers from 0 to 2 ** bits
    bits: Literal[4, 8]
    group_size: int  # a multiple of 32, or else `inputs`
    # int32 [inputs], for act-order: column `i` multiplies `x[:, order[i]]`. Without `fixed_order`
    # several columns may multiply one input, so `x` may be narrower than the matrix.
    order: Tensor | None = None


@runtime_checkable
class IntegerKernels(Protocol):
    """Runs weights that a checkpoint holds as integers."""

    def pack_integers(
        self,
        weight: IntegerMatrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: IntegerMatrix | None = None,
    ) -> Weight:
        """As `Kernels.pack`, keeping every level, in `bits` bits.

        A `gate` has the weight's shape, `bits`, `group_size` and `order`.
        """


@dataclass(frozen=True)
class MinifloatMatrix:
    """The tensors of `w[o, i] = factors[o] * scales[o, i // group_size] * code[o, i]`.

    The last group may be short. All are contiguous and on the host. `kernels.minifloats` defines
    the three kinds of small float.
    """

    # uint8 [outputs, inputs * bits / 8]: E4M3 with no NaN, or E2M1 with the even input's below.
    codes: Tensor
    # [outputs, groups]: for E4M3, finite f32. For E2M1, the bytes of positive normal E5M3s.
    scales: Tensor
    factors: Tensor  # f32 [outputs], finite
    bits: Literal[4, 8]
    group_size: int  # for E4M3 a multiple of 16, or else `inputs`; for E2M1, 16 or 32

    @property
    def inputs(self) -> int:
        return self.codes.shape[1] * 8 // self.bits


@runtime_checkable
class MinifloatKernels(Protocol):
    """Runs weights that a checkpoint holds in FP8 or FP4."""

    def pack_minifloats(
        self,
        weight: MinifloatMatrix,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: MinifloatMatrix | None = None,
    ) -> Weight:
        """As `Kernels.pack`, keeping every code, in `bits` bits. The result is not a table.

        A `gate` has the weight's shape, `bits` and `group_size`.
        """


@runtime_checkable
class BlockKernels(Protocol):
    """Packs a matrix that is never whole in memory, such as a large embedding table."""

    def pack_blocks(
        self,
        blocks: Iterable[Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
        quantization: Quantization | None,
    ) -> Weight:
        """As `Kernels.pack` of the blocks one below another. All but the last have `BLOCK_ROWS`."""


@runtime_checkable
class SplitKernels(Protocol):
    """Takes `Attention.split`, for ranks that cannot each have as many KV heads."""

    def can_split_attention(self, exchange: Exchange) -> bool:
        """Whether this link is quick enough for the one more exchange that it costs."""


@runtime_checkable
class LogitKernels(Protocol):
    """Gathers logits in half their bytes, at the price of bits that follow the number of ranks."""

    def gather_logits(
        self, rows: Rows, exchange: Exchange, logits: Tensor, bounds: Sequence[int]
    ) -> None:
        """`Kernels.all_gather` of an f32 buffer, rounded as `logit_gather` describes."""


@dataclass(frozen=True)
class Routing:
    """How a row's scores become picks and shares. Vectors are f32 [experts], on the device."""

    renormalize: bool  # The picks' shares add up to 1, before any scale.
    # With this, a share is the sigmoid of a score, and picks go by that plus the bias. Without, the
    # shares are a softmax, and picks go by the scores.
    bias: Tensor | None = None
    # The experts form equal runs. A row picks within the runs whose best two add up to most.
    groups: int = 1
    kept_groups: int = 1
    scales: Tensor | None = None  # Each multiplies its expert's share.


class ClampedSwiglu(NamedTuple):
    """`g * sigmoid(alpha * g) * (clamp(y, -limit, limit) + 1)`, where `g = min(gate, limit)`."""

    alpha: float
    limit: float


class SharedOutput(NamedTuple):
    """What an expert that every row passes through adds: `sigmoid(gate) * values`."""

    values: Tensor
    gate: Tensor | None = None  # an f32 buffer of one column


class Routes(Protocol):
    """Each row's experts and their shares, in a back end's own layout."""


class Experts(Protocol):
    """One matrix for each expert."""


@runtime_checkable
class ExpertKernels(Protocol):
    """Runs mixture-of-experts layers. Row `r`'s `j`-th expert, by rising id, is `id[r, j]`."""

    def new_routes(self, capacity: int, experts: int, picks: int) -> Routes:
        """Room for `capacity` rows that each pick `picks` of `experts`. Layers take turns in it."""

    def join_experts(
        self, weights: Sequence[Weight], clamp: ClampedSwiglu | None = None
    ) -> Experts:
        """Take over packed weights of one shape and kind, all with a bias or all without.

        Each may have an `order` of its own. A `clamp` replaces the activation of gated weights.
        """

    def route(self, rows: Rows, scores: Tensor, routes: Routes, routing: Routing) -> None:
        """Pick each row's best experts by `scores`, an f32 buffer. Ties go to the lowest id.

        A row with a NaN picks any distinct experts.
        """

    def expand(self, rows: Rows, x: Tensor, routes: Routes, experts: Experts, out: Tensor) -> None:
        """`out[r * picks + j] = linear(x[r], experts[id[r, j]])`."""

    def combine(
        self,
        rows: Rows,
        x: Tensor,
        routes: Routes,
        experts: Experts,
        out: Tensor,
        shared: SharedOutput | None = None,
    ) -> None:
        """`out[r]` sums `share[r, j] * linear(x[r * picks + j], experts[id[r, j]])` by rising j.

        Any `shared` output, which does not overlap `out`, is added last.
        """

    def linear_by_head(
        self, rows: Rows, x: Tensor, heads: Experts, out: Tensor, kept: int = 0
    ) -> None:
        """Give each head, a run of columns, a plain float matrix of its own.

        A head of `x` ends in `kept` more values, with which that head of `out` begins.
        """


class Adapters(Protocol):
    """Slots for low-rank updates of one matrix."""

    def load(self, slot: int, update: tuple[Tensor, Tensor] | None) -> None:
        """Copy in host matrices `(down [rank, inputs], up [outputs, rank])`, or empty the slot.

        They are f32 and contiguous. Called between steps; recordings see the change.
        """


@runtime_checkable
class AdapterKernels(Protocol):
    """Runs LoRA. A row's slot is that of its sequence in `StepInputs.adapter_slots`."""

    def new_adapters(self, slots: int, max_rank: int, outputs: int, inputs: int) -> Adapters:
        """Empty slots."""

    def adapt(self, rows: Rows, x: Tensor, adapters: Adapters, out: Tensor) -> None:
        """`out[r] += (x[r] @ down.T) @ up.T`. A row with no slot or an empty one is left alone."""
