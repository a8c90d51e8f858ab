"""The one interface through which a model computes.

Kernels write into preallocated buffers and read row counts, positions and page tables from a
`Step`, so a forward pass can be recorded once and replayed for any batch. A buffer is a
[capacity, width] tensor from `Kernels.buffer`, or a slice of one's columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from lockstep.kernels.inputs import PendingSamples, SamplingInputs, StepInputs, StepLimits

Activation = Literal["relu", "silu", "gelu", "gelu_tanh", "sigmoid", "relu2"]
Quantization = Literal["int8", "int4"]


class Step(Protocol):
    """The step descriptor: the current batch, where a back end's kernels can read it."""

    @property
    def limits(self) -> StepLimits:
        """The largest batch that fits."""

    def load(self, inputs: StepInputs) -> None:
        """Make this the current batch."""


@runtime_checkable
class QueuedStep(Protocol):
    """What a `Step` also offers on a device that works through a queue while the host goes on."""

    def feed(self, samples: PendingSamples | None, exchange: "DeviceExchange | None") -> None:
        """Queue the replacement of the loaded batch's placeholders, without waiting for them.

        Every rank calls it. The first passes the `samples`, which are still on its device.
        """

    def fence(self) -> Callable[[], None]:
        """A call that waits for the work queued so far."""


@dataclass(frozen=True)
class Rows:
    """How many rows a kernel works on: one per token of the step, or one per logit row."""

    step: Step
    kind: Literal["tokens", "logits"]
    # For `all_gather` alone, on a back end with `ExpertKernels`: so many buffer rows for each.
    repeat: int = 1


class Weight(Protocol):
    """A matrix, with its bias and activation, in a back end's own layout."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""


class KVCache(Protocol):
    """Pages in a back end's own layout. Layers with different page tables may share them."""


@dataclass(frozen=True)
class Norm:
    """RMS or layer norm. Its tensors are f32, on the back end's device."""

    kind: Literal["rms", "layer"]
    weight: Tensor  # [width]
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Rotary:
    """Rotation of `cos.shape[1]` pairs of each head's values. f32, on the back end's device."""

    cos: Tensor  # [positions, pairs]
    sin: Tensor
    interleaved: bool = False  # pair i is (2i, 2i + 1) instead of (i, i + distance)
    gap: int = 0  # `distance` is the number of pairs plus this many values that do not turn
    # M-RoPE, as int32 [pairs]: each pair turns by the row's time (0), height (1) or width (2) in
    # `StepInputs.pictures`, and not by its position.
    axes: Tensor | None = None


@dataclass(frozen=True)
class Attention:
    """One rank's share of one causal attention layer.

    Query head `h` reads KV head `h // (heads // kv_heads)`.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None
    rotary: Rotary | None = None
    q_norm: Norm | None = None  # RMS over each head, before the rotation
    k_norm: Norm | None = None
    table: int = 0  # which of the step's page tables finds its pages
    v_norm: Norm | None = None
    clip: float | None = None  # Q, K and V are first clamped to this, on both sides
    query_scales: Tensor | None = None  # f32 [positions]: a further scale for each query
    sinks: Tensor | None = None  # f32 [heads]: one more score in the softmax, whose value is zeros
    queries_only: bool = False  # an earlier layer has written this step's keys and values
    latent: int = 0  # if set, there is no V: a value is its key's last so many numbers
    split: "Split | None" = None  # only where `SplitKernels` allows it
    sees_ahead: bool = False  # a query also sees on to its horizon in `StepInputs.pictures`

    @property
    def qkv_width(self) -> int:
        written = 0 if self.queries_only else self.kv_heads * (1 if self.latent else 2)
        return (self.heads + written) * self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim


class Exchange(Protocol):
    """The link between the ranks of a group. Every rank makes the same calls in the same order."""

    @property
    def rank(self) -> int:
        """This rank, from 0."""

    @property
    def size(self) -> int:
        """The number of ranks."""

    def all_gather(self, buffer: Tensor, bounds: Sequence[int]) -> None:
        """Rank `r` holds columns `bounds[r]:bounds[r + 1]`; fill in the others', in place."""

    def all_reduce(self, buffer: Tensor) -> None:
        """Sum over the ranks, in place. Every rank gets the same bits."""

    def broadcast(self, message: bytes | None, source: int = 0) -> bytes:
        """Hand `source`'s message to all. The others wait for it for ever, using no CPU."""

    def close(self) -> None:
        """Release the link. A call that waits on it, in any thread, raises."""


@dataclass(frozen=True)
class Split:
    """Ranks that divide a layer's attention by its spans, and each get all of its output.

    Of `n` ranks, rank `r` has the KV heads from `r * kv_heads / n` to `(r + 1) * kv_heads / n`,
    rounded outwards, with all their query heads.
    """

    exchange: Exchange
    kv_heads: int  # of the whole layer

    @property
    def own_kv_heads(self) -> range:
        rank, size = self.exchange.rank, self.exchange.size
        return range(rank * self.kv_heads // size, -(-(rank + 1) * self.kv_heads // size))


class DeviceExchange(Exchange, Protocol):
    """The link between ranks whose steps are `QueuedStep`s."""

    def copy_from_first(self, packed: Tensor) -> None:
        """Give every rank the values of rank 0, in place."""


class Kernels(Protocol):
    """A back end."""

    @property
    def description(self) -> str:
        """What was chosen, for the start-up log."""

    @property
    def device(self) -> torch.device:
        """Where buffers and small tensors live."""

    @property
    def fixed_order(self) -> bool:
        """Whether sums keep one order, so that a model must split matmuls by columns only."""

    def new_step(self, limits: StepLimits) -> Step:
        """A step descriptor."""

    def buffer(self, capacity: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """An uninitialised buffer, of the back end's activation type unless `dtype` is f32."""

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gate: Tensor | None = None,
        quantization: Quantization | None = None,
    ) -> Weight:
        """Copy a host matrix [outputs, inputs] of any strides, keeping its f32, bf16 or f16.

        `linear` then gives `activation(x @ weight.T + bias)`, or with a `gate` of the same shape
        `activation(x @ gate.T) * (x @ weight.T)`, where any bias is the weight's and then the
        gate's. Quantization treats each output row alone, so that a rank's share has the bits of
        the whole.
        """

    def memory_of(self, packed: object) -> list[Tensor]:
        """The tensors in which a `Weight` or `Experts` lies, once a forward pass has run.

        Experts that leave their matrices in the weights that they were joined from have none.
        """

    def new_kv_cache(
        self,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        latent: int = 0,
    ) -> KVCache:
        """One layer's pages. On the host they are touched only as they are written.

        With the `latent` of an `Attention`, they hold only keys. In either FP8 type a value is
        rounded to the nearest, with no scale, and one that is too large becomes the largest.
        """

    def narrow_kv_cache(self, cache: KVCache, kv_heads: int, head_dim: int) -> KVCache:
        """The same pages, for a layer that is no wider. A page serves one layer at a time."""

    def embed_tokens(
        self, step: Step, table: Weight, out: Tensor, first_id: int = 0, scale: float = 1.0
    ) -> None:
        """`out = scale * table[token - first_id]`, or zeros for a token outside the table."""

    def add_positions(self, step: Step, table: Weight, out: Tensor) -> None:
        """`out += table[position]`."""

    def norm(
        self, rows: Rows, x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None = None
    ) -> None:
        """`out = norm(x)`, or `residual += x; out = norm(residual)`. None is the identity.

        `out` may be `x` or `residual`.
        """

    def linear(self, rows: Rows, x: Tensor, weight: Weight, out: Tensor) -> None:
        """Apply a packed matrix. `out` does not overlap `x`."""

    def attend(
        self, step: Step, qkv: Tensor, attention: Attention, cache: KVCache, out: Tensor
    ) -> None:
        """Norm and rotate Q and K, write all K and V to their pages, then attend over the pages.

        `qkv` is [tokens, attention.qkv_width] and may be overwritten.
        """

    def select_logit_rows(self, step: Step, x: Tensor, out: Tensor) -> None:
        """`out[i] = x[logit_rows[i]]`. `out` does not overlap `x`."""

    def softcap(self, rows: Rows, x: Tensor, cap: float) -> None:
        """`x = cap * tanh(x / cap)`."""

    def scale(self, rows: Rows, x: Tensor, factor: float) -> None:
        """`x *= factor`."""

    def activate(
        self, rows: Rows, x: Tensor, activation: Activation, out: Tensor, gate: Tensor | None = None
    ) -> None:
        """`out = activation(x)`, or `activation(gate) * x`, with the bits that `linear` gives.

        `out` may be `x` or `gate`.
        """

    def all_gather(
        self, rows: Rows, exchange: Exchange, buffer: Tensor, bounds: Sequence[int]
    ) -> None:
        """`Exchange.all_gather` over the step's rows."""

    def all_reduce(self, rows: Rows, exchange: Exchange, buffer: Tensor) -> None:
        """`Exchange.all_reduce` over the step's rows."""

    def record(self, step: Step, forward: Callable[[], None]) -> Callable[[], None]:
        """A call that does what `forward` does, for whatever batch `step` then holds.

        `forward` may only call the kernels above, always the same ones with the same arguments.
        Called outside `record`, a kernel runs at once.
        """

    def sample(self, logits: Tensor, inputs: SamplingInputs) -> PendingSamples:
        """Pick from an f32 buffer's leading rows. Only `PROCESSED` rows change. Not recorded."""
