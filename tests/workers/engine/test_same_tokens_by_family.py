"""Every family keeps its bits through the engine. A family joins by having golden hashes."""

import random
from dataclasses import replace

import pytest

from lockstep.protos.config import SpeculativeConfig
from lockstep.protos.errors import ConfigError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.architectures.families import describe
from tests.support.cpu.golden_models import (
    CASES,
    FAMILIES,
    VOCAB_SIZE,
    write_model,
    write_tokenizer,
)
from tests.support.engine.groups import bundle_of, started_engine
from tests.support.engine.runs import run

MODELS = [*(f"{family} float32" for family in FAMILIES), "gemma4 without sharing"]
MODELS += ["llama modelopt-nvfp4", "mixtral fp8-block-e8m0"]
FEW = (40, 41, 42)  # so few tokens that a reply repeats itself, and drafts are made
STEM = random.Random(0).choices(range(3, VOCAB_SIZE), k=131)  # past every window, and a span
SUBMISSIONS = [
    Submission(
        index,
        TokenPrompt((*STEM[:length], *FEW, FEW[index])),
        TokenSampling(8, seed=index, temperature=index / 2, logprobs=2, allowed_token_ids=FEW),
    )
    for index, length in enumerate((131, 70, 0))
]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    write_model(CASES[request.param], folder := tmp_path_factory.mktemp("family"))
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def alone(model):
    with started(model, enable_prefix_caching=False, max_num_batched_tokens=256) as engine:
        outcomes = [run(engine, [submission])[0] for submission in SUBMISSIONS]
    assert [len(outcome.token_ids) for outcome in outcomes] == [8] * len(SUBMISSIONS)
    return outcomes


def started(model, *arguments, **options):
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 37} | options
    return started_engine(model, *arguments, num_gpu_blocks_override=128, **options)


def test_batched_in_chunks_then_cached_then_resumed_as_after_a_failure(model, alone):
    with started(model, block_size=8) as engine:
        assert run(engine, SUBMISSIONS) == alone
        assert (cached := run(engine, SUBMISSIONS)) == alone
        assert cached[0].cached_tokens > 0
        resumed = [
            replace(submission, output_ids=whole.token_ids[:3], attempt=1)
            for submission, whole in zip(SUBMISSIONS, alone, strict=True)
        ]
        rests = [replace(x, token_ids=x.token_ids[3:], logprobs=x.logprobs[3:]) for x in alone]
        assert run(engine, resumed) == rests


def test_on_two_ranks_with_speculation(model, alone):
    with started(model, 2, SpeculativeConfig(prompt_lookup_min=1)) as engine:
        assert run(engine, SUBMISSIONS) == alone
        assert engine.load.accepted_draft_tokens < engine.load.draft_tokens


def test_in_two_stages_unless_layers_depend_on_more_than_the_residual_stream(model, alone):
    if describe(bundle_of(model).model.hf_config).layer_inputs:
        refusal = "pipeline_parallel_size=2 .*num_kv_shared_layers.*hidden_size_per_layer_input"
        with pytest.raises(ConfigError, match=refusal), started(model, stages=2):
            pass
        return
    with started(model, stages=2) as engine:
        assert run(engine, SUBMISSIONS) == alone
