from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.extensions import (
    BLOCK_ROWS,
    AdapterKernels,
    BlockKernels,
    ClampedSwiglu,
    ExpertKernels,
    IntegerKernels,
    IntegerMatrix,
    Routing,
    SharedOutput,
)
from lockstep.kernels.integers import dequantize
from lockstep.kernels.interface import Rows
from lockstep.kernels.reference import ReferenceKernels
from lockstep.kernels.reference.formulas import ACTIVATIONS
from tests.support.cpu.steps import ints, linear, loaded_step, nans, randn, step_inputs, token_rows

REFERENCE = ReferenceKernels()


def integer_matrix(outputs, inputs, bits, group_size, seed=0, ordered=False):
    generator = torch.Generator().manual_seed(seed)
    groups = (outputs, -(-inputs // group_size))
    return IntegerMatrix(
        torch.randint(2**bits, (outputs, inputs), generator=generator, dtype=torch.uint8),
        (randn(*groups, seed=seed) / 2**bits / 4).bfloat16().float(),
        torch.randint(2**bits + 1, groups, generator=generator).float(),
        bits,
        group_size,
        torch.randperm(inputs, generator=generator).int() if ordered else None,
    )


def apply(kernels, x, weight, outputs):
    out = nans(len(x), outputs)
    kernels.linear(token_rows(kernels, len(x)), x, weight, out)
    return out


def test_every_set_is_offered():
    kernels = CpuKernels(1)
    sets = IntegerKernels, BlockKernels, ExpertKernels, AdapterKernels
    assert all(isinstance(kernels, kind) for kind in sets)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_blocks_give_the_bits_of_the_whole(kernels, dtype, quantization):
    matrix, x = randn(2 * BLOCK_ROWS + 5, 70).to(dtype), randn(3, 70)
    whole = kernels.pack(matrix, quantization=quantization)
    joined = kernels.pack_blocks(matrix.split(BLOCK_ROWS), matrix.shape, dtype, quantization)
    assert joined.nbytes == whole.nbytes
    assert torch.equal(*(apply(kernels, x, weight, len(matrix)) for weight in (whole, joined)))


@pytest.mark.parametrize(
    ("blocks", "fault"),
    [
        ([randn(64, 8)], "height of the blocks"),
        ([randn(64, 8), randn(7, 8)], "height of a block"),
        ([randn(6, 8), randn(64, 8)], "only the last block"),
        ([randn(70, 9)], "width of a block"),
        ([randn(70, 8).half()], "must be torch.float32"),
        ([randn(70 * 8)], "must be a matrix"),
    ],
)
def test_blocks_that_do_not_make_the_matrix(kernels, blocks, fault):
    with pytest.raises(ValueError, match=fault):
        kernels.pack_blocks(blocks, (70, 8), torch.float32, None)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("group_size", "ordered"), [(32, False), (64, True), (150, False)])
def test_integers_keep_every_level_and_scale(kernels, bits, group_size, ordered):
    matrix = integer_matrix(37, 150, bits, group_size, ordered=ordered)
    matrix.scales.mul_(2.0 ** torch.arange(-72, 76, 4)[:, None])  # far outside f16's range
    got = apply(kernels, torch.eye(150), kernels.pack_integers(matrix), 37)
    assert_close(got.T, dequantize(matrix), atol=0, rtol=1e-6)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128, 1024])
def test_a_group_s_scale_and_zero_are_stored_once(kernels, bits, group_size):
    weight = kernels.pack_integers(integer_matrix(64, 1024, bits, group_size))
    assert weight.nbytes == 64 * (1024 * bits // 8 + 4 * 1024 // group_size + 4)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("gated", [False, True])
def test_integer_products(kernels, bits, gated):
    matrix, x = integer_matrix(37, 200, bits, 128, ordered=True), randn(13, 200)
    gate = replace(integer_matrix(37, 200, bits, 128, seed=1), order=matrix.order)
    options = {"gate": gate} if gated else {"bias": randn(37)}

    def run(kernels, x):
        return apply(kernels, x, kernels.pack_integers(matrix, activation="silu", **options), 37)

    got, expected = run(kernels, x), run(REFERENCE, x)
    assert (got - expected).norm() < (0.016 if bits == 8 else 0.012) * expected.norm()
    assert torch.equal(run(CpuKernels(1), x[5:6]), got[5:6])


@pytest.mark.parametrize("level", [0, 255])
@pytest.mark.parametrize("ones", [2, 64])
def test_extreme_levels_do_not_saturate(kernels, level, ones):
    """A lone pair has the greatest levels that neighbours may: 63.5 each, which rounds to 64."""
    levels = torch.full((1, 64), level, dtype=torch.uint8)
    matrix = IntegerMatrix(levels, torch.ones(1, 1), torch.full((1, 1), 255.0 - level), 8, 64)
    signs = torch.tensor([[1.0], [-1]])
    got = apply(kernels, signs * (torch.arange(64) < ones), kernels.pack_integers(matrix), 1)
    assert_close(got, signs * ones * (2 * level - 255), atol=0, rtol=0.008)


def mixture(kernels, x, scores, picks, renormalize, integers=False):
    count, hidden = scores.shape[1], x.shape[1]

    def pack(outputs, inputs, seed):
        if integers:
            return kernels.pack_integers(integer_matrix(outputs, inputs, 4, 32, seed, ordered=True))
        weight, gate = randn(2, outputs, inputs, seed=seed) / inputs**0.5
        return kernels.pack(weight, gate=gate, activation="silu")

    ups = kernels.join_experts([pack(50, hidden, seed) for seed in range(count)])
    downs = kernels.join_experts([pack(hidden, 50, 99 + seed) for seed in range(count)])
    rows, routes = token_rows(kernels, len(x)), kernels.new_routes(99, count, picks)
    inner, out = nans(len(x) * picks, 53)[:, 3:], nans(len(x), hidden + 1)[:, 1:]
    kernels.route(rows, scores, routes, Routing(renormalize))
    kernels.expand(rows, x, routes, ups, inner)
    kernels.combine(rows, inner, routes, downs, out)
    return out


@pytest.mark.parametrize(("picks", "renormalize"), [(1, False), (3, True), (3, False), (9, True)])
@pytest.mark.parametrize("integers", [False, True])
def test_experts(kernels, picks, renormalize, integers):
    x, scores = randn(40, 70), (randn(40, 9, seed=1) * 2).round()  # with ties
    scores[:, 4] = -50  # an expert that few or none pick
    options = (picks, renormalize, integers)
    got, expected = mixture(kernels, x, scores, *options), mixture(REFERENCE, x, scores, *options)
    assert (got - expected).norm() < (0.012 if integers else 1e-5) * expected.norm()
    for rows in (slice(0, 0), slice(7, 8), slice(30, 35)):
        assert torch.equal(mixture(CpuKernels(3), x[rows], scores[rows], *options), got[rows])


def test_nan_scores_spoil_only_their_row(kernels):
    x, scores = randn(4, 20), randn(4, 6)
    clean = mixture(kernels, x, scores, 2, True)
    scores[1], scores[2, 0] = torch.nan, torch.nan
    got = mixture(kernels, x, scores, 2, True)
    assert got[1].isnan().all() and torch.equal(got[::3], clean[::3])


@pytest.mark.parametrize("kind", ["tokens", "logits"])
def test_adapters_follow_their_sequences_and_later_loads(kernels, kind):
    sequences = [(0, 3, [0]), (5, 6, [1]), (0, 9, [2]), (0, 2, [3]), (0, 1, [4])]
    inputs = step_inputs(sequences, logit_rows=[2, 3, 12, 15])

    def run(kernels):
        step, adapters = loaded_step(kernels, []), kernels.new_adapters(3, 20, 45, 70)
        x, out = randn(16, 72)[:, 2:], randn(16, 47, seed=1)
        replay = kernels.record(
            step, lambda: kernels.adapt(Rows(step, kind), x, adapters, out[:, 1:-1])
        )
        for slot, rank in [(0, 20), (2, 3), (1, 1), (0, None), (2, 17)]:
            update = rank and (randn(rank, 70, seed=rank) / 8, randn(45, rank, seed=slot))
            adapters.load(slot, update)
            for slots in (ints([2, 0, 2, -1, 1]), None):
                step.load(replace(inputs, adapter_slots=slots))
                replay()
        return out

    got = run(kernels)
    assert_close(got, run(REFERENCE), atol=2e-5, rtol=1e-5)
    assert torch.equal(run(CpuKernels(1)), got)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
@pytest.mark.parametrize("gated", [False, True])
def test_activate_has_the_bits_of_linear(kernels, activation, gated):
    x, (weight, gate) = randn(5, 20), randn(2, 37, 20)
    out, gating = linear(kernels, x, weight), linear(kernels, x, gate) if gated else None
    kernels.activate(token_rows(kernels, 5), out, activation, out, gating)
    fused = linear(kernels, x, weight, activation=activation, gate=gate if gated else None)
    assert torch.equal(out, fused)


def test_bad_calls_are_refused():
    kernels, m = CpuKernels(1), integer_matrix(4, 64, 4, 32, ordered=True)
    step = loaded_step(kernels, [])
    step.load(replace(step_inputs([(0, 3, [0])]), adapter_slots=ints([2])))
    rows, x, pack = Rows(step, "tokens"), randn(3, 8), kernels.pack_integers
    square, adapters = kernels.pack(randn(8, 8)), kernels.new_adapters(2, 4, 8, 8)
    experts, routes = kernels.join_experts([square] * 8), kernels.new_routes(3, 8, 2)
    kernels.route(rows, x, routes, Routing(True))
    calls = {
        "multiple of 32": lambda: pack(replace(m, group_size=48)),
        "number of groups": lambda: pack(replace(m, group_size=64)),
        "height of scales": lambda: pack(replace(m, scales=m.scales[:3])),
        "shape of scales": lambda: pack(replace(m, zeros=m.zeros[:3])),
        "must be finite": lambda: pack(replace(m, scales=m.scales / 0)),
        "below 16": lambda: pack(replace(m, levels=m.levels + 1)),
        "entry of order": lambda: pack(replace(m, order=m.order + 1)),
        "order of its weight": lambda: pack(m, gate=replace(m, order=None)),
        "not a table": lambda: kernels.embed_tokens(step, pack(m), nans(3, 64)),
        "one shape": lambda: kernels.join_experts([square, kernels.pack(randn(8, 9))]),
        "picks": lambda: kernels.new_routes(3, 8, 9),
        "width of scores": lambda: kernels.route(rows, nans(3, 7), routes, Routing(True)),
        "length of the bias": lambda: kernels.route(rows, x, routes, Routing(True, x[0, 1:])),
        "groups must be equal": lambda: kernels.route(rows, x, routes, Routing(True, x[0], 3)),
        "kept_groups": lambda: kernels.route(rows, x, routes, Routing(True, x[0], 2, 3)),
        "only gated": lambda: kernels.join_experts([square], ClampedSwiglu(1, 7)),
        "width of the shared gate": lambda: kernels.combine(
            rows, nans(6, 8), routes, experts, nans(3, 8), SharedOutput(x, x)
        ),
        "width of out must be 72": lambda: kernels.linear_by_head(rows, nans(3, 72), experts, x, 1),
        "a head's matrix": lambda: kernels.linear_by_head(
            rows, x, kernels.join_experts([pack(m)]), x
        ),
        "rows to route": lambda: kernels.route(rows, x, kernels.new_routes(2, 8, 2), Routing(True)),
        "routed rows": lambda: kernels.expand(
            rows, x, kernels.new_routes(3, 8, 1), experts, nans(3, 8)
        ),
        "number of experts": lambda: kernels.expand(
            rows, x, routes, kernels.join_experts([square]), nans(6, 8)
        ),
        "5 rows cannot hold": lambda: kernels.expand(rows, x, routes, experts, nans(5, 8)),
        "3 rows cannot hold": lambda: kernels.combine(rows, x, routes, experts, nans(3, 8)),
        "adapter's rank": lambda: adapters.load(0, (randn(5, 8), randn(8, 5))),
        "width of up": lambda: adapters.load(0, (randn(4, 8), randn(8, 3))),
        "slot must be from 0": lambda: adapters.load(2, None),
        "slot must be from -1": lambda: kernels.adapt(rows, x, adapters, nans(3, 8)),
        "width of gate": lambda: kernels.activate(rows, x, "relu", x, nans(3, 7)),
        "repeated rows": lambda: kernels.softcap(Rows(step, "tokens", 2), x, 1),
        "adapter_slots": lambda: step.load(replace(step_inputs([]), adapter_slots=ints([0]))),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
