"""Ranks that divide attention by its spans, against one rank."""

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.interface import Attention, Split
from tests.support.cpu.steps import loaded_step, nans, randn
from tests.support.engine.exchange import run_ranks, shared_memory_exchanges

DIM, GROUP, PAGES = 13, 2, 48
# Each step is (sequence, first position, end) for some sequences.
STEPS = [
    [(0, 0, 1)],
    [(0, 1, 700), (1, 0, 3)],
    [(0, 700, 701)],
    [(1, 3, 4), (0, 701, 702)],
    [(0, 702, 705), (1, 4, 140)],
]


def outputs(layer, threads, exchange):
    split = exchange and Split(exchange, layer.kv_heads)
    held = split.own_kv_heads if split else range(layer.kv_heads)
    own = replace(layer, heads=GROUP * len(held), kv_heads=len(held), split=split)
    kernels, results = CpuKernels(threads), []
    cache = kernels.new_kv_cache(2 * PAGES, 16, len(held), DIM, torch.float16)
    for seed, parts in enumerate(STEPS):
        rows = sum(end - first for _, first, end in parts)
        whole = randn(rows, layer.qkv_width, seed=seed).split(
            [layer.heads * DIM, *[layer.kv_heads * DIM] * 2], 1
        )
        qkv = [
            x.unflatten(1, (layer.kv_heads, -1))[:, held.start : held.stop].flatten(1)
            for x in whole
        ]
        sequences = [(a, b, list(range(s * PAGES, (s + 1) * PAGES))) for s, a, b in parts]
        results.append(nans(rows, layer.heads * DIM))
        kernels.attend(
            loaded_step(kernels, sequences, 16), torch.cat(qkv, 1), own, cache, results[-1]
        )
    return torch.cat(results)


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize(("kv_heads", "ranks"), [(1, 2), (3, 2), (1, 5), (3, 4), (8, 3), (2, 2)])
def test_every_rank_gets_the_bits_of_one(kv_heads, ranks, window):
    layer = Attention(GROUP * kv_heads, kv_heads, DIM, 0.5, window)
    expected = outputs(layer, 1, None)
    results = run_ranks(
        ranks, lambda link: outputs(layer, 1 + link.rank % 2, link), shared_memory_exchanges
    )
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize(
    ("changes", "all_kv_heads", "words"),
    [({}, 5, "kv_heads"), ({}, 0, "all_kv_heads"), ({"sinks": torch.zeros(4)}, 3, "sinks")],
)
def test_a_share_that_does_not_fit_is_refused(changes, all_kv_heads, words):
    kernels, split = CpuKernels(1), Split(shared_memory_exchanges(2)[0], all_kv_heads)
    layer = Attention(4, 2, DIM, 0.5, split=split, **changes)
    cache = kernels.new_kv_cache(1, 16, 2, DIM, torch.float16)
    step = loaded_step(kernels, [(0, 1, [0])], 16)
    with pytest.raises(ValueError, match=words):
        kernels.attend(step, randn(1, layer.qkv_width, seed=0), layer, cache, nans(1, 6 * DIM))
