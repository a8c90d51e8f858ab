"""KV pages in 8-bit floats. They hold what f32 pages would, had their inputs been rounded first."""

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.reference import ReferenceKernels
from tests.kernels.cpu.test_attention import LAYERS, LENGTH, Harness, random_qkv
from tests.support.cpu.steps import nans
from tests.support.fp8_pages import FP8_TYPES, check_rounding

each_type = pytest.mark.parametrize("dtype", FP8_TYPES, ids=str)


@each_type
def test_a_value_becomes_the_nearest_that_the_type_has(kernels, dtype):
    check_rounding(kernels, dtype)
    check_rounding(ReferenceKernels(), dtype)


@each_type
@pytest.mark.parametrize("name", ["plain", "wide group", "odd", "latent"])
def test_the_bits_are_those_of_f32_pages_of_the_rounded_values(kernels, dtype, name):
    """The golden hashes hold f32 pages to the same bits on every instruction set, and so these."""
    layer = replace(LAYERS[name], rotary=None, k_norm=None)
    qkv, queries = random_qkv(layer), layer.heads * layer.head_dim
    rounded = torch.cat([qkv[:, :queries], qkv[:, queries:].to(dtype).float()], 1)
    expected = Harness(kernels, layer).whole(rounded)
    assert torch.equal(Harness(kernels, layer, dtype=dtype).whole(qkv), expected)
    harness = Harness(CpuKernels(3), layer, page_size=5, dtype=dtype)
    harness.whole(nans(*qkv.shape))
    for first, end in ((0, 130), (130, LENGTH - 1), (LENGTH - 1, LENGTH)):
        assert torch.equal(harness.step((0, qkv, first, end))[0], expected[first:end])
