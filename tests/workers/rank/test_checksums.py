"""A change to any byte that a forward pass reads as a weight is found."""

import random

import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.reference import ReferenceKernels
from lockstep.workers.models.decoder import load_decoder
from lockstep.workers.rank import checksums
from lockstep.workers.rank.checksums import WeightChecksums
from tests.support.engine.groups import bundle_of
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.minifloats import LAYOUTS, minifloat_checkpoint


def changed_parts(sums):
    return [part for part in range(len(sums) + 1) if sums.has_changed(part)]


def test_any_flipped_bit_shows_in_one_part(monkeypatch):
    monkeypatch.setattr(checksums, "PART_BYTES", 8192)
    rng = random.Random(0)
    tensors = [torch.randint(256, (n,), dtype=torch.uint8) for n in (0, 3, 4096, 20_001, 8192)]
    sums = WeightChecksums([*tensors, torch.ones(9, 300).T])
    assert len(sums) > 4 and changed_parts(sums) == []
    for tensor in tensors[1:]:
        for place in (0, len(tensor) - 1, *rng.choices(range(len(tensor)), k=20)):
            bit = 1 << rng.randrange(8)
            tensor[place] ^= bit
            assert len(changed_parts(sums)) == 1
            tensor[place] ^= bit


@pytest.mark.parametrize("kernels", [lambda: CpuKernels(1), ReferenceKernels], ids=["cpu", "torch"])
@pytest.mark.parametrize(
    ("family", "quantization"),
    [("llama", "int4"), ("llama", "ct-nvfp4"), ("gpt2", None), ("mixtral", None)],
)
def test_all_of_a_model_s_weights_are_covered(kernels, family, quantization, tmp_path):
    folder = tiny_checkpoint(family)
    if quantization in LAYOUTS:
        folder, quantization = minifloat_checkpoint(folder, tmp_path, quantization)[0], None
    kernels, bundle = kernels(), bundle_of(folder, quantization=quantization)
    decoder = load_decoder(bundle.model, kernels, kernels.new_step(StepLimits(4, 1, 1, 1, 16)))
    tensors = decoder.resident_tensors()
    assert sum(tensor.nbytes for tensor in tensors) >= decoder.weight_bytes
    sums = WeightChecksums(tensors)
    # These are asked for again, to show that they are the weights themselves and not copies.
    for tensor in decoder.resident_tensors():
        tensor[(-1,) * tensor.dim()] += 1
        assert changed_parts(sums)
        sums = WeightChecksums(tensors)
