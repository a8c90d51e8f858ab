"""Shares of an integer matrix's inputs, against the same columns of the whole."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from lockstep.kernels.extensions import IntegerMatrix
from lockstep.kernels.integers import dequantize
from lockstep.workers.architectures.shares import split_groups
from lockstep.workers.models.blocks.integer_shares import share_inputs


@pytest.mark.parametrize("seed", range(40))
def test_any_share_keeps_every_weight_in_groups_that_the_kernels_take(seed):
    rng = np.random.default_rng(seed)
    inputs = int(rng.integers(100, 700))
    group_size = min(int(rng.choice([32, 96, 128, inputs])), inputs)
    shape = (3, -(-inputs // group_size))
    levels = torch.from_numpy(rng.integers(0, 16, (3, inputs), np.uint8))
    scales, zeros = (
        torch.tensor(x).float() for x in (rng.random(shape), rng.integers(0, 16, shape))
    )
    whole = IntegerMatrix(levels, scales, zeros, 4, group_size)
    columns = rng.permutation(inputs) if seed % 2 else np.arange(inputs)
    unit = int(rng.choice([1, 32]))
    start, stop = unit * np.sort(rng.choice(inputs // unit + 1, 2, replace=False))
    share = share_inputs(columns[start:stop], group_size).of(whole)
    assert dequantize(share).equal(dequantize(whole)[:, columns[start:stop]])
    width = share.levels.shape[1]
    assert share.group_size % 32 == 0 or share.group_size == width
    assert share.scales.shape == share.zeros.shape == (3, -(-width // share.group_size))


@pytest.mark.parametrize(
    ("inputs", "ranks", "group_sizes"),
    [
        (28_672, 8, {128}),
        (11_008, 4, {128}),
        (768, 2, {128}),
        (768, 4, {64, 128}),
        (768, 8, {32, 64, 96}),
    ],
)
def test_real_mlps_are_divided_evenly_with_no_padding(inputs, ranks, group_sizes):
    bounds = split_groups(inputs, ranks, 128)
    shares = [share_inputs(np.arange(*ends), 128) for ends in pairwise(bounds)]
    assert {share.group_size for share in shares} == group_sizes
    assert all(s.order is None and len(s.columns) < 1.07 * inputs / ranks for s in shares)


@pytest.mark.parametrize(("ranks", "most"), [(2, 1.5), (4, 1.75), (8, 2.25)])
def test_the_layers_of_an_act_order_model_have_few_widths(ranks, most):
    """The attention of Llama-3-70B, in groups of 128."""
    rng, own = np.random.default_rng(0), 8192 // ranks
    widths = {len(share_inputs(rng.permutation(8192)[:own], 128).columns) for _ in range(80)}
    assert len(widths) <= 2 and max(widths) <= most * own
