"""Attention within spans, token types and pools: the reference's values, and the specified bits."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.interface import Attention
from lockstep.kernels.reference import ReferenceKernels
from lockstep.kernels.spans import PoolMode, SpanAttention
from tests.support.cpu import specified
from tests.support.cpu.steps import ints, loaded_step, nans, randn, step_inputs
from tests.support.models.spans import LAYERS

COUNTS = [1, 7, 130, 33, 260]


def whole(kernels, counts, **inputs):
    return loaded_step(kernels, [(0, count, [0]) for count in counts], **inputs)


def attended(kernels, counts, qkv, spans):
    frame = nans(len(qkv) + 1, spans.attention.heads * spans.attention.head_dim + 2)
    kernels.attend_spans(whole(kernels, counts), qkv.clone(), spans, frame[:, 1:-1])
    assert frame[-1].isnan().all() and frame[:, 0].isnan().all() and frame[:, -1].isnan().all()
    return frame[:-1, 1:-1]


@pytest.mark.parametrize("name", LAYERS)
def test_attention_gives_the_references_values(kernels, name):
    spans = LAYERS[name]
    qkv = randn(sum(COUNTS), spans.attention.qkv_width)
    ours, theirs = (attended(each, COUNTS, qkv, spans) for each in (kernels, ReferenceKernels()))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("window", [None, 20])
def test_attention_gives_the_specified_bits(kernels, window):
    qkv, scale = randn(200, 3 * 12), np.float32(0.3)
    out = attended(kernels, [200], qkv, SpanAttention(Attention(1, 1, 12, 0.3, window)))
    q, keys, values = np.split(qkv.numpy(), 3, 1)
    reach = window or 200
    for row in (0, 127, 130, 150, 199):
        seen = range(max(row - reach + 1, 0), min(row + reach, 200))
        with np.errstate(invalid="ignore"):  # the running maximum starts at minus infinity
            expected = specified.attend(q[row] * scale, keys, values, seen, None)
        np.testing.assert_array_equal(out[row].numpy(), expected)


@pytest.mark.parametrize("name", ["plain", "windowed", "biased"])
def test_a_span_has_the_same_bits_alone_and_beside_nans(kernels, name):
    spans = LAYERS[name]
    own = randn(140, spans.attention.qkv_width)
    crowded = torch.cat([nans(5, own.shape[1]), own, nans(3, own.shape[1])])
    alone = attended(CpuKernels(1), [140], own, spans)
    assert torch.equal(attended(kernels, [5, 140, 3], crowded, spans)[5:-3], alone)


def test_part_of_a_span_is_refused(kernels):
    step, spans = loaded_step(kernels, [(2, 5, [0])]), LAYERS["plain"]
    with pytest.raises(ValueError, match="all of a span"):
        kernels.attend_spans(step, randn(3, 192), spans, nans(3, 64))


@pytest.mark.parametrize("mode", get_args(PoolMode))
def test_pools_give_the_references_values_and_keep_a_nan(kernels, mode):
    x, results = randn(30, 19), []
    x[28:, 4] = torch.nan
    for each in (kernels, ReferenceKernels()):
        results.append(nans(4, 19))
        each.pool_rows(whole(each, [1, 20, 7, 2], logit_rows=[0, 3, 21, 28]), x, mode, results[-1])
    torch.testing.assert_close(*results, equal_nan=True)
    assert results[0].isnan().sum() == 1


def test_token_types_pick_their_rows_and_must_be_in_the_table(kernels):
    table, out, step = randn(2, 21), torch.zeros(3, 21), whole(kernels, [3])
    packed, inputs = kernels.pack(table), step_inputs([(0, 3, [0])])
    kernels.add_token_types(step, packed, out)
    step.load(replace(inputs, token_types=ints([0, 1, 1])))
    kernels.add_token_types(step, packed, out)
    assert torch.equal(out, table[0] + table[[0, 1, 1]])
    step.load(replace(inputs, token_types=ints([0, 2, 1])))
    with pytest.raises(ValueError, match="token type"):
        kernels.add_token_types(step, packed, out)
