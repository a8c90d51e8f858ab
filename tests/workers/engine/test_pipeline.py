"""Pipelines: the scheduling over a fake model, and the bits over real ones."""

import threading
from itertools import count

import pytest

from lockstep.protos.errors import ConfigError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.rank.runner import ModelRunner
from tests.support.engine.fake_engine import FakeModel, fake_engine, fake_limits
from tests.support.engine.groups import network_seats, started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import random_tokens
from tests.support.models.quantized import quantize_checkpoint

QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
MODELS = {
    "tied": ("llama", {"num_hidden_layers": 3, "tie_word_embeddings": True}),
    "post-norm": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 96}),
    "output-norms": ("glm4", {}),
    # Its stages differ: a dense layer, and then one of experts.
    "experts": ("qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [0]}),
    "mixed-windows": ("gemma2", {"sliding_window": 20}),
}
DECODING = [
    Submission(i, TokenPrompt((i + 1,)), TokenSampling(20, ignore_eos=True)) for i in range(6)
]
ONE_PROMPT = [Submission(0, TokenPrompt(tuple(range(3, 123))), TokenSampling(1))]


def checkpoint(name):
    family, overrides = MODELS[name]
    return tiny_checkpoint(family, **overrides)


@pytest.mark.parametrize("depth", [2, 3])
def test_every_stage_has_an_equal_batch(depth):
    finished = []

    class Model(FakeModel):
        def forward(self, inputs):
            finished.append((len(self.launched), len(inputs.seq_lens)))
            super().forward(inputs)

    run(fake_engine(256, model=Model(fake_limits()), depth=depth), DECODING)
    assert set(finished[1 : -depth + 1]) == {(depth, 6 // depth)}


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize("submissions", [DECODING, ONE_PROMPT], ids=["decoding", "one prompt"])
def test_all_stages_compute_at_once(stages, submissions, monkeypatch):
    """Round after round, no stage may compute its batch until every other is computing one too."""
    meeting, met, start = threading.Barrier(stages, timeout=60), [], ModelRunner.__init__

    def start_watched(runner, *arguments):
        start(runner, *arguments)
        replay, rounds = runner._replay, count(runner._peers.stage.index)

        def meet_and_replay():
            if next(rounds) in range(5, 15):
                met.append(meeting.wait())
            replay()

        runner._replay = meet_and_replay

    monkeypatch.setattr(ModelRunner, "__init__", start_watched)
    with started_engine(checkpoint("tied"), stages=stages, max_num_batched_tokens=6) as engine:
        run(engine, submissions)
    assert len(met) == 10 * stages


@pytest.mark.parametrize(
    ("name", "ranks", "stages", "between_hosts"),
    [
        ("tied", 1, 2, False),
        ("tied", 2, 2, False),
        ("tied", 2, 3, True),
        ("post-norm", 2, 2, True),
        ("output-norms", 1, 2, False),
        ("experts", 2, 2, False),
        ("mixed-windows", 1, 2, False),
    ],
)
def test_stages_give_the_bits_of_one_rank(name, ranks, stages, between_hosts):
    assert_stages_give_one_ranks_bits(checkpoint(name), ranks, stages, between_hosts)


@pytest.mark.parametrize("layout", ["awq", "gptq4-act-order", "w8a8"])
def test_stages_of_a_quantized_checkpoint_give_the_bits_of_one_rank(layout, tmp_path):
    packed, _ = quantize_checkpoint(checkpoint("tied"), layout, tmp_path)
    assert_stages_give_one_ranks_bits(packed, ranks=2, stages=2, between_hosts=False)


def assert_stages_give_one_ranks_bits(model, ranks, stages, between_hosts):
    submissions = [
        Submission(
            i,
            TokenPrompt(tuple(random_tokens(5 + 17 * i, VOCAB_SIZE))),
            TokenSampling(8, i, 0.8, logprobs=3, prompt_logprobs=1 if i == 2 else None),
        )
        for i in range(5)
    ]
    with started_engine(model) as engine:
        expected = run(engine, submissions)
    options = {"seats": network_seats} if between_hosts else {}
    with started_engine(
        model, ranks, stages=stages, max_num_batched_tokens=24, **options
    ) as engine:
        assert run(engine, submissions) == expected


def test_more_stages_than_layers_are_refused():
    refused = pytest.raises(ConfigError, match="size=3 is more than the model's 2 layers")
    with refused, started_engine(tiny_checkpoint(), stages=3):
        pass
