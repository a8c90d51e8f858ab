"""Long contexts, where many queries share a block. Single queries never do, and are the oracle."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.interface import Attention
from tests.support.cpu.steps import loaded_step, nans, randn

LENGTH, PREFIX = 912, 720
LAYERS = {
    "plain": Attention(1, 1, 16, 0.25),
    "grouped": Attention(6, 2, 32, 1.5),
    "odd, capped": Attention(5, 1, 13, 0.9, softcap=3.0),
    "windowed": Attention(7, 1, 8, 0.5, window=600),
    "latent": Attention(5, 1, 19, 0.5, latent=13),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def new_cache(kernels, layer, pages, size, dtype):
    return kernels.new_kv_cache(pages, size, layer.kv_heads, layer.head_dim, dtype, layer.latent)


def attend(kernels, layer, cache, page_size, qkv, sequences):
    out = nans(len(qkv), layer.heads * layer.value_dim)
    kernels.attend(loaded_step(kernels, sequences, page_size), qkv.clone(), layer, cache, out)
    return out


def same(a, b):
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(a.nan_to_num(), b.nan_to_num())


@each_layer
@pytest.mark.parametrize(
    ("page_size", "dtype"), [(16, torch.bfloat16), (48, torch.float16), (3, torch.float32)]
)
def test_a_long_prompt_has_the_bits_of_decoding(kernels, layer, page_size, dtype):
    qkv = randn(LENGTH, layer.qkv_width, seed=0)
    qkv[800, 0] = qkv[900, -1] = torch.nan  # one query's, and a value that the last tokens see
    pages = list(reversed(range(LENGTH // page_size)))
    cache = new_cache(kernels, layer, len(pages), page_size, dtype)
    whole = attend(kernels, layer, cache, page_size, qkv, [(0, LENGTH, pages)])
    assert whole[:900].isnan().sum() == layer.value_dim
    for at in range(380, LENGTH, 7):
        alone = attend(kernels, layer, cache, page_size, qkv[at : at + 1], [(at, at + 1, pages)])
        assert same(alone[0], whole[at]), at


@each_layer
def test_sequences_behind_one_prefix_have_the_bits_of_each_alone(kernels, layer):
    layer, count, shared = replace(layer, window=layer.window and 560), 64, PREFIX // 16
    qkv = randn(PREFIX + count, layer.qkv_width, seed=1)
    cache = new_cache(kernels, layer, shared + count, 16, torch.float16)
    attend(kernels, layer, cache, 16, qkv[:PREFIX], [(0, PREFIX, list(range(shared)))])
    sequences = [(PREFIX, PREFIX + 1, [*range(shared), shared + s]) for s in range(count)]
    together = attend(kernels, layer, cache, 16, qkv[PREFIX:], sequences)
    for s in range(0, count, 9):
        alone = attend(kernels, layer, cache, 16, qkv[PREFIX + s :][:1], sequences[s : s + 1])
        assert torch.equal(alone[0], together[s]), s


def test_a_chunk_whose_partial_results_are_merged_in_parts_keeps_its_bits():
    """Five tokens see 52 spans each, whose partial results take 66 MiB."""
    layer, length, results = Attention(128, 1, 520, 0.05, latent=512), 52 * 128, []
    filler, pages = replace(layer, heads=1, window=1), list(range(length // 16))
    earlier, chunk = randn(length - 5, filler.qkv_width, seed=3), randn(5, layer.qkv_width, seed=4)
    for kernels in (CpuKernels(1), CpuKernels(2)):
        cache = new_cache(kernels, layer, len(pages), 16, torch.float16)
        for a, b in pairwise([0, 4096, length - 5]):
            attend(kernels, filler, cache, 16, earlier[a:b], [(a, b, pages)])
        results.append(attend(kernels, layer, cache, 16, chunk, [(length - 5, length, pages)]))
    assert torch.equal(*results)


@pytest.mark.parametrize("threads", [16, 17, 37])
def test_several_crews_of_threads_do_each_task_once(threads):
    layer, pages = LAYERS["grouped"], list(range(LENGTH // 16))
    qkv, results = randn(LENGTH, 10 * 32, seed=2), []
    for kernels in (CpuKernels(1), CpuKernels(threads)):
        cache = kernels.new_kv_cache(len(pages), 16, 2, 32, torch.float16)
        cuts = pairwise([0, 1, 3, 40, 700, 701, 730, LENGTH])
        steps = [attend(kernels, layer, cache, 16, qkv[a:b], [(a, b, pages)]) for a, b in cuts]
        results.append(torch.cat(steps))
    assert torch.equal(*results)
