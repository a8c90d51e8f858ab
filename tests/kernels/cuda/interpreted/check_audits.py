"""A replay and a weight check on the CUDA back end, with integer and offloaded weights."""

from dataclasses import replace

import pytest

from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling, WeightCheck
from tests.support.cuda.interpreted_gpu import InterpretedGpu, as_the_card
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.shapes import TOY


@pytest.mark.usefixtures("trusted_kernels")
@pytest.mark.slow
def test_a_replay_gives_the_same_marks_and_a_flipped_weight_is_found():
    sampling = TokenSampling(3, seed=1, temperature=1.0, ignore_eos=True)
    asked = Submission(0, TokenPrompt((9, 8)), sampling, marked=True)
    check = Submission(2, TokenPrompt(()), WeightCheck())
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 128}
    options |= {"deterministic": True, "enforce_eager": True, "audit_fraction": 1.0}
    options |= {"device": "cuda", "quantization": "int8", "cpu_offload_gb": 1e-6}
    with as_the_card(InterpretedGpu()), started_engine(tiny_checkpoint(**TOY), **options) as engine:
        (served,) = run(engine, [asked])
        replayed, checked = run(engine, [replace(asked, replayed_ids=served.token_ids), check])
        assert len(served.marks) == 3 and replayed.marks == served.marks and not checked.error
        weights = engine._executor.runner._kernels._weights._weights
        on_host = next(weight.pieces[0] for weight in weights if weight.pieces)
        for tensor in (on_host, weights[0].matrix, weights[-1].quantized.scale_words):
            tensor.view(-1)[-1] ^= 1
            assert "have changed" in str(run(engine, [check])[0].error)
            tensor.view(-1)[-1] ^= 1
