"""Tokens and logprobs keep every bit, however the work is batched, cached, split or resumed."""

import random
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from lockstep.protos.config import SpeculativeConfig
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import VOCAB_SIZE, chat_model, tiny_checkpoint

SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "maxLength": 9}, "sure": {"type": "boolean"}},
    "required": ["answer", "sure"],
}
FEW = tuple(range(40, 44))  # so few tokens that a reply repeats itself
THOUGHT = {"thought_endings": ("</think>",), "thought_closings": ((43, 41, 40), (43, 42))}
OPTIONS = [
    {},
    {"top_k": 5, "prompt_logprobs": 2},
    {"top_p": 0.7, "min_p": 0.02, "top_k": 10**12},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3, "allowed_token_ids": FEW},
    {"repetition_penalty": 1.3, "allowed_token_ids": FEW},
    {"logit_bias": ((2, 30.0), (7, 4.0)), "min_tokens": 13},
    {"allowed_token_ids": FEW, "bad_words": ((40, 40), (41, 42, 41), (43,))},
    {"allowed_token_ids": (*FEW, 50), "stop_token_ids": (40, 50), "min_tokens": 9},
    {"logit_bias": ((2, 6.0),), "ignore_eos": True},
    {"grammar": LLMatcher.grammar_from_json_schema(SCHEMA), "repetition_penalty": 1.1},
    {"grammar": LLMatcher.grammar_from_regex("(ab|ba|The future){12}"), "frequency_penalty": 0.2},
    {"max_tokens": 0, "prompt_logprobs": 0},
    {"logprobs": 200, "max_tokens": 1},
    {**THOUGHT, "thought_tokens": 11, "allowed_token_ids": FEW},
    {**THOUGHT, "thought_tokens": 3, "grammar": LLMatcher.grammar_from_regex("[ -~]{30}")},
]


def make_submissions(count=32, longest_prompt=150, max_tokens=24):
    rng = random.Random(0)
    stem = rng.choices(range(3, VOCAB_SIZE), k=longest_prompt)
    submissions = []
    for index in range(count):
        prompt = stem[: rng.randrange(longest_prompt)] + rng.choices(FEW, k=rng.randint(1, 9))
        # Each option comes up greedy and seeded, since there is an odd number of them.
        sampling = TokenSampling(max_tokens, seed=index, temperature=0.9 * (index % 2), logprobs=3)
        sampling = replace(sampling, **OPTIONS[index % len(OPTIONS)])
        submissions.append(
            Submission(index, TokenPrompt(tuple(prompt)), sampling, choice=index % 3)
        )
    return submissions


SUBMISSIONS = make_submissions()


def each_alone(model, submissions):
    with started_engine(model, enable_prefix_caching=False) as engine:
        outcomes = [run(engine, [submission])[0] for submission in submissions]
    assert [outcome.error for outcome in outcomes if outcome.error] == []
    return outcomes


@pytest.fixture(scope="module")
def alone():
    return each_alone(tiny_checkpoint(), SUBMISSIONS)


@pytest.mark.parametrize(
    "options",
    [
        {"enable_prefix_caching": False, "max_num_batched_tokens": 4096},
        {"max_num_batched_tokens": 7},
        {"block_size": 8},
        {"block_size": 64},
        {"num_threads": 2},
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 3},
        {"stages": 2, "max_num_batched_tokens": 40, "num_gpu_blocks_override": 14},
    ],
    ids=str,
)
def test_in_a_batch(alone, options):
    with started_engine(tiny_checkpoint(), **options) as engine:
        assert run(engine, SUBMISSIONS) == alone


def test_a_lone_prompt_in_chunks_that_give_no_logits(alone):
    with started_engine(tiny_checkpoint(), max_num_batched_tokens=7) as engine:
        assert len(SUBMISSIONS[0].prompt.ids) > 7 and run(engine, SUBMISSIONS[:1]) == alone[:1]


def test_cold_and_cached(alone):
    with started_engine(tiny_checkpoint()) as engine:
        cold, cached = run(engine, SUBMISSIONS), run(engine, SUBMISSIONS)
    assert cold == cached == alone
    for submission, outcome in zip(SUBMISSIONS, cached, strict=True):
        reads_cache = submission.task.prompt_logprobs is None
        assert outcome.cached_tokens == reads_cache * (len(submission.prompt.ids) - 1) // 16 * 16


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("overlap", [True, False])
def test_preempted(alone, caching, overlap):
    options = {"num_gpu_blocks_override": 14, "enable_prefix_caching": caching}
    with started_engine(tiny_checkpoint(), max_num_batched_tokens=40, **options) as engine:
        engine._overlap = overlap  # as on CUDA
        assert run(engine, SUBMISSIONS) == alone
        assert engine.load.preemptions > 0


def test_resumed_from_every_position(alone):
    resumed, rests = [], []
    for submission, whole in zip(SUBMISSIONS[: 2 * len(OPTIONS)], alone, strict=False):
        for cut in range(1, len(whole.token_ids)):
            done = whole.token_ids[:cut]
            resumed.append(replace(submission, sequence_id=len(rests), output_ids=done, attempt=1))
            rest = {"token_ids": whole.token_ids[cut:], "logprobs": whole.logprobs[cut:]}
            rests.append(replace(whole, prompt_logprobs=None, **rest))
    with started_engine(tiny_checkpoint()) as engine:
        assert run(engine, resumed) == rests


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 1), (2, 2)])
def test_with_speculation(alone, method, ranks, stages):
    draft = str(tiny_checkpoint(dtype="bfloat16")) if method == "draft_model" else None
    speculative = SpeculativeConfig(method, draft, prompt_lookup_min=1)
    options = {"stages": stages, "max_num_seqs": 3}
    with started_engine(tiny_checkpoint(), ranks, speculative, **options) as engine:
        engine._speculator._drafter.cost = 0.0  # or a draft as large as the model is never asked
        assert run(engine, SUBMISSIONS) == alone
        assert 20 < engine.load.accepted_draft_tokens < engine.load.draft_tokens


def test_a_real_model():
    submissions = make_submissions(count=4, longest_prompt=40, max_tokens=8)
    submissions += [replace(s, sequence_id=s.sequence_id + 4) for s in submissions]
    expected = each_alone(chat_model(), submissions[:4]) * 2
    options = {"max_num_batched_tokens": 13, "block_size": 8, "num_gpu_blocks_override": 12}
    with started_engine(chat_model(), 2, SpeculativeConfig(), **options) as engine:
        assert run(engine, submissions) == expected
        assert engine.load.prefix_hit_tokens > 0
