"""Pipelines: the scheduling over a fake model, and the bits over real ones."""

import random
from collections import deque

import pytest

from lockstep.protos.errors import ConfigError
from lockstep.protos.sequences import Submission, TokenSampling
from lockstep.workers.engine.pipeline import PipelineEngine, PipelineScheduler
from lockstep.workers.engine.sampling import Vocabulary
from tests.support.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.decoding import random_tokens
from tests.support.engine_groups import started_engine
from tests.support.engine_runs import run, step_into
from tests.support.fake_engine import EOS, FakeModel, expected_output, fake_limits

MODELS = {
    "tied": ("llama", {"num_hidden_layers": 3, "tie_word_embeddings": True}),
    "post-norm": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 96}),
    "output-norms": ("glm4", {}),
}


class FakePipeline(FakeModel):
    """Notes how many batches are on their way, and how many sequences each has."""

    def __init__(self, limits):
        super().__init__(limits)
        self.launched = deque()
        self.finished = []

    def forward(self, inputs):
        self.finished.append((len(self.launched), len(inputs.seq_lens)))
        assert self.launched.popleft() is inputs
        super().forward(inputs)


def fake_pipeline(depth, num_pages, limits):
    model, scheduler = FakePipeline(limits), PipelineScheduler(limits, num_pages, depth=depth)
    engine = PipelineEngine(
        model, scheduler, Vocabulary(65, (EOS,)), 256, launch=model.launched.append, depth=depth
    )
    return engine, model


@pytest.mark.parametrize("depth", [2, 3])
def test_every_stage_has_an_equal_batch(depth):
    engine, model = fake_pipeline(depth, 256, fake_limits())
    run(engine, [Submission(i, (i + 1,), TokenSampling(20, ignore_eos=True)) for i in range(6)])
    assert set(model.finished[1 : -depth + 1]) == {(depth, 6 // depth)}


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_gets_its_tokens_through_preemptions_and_aborts(seed):
    rng = random.Random(seed)
    engine, _ = fake_pipeline(rng.randint(2, 4), rng.randint(14, 30), fake_limits(max_tokens=12))
    stem = tuple(rng.randrange(1, 64) for _ in range(20))
    submissions = [
        Submission(
            i,
            (*stem[: rng.randrange(20)], rng.randrange(1, 64)),
            TokenSampling(rng.randint(1, 30), i, 1.0, prompt_logprobs=rng.choice([None, 0])),
            priority=rng.randrange(2),
        )
        for i in range(30)
    ]
    waiting, outcomes, aborted = deque(submissions), {}, set()
    while waiting or engine.has_work:
        if waiting and rng.random() < 0.4:
            engine.submit([waiting.popleft()])
        if rng.random() < 0.02:
            aborted.add(victim := rng.randrange(30))
            engine.abort([victim])
        step_into(engine, outcomes)
    assert engine.load.used_pages == 0 < engine.load.preemptions
    for submission in (s for s in submissions if s.sequence_id not in aborted):
        outcome = outcomes[submission.sequence_id]
        assert outcome.token_ids == expected_output(submission)
        if submission.sampling.prompt_logprobs is not None:
            assert len(outcome.prompt_logprobs) == len(submission.prompt_ids) - 1


@pytest.mark.parametrize(
    ("name", "ranks", "stages"),
    [("tied", 1, 2), ("tied", 2, 2), ("tied", 2, 3), ("post-norm", 2, 2), ("output-norms", 1, 2)],
)
def test_stages_give_the_bits_of_one_rank(name, ranks, stages):
    model = tiny_checkpoint(MODELS[name][0], **MODELS[name][1])
    submissions = [
        Submission(
            i,
            tuple(random_tokens(5 + 17 * i, VOCAB_SIZE)),
            TokenSampling(8, i, 0.8, logprobs=3, prompt_logprobs=1 if i == 2 else None),
        )
        for i in range(5)
    ]
    with started_engine(model) as engine:
        expected = run(engine, submissions)
    with started_engine(model, ranks, stages=stages, max_num_batched_tokens=24) as engine:
        assert run(engine, submissions) == expected


def test_more_stages_than_layers_are_refused():
    refused = pytest.raises(ConfigError, match="size=3 is more than the model's 2 layers")
    with refused, started_engine(tiny_checkpoint(), stages=3):
        pass
