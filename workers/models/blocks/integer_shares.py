"""Cuts an integer matrix by its inputs. Every level keeps the scale and zero point that it had."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.extensions import IntegerMatrix
from lockstep.workers.architectures.projections import Indices
from lockstep.workers.architectures.shares import SMALLEST_GROUP


@dataclass(frozen=True)
class InputShare:
    """Some columns of an integer matrix, laid out in groups of one size again."""

    columns: Indices  # the whole matrix's column for each of the share's
    group_size: int
    # The rank's input for each column, if the groups are padded. A repeat of one is padding.
    order: Indices | None = None

    def of(self, whole: IntegerMatrix) -> IntegerMatrix:
        """The share as a matrix of its own, on the device of `whole`."""

        def sent(indices: Indices) -> Tensor:
            return torch.from_numpy(indices.astype(np.int32)).to(whole.levels.device)

        groups = self.columns // whole.group_size
        own_groups = sent(groups[:: self.group_size])
        share = IntegerMatrix(
            levels=whole.levels.index_select(1, sent(self.columns)),
            scales=whole.scales.index_select(1, own_groups),
            zeros=whole.zeros.index_select(1, own_groups),
            bits=whole.bits,
            group_size=self.group_size,
        )
        if self.order is None:
            return share
        # A level that equals its zero point is a weight of exactly 0.
        zeros = whole.zeros.to(torch.uint8).index_select(1, sent(groups))
        is_padding = sent(np.diff(self.order, prepend=-1)) == 0
        levels = torch.where(is_padding, zeros, share.levels)
        return replace(share, levels=levels, order=sent(self.order))


def share_inputs(columns: Indices, group_size: int) -> InputShare:
    """The layout for a rank whose `i`-th input multiplies column `columns[i]` of a matrix."""
    groups = columns // group_size
    if not len(starts := _starts(groups)):
        return InputShare(columns, len(columns))
    # A cut inside a group leaves smaller groups, which repeat their scales.
    if (size := math.gcd(group_size, *starts.tolist())) % SMALLEST_GROUP == 0:
        return InputShare(columns, size)
    # Act-order, or a cut at an odd place, leaves the rank an uneven part of each group.
    by_group = groups.argsort(kind="stable")
    parts = np.split(by_group, _starts(groups[by_group]))
    order = np.concatenate([_padded(part, SMALLEST_GROUP) for part in parts])
    # A GPU compiles its matmul for each width, so layers should agree on a few widths.
    order = _padded(order, -(-len(columns) // (4 * SMALLEST_GROUP)) * SMALLEST_GROUP)
    return InputShare(columns[order], SMALLEST_GROUP, order)


def _starts(groups: Indices) -> Indices:
    """Where each run of equal values but the first begins."""
    return np.flatnonzero(np.diff(groups)) + 1


def _padded(indices: Indices, unit: int) -> Indices:
    return np.pad(indices, (0, -len(indices) % unit), "edge")
