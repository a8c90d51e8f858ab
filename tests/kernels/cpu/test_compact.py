"""16-bit weights that are held in 12 bits give the bits of those that are not."""

import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.extensions import Routing
from tests.support.cpu.steps import linear, loaded_step, nans, randn, token_rows

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture
def plain(isa):
    return CpuKernels(1, pack_weights=False)


def bell(*shape, seed=1):
    """Like a trained matrix, with enough tiny and huge weights that most panels have some."""
    weight, chance = randn(*shape, seed=seed) * 0.02, randn(*shape, seed=seed + 100)
    return (weight * torch.where(chance > 3.5, 3e4, 1.0) * (chance > -3.5)).bfloat16()


def bits_a_weight(packed, weight):
    return 8 * packed.nbytes / weight.numel()


def table_rows(kernels, table, shape):
    step, out = loaded_step(kernels, [(0, shape[0], [0])], token_ids=range(shape[0])), nans(*shape)
    kernels.embed_tokens(step, table, out)
    return out


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("gated", [False, True])
def test_products_have_the_same_bits_at_every_height(kernels, plain, dtype, gated):
    x, (weight, gate) = randn(60, 208), bell(2, 352, 208).to(dtype)
    options = {"gate": gate, "activation": "silu"} if gated else {}
    expected, packed = linear(plain, x, weight, **options), kernels.pack(weight, **options)
    assert 12 < bits_a_weight(packed, weight) / (1 + gated) < 12.7
    for rows in (*range(1, 15), 19, 60):
        kernels.linear(token_rows(kernels, rows), x, packed, out := nans(rows, 352))
        assert_same(out, expected[:rows])


@pytest.mark.parametrize("inputs", [768, 784, 3088])
def test_sums_and_exceptions_carry_on_from_one_stretch_to_the_next(kernels, plain, inputs):
    """Several tiles of rows take 192 to 1,536 inputs at a time."""
    x, weight, bias = randn(53, inputs), bell(96, inputs), randn(96, seed=3)
    weight[::9, 383::384], weight[::7, 384::384] = 3e4, -3e4
    expected, packed = linear(plain, x, weight, bias=bias), kernels.pack(weight, bias=bias)
    assert packed.nbytes < plain.pack(weight, bias=bias).nbytes
    for rows in (7, 12, 13, 53):
        kernels.linear(token_rows(kernels, rows), x, packed, out := nans(rows, 96))
        assert_same(out, expected[:rows])


def test_every_bf16_value_comes_back_from_a_packed_table(kernels):
    weight = (randn(2048, 1024) * 0.02).bfloat16()
    weight[:, 300:332] = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(2048, 32)
    table = kernels.pack_blocks(weight.split(1024), weight.shape, weight.dtype, None)
    assert bits_a_weight(table, weight) < 13
    assert_same(table_rows(kernels, table, weight.shape), weight.float())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [2.0**-130, 2.0**-22, 1, 2.0**120])
def test_exceptions_at_any_place_and_size(kernels, plain, dtype, size):
    """The last panel is not full, and exceptions lie at both ends of panels and side by side."""
    x, weight = randn(3, 64), (randn(2047, 64).sign() * (1 + randn(2047, 64, seed=1).abs()) * size)
    for row, value in enumerate([torch.nan, torch.inf, -torch.inf, -0.0, 2.0**-133, 2.0**15]):
        weight[row * 31, [0, 1, 2, 63 - row]] = value
    weight = weight.bfloat16().to(dtype)
    packed = kernels.pack(weight)
    assert bits_a_weight(packed, weight) < 13.5
    assert_same(table_rows(kernels, packed, weight.shape), weight.float())
    assert_same(linear(kernels, x, weight), linear(plain, x, weight))


def one_fine_f16():
    weight = bell(64, 128).half()
    weight[-1, -1] = 0.02
    return weight


@pytest.mark.parametrize(
    "weight",
    [
        pytest.param((randn(64, 128) * 10 ** (3 * randn(64, 128, seed=1))).bfloat16(), id="wide"),
        pytest.param(bell(64, 128).relu(), id="pruned"),
        pytest.param(bell(64, 136), id="ragged"),
        pytest.param(one_fine_f16(), id="an f16 that is no bf16"),
    ],
)
def test_a_matrix_that_would_not_pack_well_stays_as_it_is(kernels, weight):
    packed = kernels.pack(weight)
    assert packed.nbytes == weight.nbytes
    assert_same(table_rows(kernels, packed, weight.shape), weight.float())


@pytest.mark.parametrize("height", [96, 9600])  # The second frees whole huge pages.
def test_the_memory_that_packing_frees_is_clean_for_the_next_matrix(kernels, height):
    weight = bell(96, 1024).repeat(height // 96, 1)
    packed = kernels.pack(weight)
    zeros = kernels.pack(torch.zeros(1, height * 32))  # It writes only one column of its panel.
    assert not any(region.any() for region in kernels.memory_of(zeros))
    assert sum(region.nbytes for region in kernels.memory_of(packed)) == packed.nbytes
    assert_same(table_rows(kernels, packed, (96, 1024)), weight[:96].float())


def test_packed_and_plain_experts_mix(kernels, plain):
    scores, x = randn(40, 3), randn(80, 128, seed=2)
    weights = [bell(64, 128), bell(64, 128).relu(), bell(64, 128, seed=3)]

    def mixed(kernels):
        rows, routes, out = token_rows(kernels, 40), kernels.new_routes(40, 3, 2), nans(40, 64)
        kernels.route(rows, scores, routes, Routing(True))
        kernels.combine(
            rows, x, routes, kernels.join_experts(list(map(kernels.pack, weights))), out
        )
        return out

    assert [kernels.pack(weight).nbytes < weight.nbytes for weight in weights] == [
        True,
        False,
        True,
    ]
    assert_same(mixed(kernels), mixed(plain))
