"""Windowed layers give their pages back, through the overlapped engine and its graphs."""

import pytest

from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from tests.support.cuda.interpreted_gpu import InterpretedGpu, as_the_card
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.marks import slow
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.shapes import TOY

# Its two widths of cache take turns in one pool, and its last two layers only read them.
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"global_head_dim": 32, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0}


@pytest.mark.parametrize(("family", "settings"), [("gemma2", {}), slow("gemma4_text", GEMMA4)])
def test_a_model_with_two_page_tables_gives_the_references_logprobs(family, settings, request):
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("trusted_kernels")
    model = tiny_checkpoint(
        family, **TOY | {"num_hidden_layers": 2, "sliding_window": 3} | settings
    )
    sampling, prompt = TokenSampling(3, ignore_eos=True, logprobs=0), tuple(range(5, 24))
    requests = [Submission(i, TokenPrompt((*prompt, i)), sampling) for i in range(2)]
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 128}
    gpu = InterpretedGpu()
    with as_the_card(gpu), started_engine(model, device="cuda", **options) as engine:
        assert engine._scheduler.cache.layout.windows == (None, 3)
        outcomes = run(engine, requests)
    with started_engine(model, kernel_backend="reference") as engine:
        expected = run(engine, requests)
    assert gpu.replays and outcomes[1].cached_tokens == 16
    for outcome, reference in zip(outcomes, expected, strict=True):
        assert outcome.token_ids == reference.token_ids
        logprobs = [[entry.logprob for entry in o.logprobs] for o in (outcome, reference)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
