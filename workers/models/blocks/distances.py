"""MPNet's bias on attention, which it learns for buckets of the distance from a query to a key."""

from bisect import bisect_right

import torch
from torch import Tensor

BUCKETS = 32
# Where each bucket of one side begins. From 8 on they grow by the root of 2. Three lie on powers of
# two, where a logarithm could round either way, so they are written out.
_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


def distance_bias(table: Tensor) -> Tensor:
    """From [BUCKETS, heads] to `SpanAttention.distance_bias`. Later keys have the upper half."""
    aheads = range(-_STARTS[-1], _STARTS[-1] + 1)
    buckets = [bisect_right(_STARTS, abs(n)) - 1 + len(_STARTS) * (n > 0) for n in aheads]
    return table[torch.tensor(buckets)].T
