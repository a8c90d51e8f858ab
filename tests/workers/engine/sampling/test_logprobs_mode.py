"""`logprobs_mode`, against the logits of `transformers` and its own processors."""

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lockstep import LLM, InvalidRequestError, SamplingParams
from lockstep.protos.text.sampling import BeamSearchParams
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import load_oracle, oracle_logits

PROMPT = [5, 6, 7, 5, 6, 7, 5, 6]
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
SAMPLING |= {"max_tokens": 6, "seed": 1, "ignore_eos": True}
PROCESSORS = [
    RepetitionPenaltyLogitsProcessor(1.3),
    TemperatureLogitsWarper(0.7),
    MinPLogitsWarper(0.01),
    TopKLogitsWarper(40),
    TopPLogitsWarper(0.9),
]


def started(mode, **options):
    return LLM(tiny_checkpoint(), logprobs_mode=mode, max_logprobs=-1, num_threads=1, **options)


@pytest.fixture(scope="module")
def usual():
    with started("raw_logprobs") as llm:
        reply = llm.generate(PROMPT, SamplingParams(**SAMPLING), use_tqdm=False)[0]
        beams = llm.beam_search([PROMPT], BeamSearchParams(2, 3))
    tokens = reply.outputs[0].token_ids
    logits = oracle_logits(load_oracle(tiny_checkpoint()), PROMPT + tokens[:-1])
    return reply, logits.clone(), beams


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("mode", ["raw_logits", "processed_logprobs", "processed_logits"])
def test_each_mode_changes_the_numbers_and_no_token(usual, mode, backend):
    reply, logits, _ = usual
    tokens, named = reply.outputs[0].token_ids, [3, 200]
    asks = [{"logprobs": -1, "prompt_logprobs": 0}, {"logprob_token_ids": named}]
    with started(mode, kernel_backend=backend, speculative_config={"method": "ngram"}) as llm:
        params = [SamplingParams(**SAMPLING, **ask) for ask in asks]
        whole, few = llm.generate([PROMPT] * 2, params, use_tqdm=False)
    assert whole.outputs[0].token_ids == few.outputs[0].token_ids == tokens
    assert whole.system_fingerprint != reply.system_fingerprint

    def in_mode(row):
        return row if mode.endswith("logits") else row.log_softmax(-1)

    for place, token in enumerate(PROMPT[1:]):  # a prompt's tokens were never sampled
        expected = in_mode(logits[place])[token].item()
        assert whole.prompt_logprobs[place + 1][token].logprob == pytest.approx(expected, abs=1e-4)
    for place, token in enumerate(tokens):
        row = logits[None, len(PROMPT) + place - 1].clone()
        for process in PROCESSORS if mode.startswith("processed") else ():
            row = process(torch.tensor([PROMPT + tokens[:place]]), row)
        expected = in_mode(row[0]).tolist()
        for ids, output in ((range(VOCAB_SIZE), whole), ([token, *named], few)):
            got = output.outputs[0].logprobs[place]
            assert [got[i].logprob for i in ids] == pytest.approx(
                [expected[i] for i in ids], abs=2e-4
            )


def test_what_ranks_by_logprobs_is_never_given_logits(usual):
    with started("processed_logprobs") as llm:
        assert llm.beam_search([PROMPT], BeamSearchParams(2, 3)) == usual[2]
    with started("raw_logits") as llm:
        with pytest.raises(InvalidRequestError, match=r"use_beam_search .*logprobs_mode"):
            llm.beam_search([PROMPT], BeamSearchParams(2, 3))
        with pytest.raises(InvalidRequestError, match=r"best_of .*logprobs_mode"):
            llm.generate(PROMPT, SamplingParams(best_of=2), use_tqdm=False)
