import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.interface import Norm, Rows
from lockstep.kernels.reference import ReferenceKernels
from tests.support.cpu.steps import loaded_step, nans, randn, token_rows


def assert_like_reference(kernels, run, tolerance=0.0):
    expected = run(ReferenceKernels())
    assert_close(run(kernels), expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("kind", ["rms", "layer", None])
@pytest.mark.parametrize("width", [3, 64, 577])
@pytest.mark.parametrize(("out", "residual"), [(2, None), (0, None), (2, 1), (0, 1), (1, 1)])
def test_norm(kernels, kind, width, out, residual):
    bias = randn(width, seed=2) if kind == "layer" else None
    norm = kind and Norm(kind, randn(width, seed=1), bias, 1e-5)

    def run(kernels):
        buffers = randn(3, 41, width) + 1
        total = residual and buffers[residual]
        kernels.norm(token_rows(kernels, 40), buffers[0], norm, buffers[out], total)
        return buffers

    assert_like_reference(kernels, run, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_embeddings(kernels, dtype):
    def run(kernels):
        ids = [0, 9, 10, 45, 46, 47, -1, 2**31 - 1]
        step, out = loaded_step(kernels, [(0, 3, [0]), (30, 35, [1])], token_ids=ids), nans(9, 21)
        table = kernels.pack(randn(37, 21).to(dtype))
        kernels.embed_tokens(step, table, out, first_id=10, scale=1.7)
        kernels.add_positions(step, table, out)
        return out

    assert_like_reference(kernels, run)


@pytest.mark.parametrize("logit_rows", [[], [2, 3, 8]])
def test_logit_rows_and_softcap(kernels, logit_rows):
    def run(kernels):
        step, out = loaded_step(kernels, [(0, 9, [0])], logit_rows=logit_rows), nans(4, 501)
        kernels.select_logit_rows(step, randn(9, 501) * torch.logspace(-3, 4, 501), out)
        kernels.softcap(Rows(step, "logits"), out, 30.0)
        return out

    assert_like_reference(kernels, run, 2e-6)
