"""Every family, encoder and tower in bfloat16 on fake CUDA tensors.

The interpreter's card is the host, and most of its models are float32. So only this shows a tensor
that was left on the host, or one whose type a kernel does not take.
"""

import json
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.inputs import StepLimits
from lockstep.protos.config import ModelConfig
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.loading.vision import tower_layout
from lockstep.workers.models.decoder import load_decoder
from tests.support.cpu.golden_models import FAMILIES
from tests.support.cuda.fake_gpu import NoBlockingCopies, fake_gpu, translate_launches
from tests.support.models import vision
from tests.support.models.poolers import random_pooler

pytestmark = pytest.mark.slow

ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert", "nomic_bert")


def kernels_of_a_step(folder):
    """Run a prompt, and any tower, and name the kernels that Triton has found well typed."""
    model = resolve_model(ModelConfig(str(folder), dtype="bfloat16", load_format="dummy"))
    if model.vision:
        model = replace(model, vision=replace(model.vision, max_tokens=4))
    tower = tower_layout(model, 16)
    with fake_gpu((8, 6)) as gpu:
        kernels = CudaKernels(gpu, torch.bfloat16, attention_backend="triton_attn")
        step = kernels.new_step(StepLimits(16, 2, 2, 1, 16, pictures=tower is not None))
        decoder = load_decoder(model, kernels, step, tower=tower)
        caches = decoder.new_caches(2, torch.bfloat16, state_slots=1)
        step.rehearse([12, 1])
        decoder.forward(caches)  # This pass has the self-check.
        with NoBlockingCopies():
            decoder.forward(caches)
        if decoder.tower:
            # Only its last line, after all its passes, reads a value back.
            with pytest.raises(DataDependentOutputException) as read:
                decoder.tower.rehearse()
            ours = [entry.name for entry in read.traceback if "workers/" in str(entry.path)]
            assert ours == ["rehearse"]
    return translate_launches(gpu.launches, 86)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoder(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | FAMILIES[family]))
    assert "_write_kv" in kernels_of_a_step(tmp_path)


@pytest.mark.parametrize(
    ("family", "head"),
    [*((family, "") for family in ENCODERS), ("bert", "ForSequenceClassification"), ("qwen3", "")],
)
def test_a_model_that_pools(family, head):
    assert "_attend" in kernels_of_a_step(random_pooler(family, head)[0])


@pytest.mark.parametrize("name", vision.CASES)
def test_a_tower_and_its_decoder(name):
    assert "_place" in kernels_of_a_step(vision.vision_checkpoint(name))
