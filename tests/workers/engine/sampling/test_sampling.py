"""Each sampling option against `transformers`."""

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling, task_for
from lockstep.workers.engine.sampling.randomness import random_key, uniform
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import EOS_TOKEN_ID, VOCAB_SIZE, tiny_checkpoint

PROMPT = (1, 40, 41, 99, 250, 42, 7, 40)
FEW = (40, 41, 42, 43, 44)


@pytest.fixture(scope="module")
def engine():
    with started_engine(tiny_checkpoint()) as engine:
        yield engine


@pytest.fixture(scope="module")
def oracle():
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint())
    return model.requires_grad_(False)


def generate(engine, prompt=PROMPT, max_tokens=20, **options):
    task = task_for(TokenSampling(max_tokens, **options))
    return run(engine, [Submission(0, TokenPrompt(prompt), task)])[0]


def openai_penalties(presence, frequency):
    def process(ids, scores):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=VOCAB_SIZE)
        return scores - frequency * counts - presence * (counts > 0)

    return {"logits_processor": [process]}


def favour(*token_ids):
    """The same bias for both, so that an option has something to push against."""
    return (
        {"logit_bias": tuple((token, 20.0) for token in token_ids)},
        {"sequence_bias": [[[token], 20.0] for token in token_ids]},
    )


BAD_WORDS = [[43], [40, 40], [40, 41], [41, 42, 41], [42, 42], [44, 44, 44]]


@pytest.mark.parametrize(
    ("base", "ours", "theirs"),
    [
        (({}, {}), *favour(*FEW)),
        (({}, {}), {"allowed_token_ids": FEW}, {"prefix_allowed_tokens_fn": lambda *_: FEW}),
        (favour(*FEW), {"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
        (({}, {}), {"repetition_penalty": 0.3}, {"repetition_penalty": 0.3}),
        (favour(*FEW), {"presence_penalty": 2.0}, openai_penalties(2.0, 0.0)),
        (favour(*FEW), {"frequency_penalty": 1.5}, openai_penalties(0.0, 1.5)),
        (favour(*FEW), {"bad_words": tuple(map(tuple, BAD_WORDS))}, {"bad_words_ids": BAD_WORDS}),
        (favour(EOS_TOKEN_ID), {"min_tokens": 1}, {"min_new_tokens": 1}),
        (favour(EOS_TOKEN_ID), {"ignore_eos": True}, {"eos_token_id": None}),
        (
            favour(9),
            {"stop_token_ids": (9,), "min_tokens": 5},
            {"eos_token_id": [EOS_TOKEN_ID, 9], "min_new_tokens": 5},
        ),
    ],
)
def test_a_logit_processor_gives_the_tokens_that_transformers_does(
    engine, oracle, base, ours, theirs
):
    ids = torch.tensor([PROMPT])
    expected = oracle.generate(ids, do_sample=False, max_new_tokens=20, **base[1], **theirs)
    outcome = generate(engine, **base[0], **ours)
    assert list(outcome.token_ids) == expected[0, len(PROMPT) :].tolist()
    assert outcome.token_ids != generate(engine, **base[0]).token_ids


def test_logprobs_are_those_of_the_raw_logits(engine, oracle):
    prompt = tuple(range(3, VOCAB_SIZE))  # more rows than one step can score
    options = {"temperature": 1.5, "repetition_penalty": 2.0, "ignore_eos": True}
    outcome = generate(engine, prompt, logprobs=4, prompt_logprobs=4, **options)
    tokens = prompt + outcome.token_ids
    expected = oracle(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    entries = outcome.prompt_logprobs + outcome.logprobs
    for token, entry, row in zip(tokens[1:], entries, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert entry.top_logprobs == pytest.approx(row.topk(4).values.tolist(), abs=1e-3)
        assert entry.top_logprobs == pytest.approx(row[list(entry.top_ids)].tolist(), abs=1e-3)
        assert (row > row[token] + 1e-3).sum() < entry.rank <= (row > row[token] - 1e-3).sum()


def test_more_logprobs_than_tokens_gives_the_whole_vocabulary(engine):
    (entry,) = generate(engine, max_tokens=1, logprobs=1000).logprobs
    assert sorted(entry.top_ids) == list(range(VOCAB_SIZE))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, None),
        ({"top_k": 7}, transformers.TopKLogitsWarper(7)),
        ({"top_p": 0.6}, transformers.TopPLogitsWarper(0.6)),
        ({"min_p": 0.1}, transformers.MinPLogitsWarper(0.1)),
    ],
)
def test_sampled_frequencies_pass_a_chi_square_test(engine, oracle, ours, theirs):
    draws, prompt, temperature = 2000, (40,), 1.3
    scores = oracle(torch.tensor([prompt])).logits[:, -1] / temperature
    expected = draws * (theirs(None, scores) if theirs else scores)[0].double().softmax(-1).numpy()
    submissions = [
        Submission(
            i, TokenPrompt(prompt), TokenSampling(1, i // 4, temperature, **ours), choice=i % 4
        )
        for i in range(draws)
    ]
    picks = [outcome.token_ids[0] for outcome in run(engine, submissions)]
    counts = np.bincount(picks, minlength=VOCAB_SIZE)
    assert not counts[expected == 0].any()
    common = expected >= 5
    bins = [np.append(x[common], x[~common].sum()) for x in (counts, expected)]
    assert common.sum() > 2
    assert stats.chisquare(*(x[bins[1] > 0] for x in bins)).pvalue > 1e-3


@pytest.mark.parametrize(
    "number",
    [
        lambda n: uniform(random_key(n, 0), 5),
        lambda n: uniform(random_key(2**64 - 1, n), 5),
        lambda n: uniform(random_key(0, 0), n),
        lambda n: uniform(random_key(n // 70, 0), n % 70),
    ],
)
def test_random_numbers_are_uniform_and_unrelated_along_every_axis(number):
    numbers = [number(n) for n in range(5000)]
    assert len(set(numbers)) == len(numbers)
    assert stats.kstest(numbers, "uniform").pvalue > 1e-3
    assert stats.pearsonr(numbers[:-1], numbers[1:]).pvalue > 1e-3
