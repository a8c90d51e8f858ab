"""Kernels for models that see each sequence whole, such as encoders. They keep no cache.

A span is one sequence of the step, and all of it is there: its `seq_lens` entry is its number of
rows. The step's page table is not read, so one column of zeros will do, with a `page_size` that
holds the longest span. Under `fixed_order` a row's bits depend on its own span alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from torch import Tensor

from lockstep.kernels.inputs import Float32s
from lockstep.kernels.interface import Attention, Step, Weight

# It begins to copy so many of a buffer's first rows to the host. Its result waits for them.
RowReader = Callable[[int], Callable[[], Float32s]]
# "mean_sqrt" divides the sum by the count's root. "weighted_mean" weighs position `p` by `p + 1`.
PoolMode = Literal["first", "last", "mean", "mean_sqrt", "weighted_mean", "max"]


@dataclass(frozen=True)
class SpanAttention:
    """One rank's share of a layer whose queries see both ways within their span."""

    # With a `window`, a query sees the keys that are fewer than `window` rows away, on either side.
    # It has no `sinks`, `latent`, `split`, `query_scales` or `queries_only`.
    attention: Attention
    # The rotary tables have a row for each row of the step, and not for each position in a span.
    # Their owner may refill them between steps.
    rotates_by_row: bool = False
    # f32 [heads, 2 * far + 1]. A score gains `bias[head, far + key - query]`, after the scale and
    # the cap. A key more than `far` rows away counts as `far` away.
    distance_bias: Tensor | None = None


@runtime_checkable
class SpanKernels(Protocol):
    """Runs encoders."""

    def attend_spans(self, step: Step, qkv: Tensor, spans: SpanAttention, out: Tensor) -> None:
        """Norm and rotate Q and K as `Kernels.attend` does, then attend within each span.

        `qkv` is [tokens, attention.qkv_width] and may be overwritten.
        """

    def add_token_types(self, step: Step, table: Weight, out: Tensor) -> None:
        """`out += table[token type]`."""

    def pool_rows(self, step: Step, x: Tensor, mode: PoolMode, out: Tensor) -> None:
        """`out[i]` pools `x` from row `logit_rows[i]` to the last row of that row's sequence.

        `out` does not overlap `x`.
        """

    def row_reader(self, x: Tensor) -> RowReader:
        """What reads this f32 buffer after each step. Its reads are not recorded."""
