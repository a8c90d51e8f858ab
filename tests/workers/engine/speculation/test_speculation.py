from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.engine.speculation.drafters import ModelDrafter, NgramDrafter
from lockstep.workers.engine.speculation.speculator import Speculator
from tests.support.engine.fake_engine import VOCAB_SIZE, FakeModel, fake_engine, fake_limits
from tests.support.engine.runs import run

LIMITS = fake_limits(max_seqs=256, max_tokens=2048, max_model_len=2048)


class DraftModel(FakeModel):
    """Right, but for the first `wrong_batches`."""

    def __init__(self, wrong_batches=0):
        super().__init__(LIMITS)
        self.wrong_batches, self.tokens = wrong_batches, 0

    def forward(self, inputs):
        self.tokens += len(inputs.token_ids)
        super().forward(inputs)

    def sample(self, inputs):
        samples = super().sample(inputs)
        if self.batches <= self.wrong_batches:
            samples.token_ids[:] = (samples.token_ids + 1) % VOCAB_SIZE
        return samples


def drafting_engine(model, cost):
    def speculate(cache):
        return Speculator(ModelDrafter(model, cache, 2048, cost), 4, balance_rows=8)

    return fake_engine(4096, LIMITS, speculate=speculate)


def generate(engine, sequences, tokens, prompt=(1,)):
    sampling = TokenSampling(tokens, temperature=1.0, ignore_eos=True)
    run(engine, [Submission(n, TokenPrompt(prompt), sampling, choice=n) for n in range(sequences)])
    return engine.load


def test_good_drafts_save_most_steps():
    load = generate(drafting_engine(DraftModel(), cost=0.1), 1, 200)
    assert load.accepted_draft_tokens == load.draft_tokens and load.steps <= 42


@pytest.mark.parametrize("cost", [0.0, 0.1, 0.3, 0.66])
def test_useless_drafts_cost_under_a_twentieth(cost):
    model = DraftModel(wrong_batches=10**9)
    load = generate(drafting_engine(model, cost), 1, 600)
    assert load.accepted_draft_tokens == 0
    draft_steps = model.batches + (model.tokens - model.batches) / 9
    assert draft_steps * cost + load.draft_tokens / 9 < 0.05 * load.steps


def test_drafting_resumes_once_it_helps_again():
    load = generate(drafting_engine(DraftModel(wrong_batches=25), cost=0.1), 1, 600)
    assert load.steps < 300


def test_a_busy_engine_does_not_draft():
    model = DraftModel()
    assert generate(drafting_engine(model, cost=0.1), 64, 20).draft_tokens == model.batches == 0


def test_the_draft_model_computes_a_cached_prefix_once():
    model = DraftModel()
    engine, prompt = drafting_engine(model, cost=0.1), tuple(range(50)) * 8
    assert generate(engine, 1, 4, prompt).draft_tokens == 0  # too short a reply to be worth it
    generate(engine, 1, 50, prompt)
    first = model.tokens
    load = generate(engine, 1, 4, prompt)
    assert first > 400 and 0 < model.tokens - first < 30
    assert load.accepted_draft_tokens == load.draft_tokens


# The bytes of these ids also match across token boundaries.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=30), st.integers(1, 3))
@settings(derandomize=True, deadline=None, database=None, max_examples=300)
def test_lookup_continues_the_latest_of_the_longest_matches(tokens, shortest):
    matches = [
        (size, end)
        for size in range(shortest, 5)
        for end in range(size, len(tokens))
        if tokens[end - size : end] == tokens[-size:]
    ]
    expected = tuple((tokens[max(matches)[1] :] * 3)[:3]) if matches else ()
    sequence = SimpleNamespace(tokens=array("i", tokens))
    assert NgramDrafter(shortest, 4).propose([(sequence, 3)]) == [expected]
