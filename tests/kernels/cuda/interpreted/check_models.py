"""Experts, integer weights and adapters together, through the engine and its graphs."""

import pytest

from lockstep.protos.config import LoraConfig
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.loading.adapters import find_adapter
from tests.support.cuda.interpreted_gpu import InterpretedGpu, as_the_card
from tests.support.engine.groups import bundle_of, started_engine
from tests.support.engine.runs import run
from tests.support.marks import slow
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.quantized import quantize_checkpoint
from tests.support.models.shapes import TOY

EXPERTS = {"family": "mixtral", "num_local_experts": 3}


@pytest.mark.parametrize(
    ("shape", "targets"), [slow(TOY, "all-linear"), (TOY | EXPERTS, ["q_proj", "o_proj"])]
)
def test_a_quantized_model_with_an_adapter_gives_the_references_logprobs(shape, targets, tmp_path):
    model, lora = tiny_checkpoint(**shape), LoraConfig(1, 4)
    make_adapter(model, tmp_path / "lora", target_modules=targets)
    packed, _ = quantize_checkpoint(model, "gptq4-act-order", tmp_path)
    adapter = find_adapter(str(tmp_path / "lora"), bundle_of(packed, lora=lora).model).adapter
    requests = [
        Submission(i, TokenPrompt((9, 8, 7), adapter=used), TokenSampling(3, logprobs=0))
        for i, used in enumerate([adapter, None])
    ]
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 128}
    gpu = InterpretedGpu()
    with as_the_card(gpu), started_engine(packed, device="cuda", lora=lora, **options) as engine:
        outcomes = run(engine, requests)
    with started_engine(packed, kernel_backend="reference", lora=lora, **options) as engine:
        expected = run(engine, requests)
    assert gpu.replays and expected[0] != expected[1]
    for outcome, reference in zip(outcomes, expected, strict=True):
        assert outcome.token_ids == reference.token_ids
        logprobs = [[entry.logprob for entry in o.logprobs] for o in (outcome, reference)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-2)
