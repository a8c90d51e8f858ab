"""Families on the Triton kernels against `transformers` itself, at drawn shapes."""

import pytest
import torch

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.protos.config import ModelConfig
from lockstep.workers.loading.resolve import resolve_model
from tests.support.cuda.interpreted_gpu import SharedGpu
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import decoder_logits, random_tokens
from tests.support.models.drawn import DRAWN_ATOL, DRAWN_FAMILIES, drawn_settings
from tests.workers.architectures.test_families import LENGTH, assert_matches_transformers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("trusted_kernels")]


@pytest.mark.parametrize("family", DRAWN_FAMILIES)
@pytest.mark.parametrize("ranks", [1, 2], ids=["one rank", "two ranks"])
def test_logits_past_every_window_and_chunk(family, ranks):
    folder, gpu = tiny_checkpoint(family, **drawn_settings(family, 0)), SharedGpu()
    model = resolve_model(ModelConfig(str(folder), max_model_len=LENGTH))

    def kernels():
        return CudaKernels(gpu, torch.float32, enforce_eager=True)

    logits = decoder_logits(model, kernels, random_tokens(LENGTH, VOCAB_SIZE), ranks)
    assert_matches_transformers(logits, folder, DRAWN_ATOL)
