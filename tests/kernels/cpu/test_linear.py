import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.reference import ReferenceKernels
from lockstep.kernels.reference.formulas import ACTIVATIONS
from tests.support.cpu.steps import linear, loaded_step, nans, randn

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FORMATS = [*((dtype, None) for dtype in DTYPES), (torch.bfloat16, "int8"), (torch.float32, "int4")]
REFERENCE = ReferenceKernels()


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())


def stored_matrix(kernels, weight, quantization=None):
    """A packed matrix, read back through the embedding kernel."""
    out = nans(*weight.shape)
    step = loaded_step(kernels, [(0, len(weight), [0])], token_ids=range(len(weight)))
    kernels.embed_tokens(step, kernels.pack(weight, quantization=quantization), out)
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (0, 5, 3), (3, 0, 7), (2, 67, 33), (61, 130, 1501)])
def test_matches_the_reference(kernels, dtype, shape):
    rows, outputs, inputs = shape
    x, bias = randn(rows, inputs + 3)[:, 3:], randn(outputs, seed=2).to(dtype)
    weight = (randn(outputs, inputs, seed=1) / inputs**0.5).to(dtype)
    expected = linear(REFERENCE, x, weight, bias)
    assert_close(linear(kernels, x, weight, bias), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_over_the_whole_range(kernels, activation):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, -200, 200, 1e4, torch.nan])])
    got = linear(kernels, torch.ones(1, 1), x[:, None], activation=activation)[0]
    expected = ACTIVATIONS[activation](x.double()).float()
    assert_close(got, expected, atol=1e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gate_and_transposed_weights(kernels, dtype):
    x, both = randn(7, 45), randn(45, 74, seed=1).to(dtype).T
    options = {"gate": both[1::2], "activation": "silu"}
    expected = linear(REFERENCE, x, both[::2], **options)
    assert_close(linear(kernels, x, both[::2], **options), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
@pytest.mark.parametrize("gated", [False, True])
def test_no_bit_depends_on_rows_threads_or_columns(kernels, dtype, quantization, gated):
    x, (weight, gate) = randn(130, 1100), (randn(2, 75, 1100, seed=1) / 30).to(dtype)

    def run(kernels, rows, columns):
        options = {"gate": gate[columns] if gated else None, "quantization": quantization}
        return linear(kernels, x[rows], weight[columns], activation="gelu", **options)

    whole = run(kernels, slice(None), slice(None))
    for count in range(1, 15):
        rows, columns = slice(9 * count - 9, 10 * count - 9), slice(3 * count, 75 - count)
        assert torch.equal(run(CpuKernels(count % 3 + 1), rows, columns), whole[rows, columns])


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
def test_one_row_of_a_large_matrix_has_the_bits_of_many(kernels, dtype, quantization):
    """It runs in the widest strips, and here some panels are left over."""
    x, weight = randn(5, 64), randn(131 * 32, 64, seed=1).to(dtype)
    alone, whole = (linear(kernels, rows, weight, quantization=quantization) for rows in (x[:1], x))
    assert torch.equal(alone, whole[:1])


def test_every_f16_and_bf16_value_is_read_exactly(kernels):
    for dtype in DTYPES[1:]:
        weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).reshape(256, 256)
        assert_close(stored_matrix(kernels, weight), weight.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("quantization", "bound"), [("int8", 0.008), ("int4", 0.076)])
def test_quantized_products(kernels, quantization, bound):
    x, weight, bias = randn(9, 333), randn(50, 333, seed=1) * 0.02, randn(50, seed=2) * 0.1
    stored = stored_matrix(kernels, weight, quantization)
    assert relative_error(stored, weight) < bound
    got = linear(kernels, x, weight, bias, quantization=quantization)
    assert relative_error(got, x @ stored.T + bias) < (0.009 if quantization == "int8" else 0.007)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("sign", [1, -1])
def test_integer_sums_do_not_saturate(kernels, quantization, sign):
    weight = torch.ones(3, 64) * torch.tensor([[1], [-1], [0]])
    weight[:, ::32] *= -1
    got = linear(kernels, sign * torch.ones(1, 64), weight, quantization=quantization)
    # Under int8 both sides have levels near 45, so each may be rounded by one part in 90.
    assert_close(got[0], sign * torch.tensor([60.0, -60.0, 0.0]), atol=1e-4, rtol=2 / 90)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_an_outlier_spoils_only_its_own_group(kernels, quantization):
    x, weight = randn(4, 256), randn(40, 256, seed=1)
    weight[:, :32] = 0
    plain = linear(kernels, x, weight, quantization=quantization)
    x[:, 5] = 1000
    assert relative_error(linear(kernels, x, weight, quantization=quantization), plain) < 1e-4


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_and_stays_in_its_row(kernels, quantization, poison):
    x, weight = randn(5, 70), randn(20, 70, seed=1)
    x[2, 40] = weight[7, 3] = poison
    expected = torch.ones(5, 20, dtype=torch.bool)
    expected[2] = expected[:, 7] = False
    assert torch.equal(linear(kernels, x, weight, quantization=quantization).isfinite(), expected)


@pytest.mark.parametrize(("quantization", "bits"), [(None, 16), ("int8", 8.5), ("int4", 5)])
def test_size(isa, quantization, bits):
    kernels = CpuKernels(1, pack_weights=False)
    packed = kernels.pack(randn(64, 128).bfloat16(), quantization=quantization)
    assert packed.nbytes == 64 * 128 * bits / 8
