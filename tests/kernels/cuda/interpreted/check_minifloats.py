"""FP8 and FP4 weights: their decoding, their products and their fallback."""

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.triton import matmul, unpacking
from lockstep.kernels.minifloats import unpacked
from tests.support.cuda import minifloats
from tests.support.cuda.interpreted_gpu import InterpretedGpu
from tests.support.marks import slow
from tests.support.models.minifloats import minifloat_matrix

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def kernels(dtype=torch.bfloat16, **options):
    return CudaKernels(InterpretedGpu(), dtype, attention_backend="triton_attn", **options)


@pytest.mark.parametrize(("bits", "group_size"), [(8, 352), (4, 16), (4, 32)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_code_is_exact_under_every_scale_that_nvfp4_has(dtype, bits, group_size):
    w = replace(minifloat_matrix(0, 32, 352, bits, group_size), factors=torch.ones(32))
    if bits == 4:
        w.scales.view(-1)[:144] = torch.arange(104, 248)
        w.factors[:] = 2.0**-4
    back_end, out = kernels(dtype), torch.empty(32, 352, dtype=dtype)
    unpacking.dequantize(back_end._weights.matrices(back_end.pack_minifloats(w)), 0, out)
    assert len(w.codes.unique()) >= 254 and out.equal(unpacked(w).to(dtype))


@pytest.mark.parametrize("dtype", [DTYPES[0], *map(slow, DTYPES[1:])], ids=str)
def test_products(dtype, caplog):
    minifloats.check_products(kernels(dtype), counts=(3,))
    assert "failed its self-check" not in caplog.text


def test_many_rows_go_through_cublas():
    minifloats.check_products(kernels(), counts=(513,), shapes=[(4, 16, 48)])


@pytest.mark.parametrize("shape", [(8, 32, 80), (4, 16, 80)])
def test_fixed_order_gives_the_same_bits_with_any_rows(shape, caplog):
    minifloats.check_fixed_order(kernels(deterministic=True), (1, 17), shape)
    assert "failed its self-check" not in caplog.text


def test_a_kernel_that_leaves_out_the_factors_falls_back(monkeypatch, caplog):
    right = matmul.matmul

    def wrong(p, tile, tiling):
        factors = p.w.factors.mean().repeat(len(p.w.factors))
        right(replace(p, w=replace(p.w, factors=factors)), tile, tiling)

    back_end = kernels()
    monkeypatch.setattr(matmul, "matmul", wrong)
    minifloats.check_products(back_end, counts=(3,), shapes=[(8, 32, 80), (4, 32, 80)])
    assert "PyTorch replaces it" in caplog.text
