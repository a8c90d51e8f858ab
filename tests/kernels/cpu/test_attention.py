import itertools
import random
from dataclasses import replace

import psutil
import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.interface import Attention, Norm, Rotary
from lockstep.kernels.reference import ReferenceKernels
from tests.support.cpu.steps import ints, loaded_step, nans, randn, step_inputs

LENGTH = 300  # three spans
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def rotary(pairs, interleaved=False):
    angles = randn(LENGTH, pairs, seed=5) * 3
    return Rotary(angles.cos(), angles.sin(), interleaved)


def head_norm(dim, seed):
    return Norm("rms", 1 + randn(dim, seed=seed) / 4, None, 1e-6)


LAYERS = {
    "plain": Attention(2, 2, 64, 0.125),
    "grouped": Attention(6, 2, 32, 0.3, rotary=rotary(16)),
    "wide group": Attention(7, 1, 80, 0.1, window=150, rotary=rotary(10, interleaved=True)),
    "odd": Attention(4, 2, 13, 0.9, 5, 3.0, rotary(3), head_norm(13, 1), head_norm(13, 2)),
    "sinks": Attention(6, 2, 24, 0.3, window=140, sinks=4 + 3 * randn(6), clip=1.5),
    "normed values": Attention(
        heads=2,
        kv_heads=1,
        head_dim=512,
        scale=0.04,
        rotary=replace(rotary(64), gap=192),
        v_norm=head_norm(512, 3),
        query_scales=1 + randn(LENGTH) / 4,
    ),
    "latent": Attention(7, 1, 75, 0.2, rotary=rotary(7, interleaved=True), latent=61),
    "window of one": Attention(1, 1, 1, 1.0, window=1),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def random_qkv(layer, length=LENGTH, seed=0):
    return randn(length, layer.qkv_width, seed=seed)


class Harness:
    """One layer and its cache."""

    def __init__(self, kernels, layer, page_size=16, dtype=torch.float32, sequences=1):
        self.kernels, self.layer, self.page_size = kernels, layer, page_size
        per_sequence = -(-LENGTH // page_size)
        count = sequences * per_sequence
        shape = (layer.kv_heads, layer.head_dim, dtype, layer.latent)
        self.cache = kernels.new_kv_cache(count, page_size, *shape)
        shuffled = random.Random(0).sample(range(count), count)
        self.pages = [shuffled[s::sequences] for s in range(sequences)]

    def step(self, *parts):
        """Each part is (sequence, its whole qkv, first, end). Gives each part's output."""
        sequences = [(first, end, self.pages[s]) for s, _, first, end in parts]
        qkv = torch.cat([values[first:end] for _, values, first, end in parts])
        out = nans(len(qkv), self.layer.heads * self.layer.value_dim)
        step = loaded_step(self.kernels, sequences, self.page_size)
        self.kernels.attend(step, qkv, self.layer, self.cache, out)
        return out.split([end - first for _, _, first, end in parts])

    def whole(self, qkv):
        return self.step((0, qkv, 0, len(qkv)))[0]


@each_layer
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_reference(kernels, layer, dtype):
    qkv = random_qkv(layer)
    expected = Harness(ReferenceKernels(), layer, dtype=dtype).whole(qkv)
    # A normed key may differ in its last bit, and then round to the other 16-bit neighbour.
    tolerance = 5e-3 if (layer.k_norm or layer.v_norm) and dtype != torch.float32 else 2e-5
    assert_close(Harness(kernels, layer, dtype=dtype).whole(qkv), expected, atol=tolerance, rtol=0)


@each_layer
@pytest.mark.parametrize(("page_size", "threads"), [(1, 1), (3, 2), (8, 3), (16, 1), (48, 4)])
def test_no_bit_depends_on_chunks_pages_threads_or_stale_slots(kernels, layer, page_size, threads):
    dtype = DTYPES[threads % 3]
    qkv, other = random_qkv(layer), random_qkv(layer, seed=1)
    expected = Harness(kernels, layer, 256, dtype).whole(qkv)
    harness = Harness(CpuKernels(threads), layer, page_size, dtype, sequences=2)
    harness.whole(nans(*qkv.shape))
    cuts = [0, 1, 2, 5, 70, 127, 128, 129, 131, 255, 256, 257, 290, 291, 299, LENGTH]
    for index, (first, end) in enumerate(itertools.pairwise(cuts)):
        mates = [(1, other, 0, 9)] if index % 3 == 0 else []
        assert torch.equal(harness.step(*mates, (0, qkv, first, end))[-1], expected[first:end])


@each_layer
@pytest.mark.parametrize("page_size", [1, 16, 24])
def test_shared_prefixes_change_no_bit(kernels, layer, page_size):
    """A tree of prefixes, first filled in the step that reads them, and then decoded from."""
    forks = [(0, 0), (0, 288), (0, 144), (2, 240), (0, 48), (3, 288), (0, 288)]
    harness = Harness(kernels, layer, page_size, torch.float16, len(forks))
    qkvs = [random_qkv(layer, LENGTH - s, seed=s) for s in range(len(forks))]
    for s, (parent, shared) in enumerate(forks):
        qkvs[s][:shared] = qkvs[parent][:shared].clone()
        harness.pages[s][: shared // page_size] = harness.pages[parent][: shared // page_size]
    prefill = harness.step(*((s, q, forks[s][1], len(q) - 1) for s, q in enumerate(qkvs)))
    decode = harness.step(*((s, q, len(q) - 1, len(q)) for s, q in enumerate(qkvs)))
    for s, qkv in enumerate(qkvs):
        alone = Harness(kernels, layer, dtype=torch.float16).whole(qkv)
        assert torch.equal(torch.cat([prefill[s], decode[s]]), alone[forks[s][1] :])


@pytest.mark.parametrize("window", [1, 5, 16, 150])
@pytest.mark.parametrize(("page_size", "threads"), [(1, 1), (3, 4), (16, 1), (16, 4), (16, None)])
def test_a_layer_reads_its_own_table_and_no_page_that_was_given_back(window, page_size, threads):
    kernels = CpuKernels(threads) if threads else ReferenceKernels()
    layer = replace(LAYERS["grouped"], window=window, table=2)
    qkvs, width = [random_qkv(layer, seed=seed) for seed in range(2)], -(-LENGTH // page_size)
    whole = Harness(kernels, replace(layer, table=0), page_size, sequences=2)
    cache = kernels.new_kv_cache(1 + 2 * width, page_size, 2, 32, torch.float32)
    step = kernels.new_step(StepLimits(2 * LENGTH, 2, 2, width, page_size, page_tables=3))

    def attend(qkv, sequences):
        inputs, out = step_inputs(sequences), nans(len(qkv), 6 * 32)
        zeros = 0 * inputs.page_table
        more_tables = ints([zeros, inputs.page_table])
        step.load(replace(inputs, page_table=zeros, more_tables=more_tables))
        kernels.attend(step, qkv, layer, cache, out)
        return out

    attend(nans(page_size, qkvs[0].shape[1]), [(0, page_size, [0])])
    for first, end in itertools.pairwise([0, 1, 70, 128, 129, 160, 165, 277, 298, 299, LENGTH]):
        gone = max(0, first + 1 - window) // page_size
        held = [[0] * gone + list(range(1 + s * width, 1 + (s + 1) * width))[gone:] for s in (0, 1)]
        got = attend(torch.cat([q[first:end] for q in qkvs]), [(first, end, row) for row in held])
        expected = whole.step(*((s, q, first, end) for s, q in enumerate(qkvs)))
        assert torch.equal(got, torch.cat(expected))


@each_layer
def test_queries_alone_read_what_another_layer_wrote_and_write_nothing(kernels, layer):
    qkv, harness = random_qkv(layer), Harness(kernels, layer)
    expected = harness.whole(qkv)
    harness.layer = replace(layer, queries_only=True)
    for first in (0, LENGTH - 1):
        [got] = harness.step((0, qkv[:, : harness.layer.qkv_width], first, LENGTH))
        assert torch.equal(got, expected[first:])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"sinks": randn(3)}, "sinks"),
        ({"query_scales": randn(LENGTH - 1)}, "length"),
        ({"rotary": replace(rotary(16), gap=33)}, "rotary_gap"),
        ({"clip": -1.0}, "clip"),
        ({"queries_only": True}, "qkv"),
    ],
)
def test_a_variant_that_does_not_fit_is_refused(change, named):
    with pytest.raises(ValueError, match=named):
        Harness(CpuKernels(1), replace(LAYERS["plain"], **change)).whole(
            random_qkv(LAYERS["plain"])
        )


@pytest.mark.parametrize("page_size", [3, 16])
def test_layers_of_two_shapes_take_turns_in_the_pages_of_one_cache(kernels, page_size):
    wide, narrow = (Harness(kernels, LAYERS[x], page_size, sequences=2) for x in ("plain", "odd"))
    qkvs = [random_qkv(harness.layer) for harness in (wide, narrow)]
    expected = [harness.whole(qkv) for harness, qkv in zip((wide, narrow), qkvs, strict=True)]
    narrow.cache = kernels.narrow_kv_cache(wide.cache, 2, 13)
    for first, end in ((0, 200), (200, LENGTH)):
        for s, harness in enumerate((wide, narrow)):
            assert torch.equal(harness.step((s, qkvs[s], first, end))[0], expected[s][first:end])
    with pytest.raises(ValueError, match="a token's values"):
        kernels.narrow_kv_cache(wide.cache, 3, 43)


def test_a_table_that_the_step_lacks_is_refused():
    kernels, layer = CpuKernels(1), LAYERS["plain"]
    with pytest.raises(ValueError, match="table"):
        Harness(kernels, replace(layer, table=1)).whole(random_qkv(layer))
    step = kernels.new_step(StepLimits(8, 1, 1, 1, 16, page_tables=2))
    with pytest.raises(ValueError, match="more_tables"):
        step.load(step_inputs([(0, 4, [0])]))


def test_a_share_of_the_heads_has_the_bits_of_the_whole(kernels):
    layer = LAYERS["grouped"]
    qkv = random_qkv(layer)
    whole = Harness(kernels, layer).whole(qkv)
    share = qkv.unflatten(1, (10, 32))[:, [4, 5, 7, 9]].flatten(1)
    got = Harness(kernels, replace(layer, heads=2, kv_heads=1)).whole(share)
    assert torch.equal(got, whole[:, 4 * 32 :])


@each_layer
def test_a_nan_reaches_only_the_queries_that_see_it(kernels, layer):
    qkv = random_qkv(layer)
    clean = Harness(kernels, layer).whole(qkv)
    qkv[131] = torch.nan
    got = Harness(kernels, layer).whole(qkv)
    end = 131 + (layer.window or LENGTH)
    assert got[131:end].isnan().all()
    assert torch.equal(got[:131], clean[:131]) and torch.equal(got[end:], clean[end:])


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_values_round_to_nearest_and_f16_saturates(kernels, dtype):
    exact = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    exact = exact[exact.abs() < 1e38]
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties * 1.0001, torch.tensor([1e6, -1e6, torch.nan])])
    values = torch.nn.functional.pad(values, (0, -len(values) % 1024)).reshape(-1, 1024)
    qkv = torch.cat([torch.zeros(len(values), 2048), values], 1)
    got = Harness(kernels, Attention(1, 1, 1024, 1.0, window=1), dtype=dtype).whole(qkv)
    limit = torch.finfo(dtype).max
    assert_close(got, values.clamp(-limit, limit).to(dtype).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.measures
def test_pages_cost_memory_only_once_written():
    kernels, process = CpuKernels(1), psutil.Process()
    before = process.memory_info().rss
    cache = kernels.new_kv_cache(2**17, 16, 2, 64, torch.float16)  # 1 GiB
    step = loaded_step(kernels, [(0, 1024, range(0, 2**17, 2**11))], 16)
    kernels.attend(step, randn(1024, 384), LAYERS["plain"], cache, nans(1024, 128))
    assert process.memory_info().rss - before < 2**26
