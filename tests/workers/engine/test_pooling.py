"""Models that pool, in a real engine: the oracle's values, and the same bits however they run."""

import hashlib
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep import LLM
from lockstep.kernels.cpu.isa import ISA_VARIABLE
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Pooling, Submission, TokenSampling
from lockstep.workers.architectures.families import ENCODERS
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run, step_into
from tests.support.models.decoding import random_tokens
from tests.support.models.poolers import outputs_of, random_pooler, with_modules

CLASSIFIER = "ForSequenceClassification"
INPUTS = [random_tokens(count, 301) for count in (1, 5, 17, 40, 200)]
SMALL_STEPS = {"max_num_batched_tokens": 24, "max_num_seqs": 3}


def submissions(inputs=INPUTS, task=None):
    return [
        Submission(i, TokenPrompt(tuple(ids)), task or Pooling()) for i, ids in enumerate(inputs)
    ]


def pooled(folder, requests=None, ranks=1, **options):
    with started_engine(folder, ranks, **options) as engine:
        return [outcome.pooled for outcome in run(engine, requests or submissions())]


def assert_close(values, expected):
    ours = torch.tensor(np.stack([np.frombuffer(value, "<f4") for value in values]))
    torch.testing.assert_close(ours, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ENCODERS)
def test_a_bare_encoder_gives_the_mean_of_its_states(family):
    folder, model = random_pooler(family)
    assert_close(pooled(folder), [outputs_of(model, ids).mean(0) for ids in INPUTS])


@pytest.mark.parametrize("family", [*ENCODERS, "llama", "qwen3"])
def test_a_classifier_gives_its_logits(family):
    folder, model = random_pooler(family, CLASSIFIER, num_labels=3)
    assert_close(pooled(folder), [outputs_of(model, ids) for ids in INPUTS])


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("modernbert", CLASSIFIER, {"classifier_pooling": "mean", "classifier_bias": True}),
        ("modernbert", "", {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
        ("gemma3_text", "", {"use_bidirectional_attention": True}),
        ("qwen2", "", {"is_causal": False}),
        ("qwen3", "", {}),
    ],
)
def test_other_shapes_of_model(family, head, settings):
    folder, model = random_pooler(family, head, **settings)
    expected = [outputs_of(model, ids) for ids in INPUTS]
    assert_close(pooled(folder, **SMALL_STEPS), expected if head else [x.mean(0) for x in expected])


def test_a_masked_language_model_embeds_without_its_head():
    folder, model = random_pooler("bert", "ForMaskedLM")
    assert_close(pooled(folder), [outputs_of(model.bert, ids).mean(0) for ids in INPUTS])


def test_the_second_text_has_its_own_token_type():
    folder, model = random_pooler("bert", CLASSIFIER, num_labels=3)
    requests = submissions(INPUTS[1:], Pooling(second_text=3))
    expected = [outputs_of(model, ids, [0] * 3 + [1] * (len(ids) - 3)) for ids in INPUTS[1:]]
    assert_close(pooled(folder, requests), expected)


def last_token_embedder():
    folder, model = random_pooler("qwen3")
    return with_modules(folder, ("Pooling", {"pooling_mode_lasttoken": True}, None)), model


def test_a_decoder_that_reads_its_last_token_takes_chunks_and_reuses_prefixes():
    folder, model = last_token_embedder()
    with started_engine(folder, **SMALL_STEPS) as engine:
        first, again = run(engine, submissions()), run(engine, submissions())
    assert first == again and again[-1].cached_tokens == 192
    assert_close([o.pooled for o in first], [outputs_of(model, ids)[-1] for ids in INPUTS])


@pytest.mark.parametrize(
    "make",
    [
        lambda: random_pooler("mpnet"),
        lambda: random_pooler("modernbert"),
        lambda: random_pooler("bert", CLASSIFIER, num_labels=3),
        last_token_embedder,
    ],
    ids=["mpnet", "modernbert", "bert", "qwen3"],
)
def test_the_bits_are_the_same_in_any_batch_on_any_ranks_and_instruction_set(make, monkeypatch):
    folder, _ = make()
    expected = pooled(folder)
    assert pooled(folder, submissions()[::-1], max_num_seqs=1, num_threads=2)[::-1] == expected
    assert pooled(folder, ranks=3, **SMALL_STEPS) == expected
    assert pooled(folder, stages=2, **SMALL_STEPS) == expected
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    assert pooled(folder) == expected


def test_a_vectors_bits_are_those_of_this_version_of_the_arithmetic():
    folder, _ = random_pooler("mpnet")
    with LLM(folder, load_format="dummy", device="cpu", num_threads=1) as llm:
        vectors = [o.outputs.embedding for o in llm.embed(INPUTS, use_activation=True)]
    assert hashlib.sha256(np.array(vectors, "<f4").tobytes()).hexdigest()[:16] == "9df8843760ee3f3c"


def test_random_traffic_computes_each_token_once_and_keeps_no_pages():
    folder, _ = random_pooler("bert")
    expected, chance, outcomes, sent = pooled(folder), random.Random(0), {}, []
    with started_engine(folder, **SMALL_STEPS) as engine:
        while len(sent) < 120 or engine.has_work:
            for _ in range(chance.randrange(4) * (len(sent) < 120)):
                options = {
                    "priority": chance.randrange(2),
                    "call_id": chance.choice(["", "a", "b"]),
                }
                sent.append(chance.choice(submissions()))
                engine.submit([replace(sent[-1], sequence_id=len(sent) - 1, **options)])
            step_into(engine, outcomes)
            assert engine.load.used_pages == 0
        assert engine.load.computed_tokens == sum(len(s.prompt.ids) for s in sent)
    assert [outcomes[i].pooled for i in range(len(sent))] == [expected[s.sequence_id] for s in sent]


def test_a_short_input_passes_the_rest_of_a_large_call():
    folder, _ = random_pooler("bert")
    bulk = [replace(s, call_id="bulk") for s in submissions([INPUTS[3]] * 30)]
    with started_engine(folder, max_num_batched_tokens=64) as engine:
        engine.submit(bulk)
        step_into(engine, outcomes := {})
        engine.submit([replace(submissions()[1], sequence_id=99)])
        step_into(engine, outcomes)
    assert 99 in outcomes and len(outcomes) <= 5


@pytest.mark.parametrize("make", [lambda: random_pooler("bert"), last_token_embedder])
def test_a_replay_beside_other_work_gives_the_same_mark(make):
    folder, _ = make()
    marked = [replace(s, marked=True) for s in submissions()]
    replays = [replace(s, sequence_id=9 + s.sequence_id, replayed_ids=(0,)) for s in submissions()]
    with started_engine(folder, audit_fraction=1.0, **SMALL_STEPS) as engine:
        marks = [outcome.marks for outcome in run(engine, marked + replays)]
    assert marks[:5] == marks[5:] and len(set(marks)) == 5


def test_an_input_that_overflows_fails_alone_and_another_task_is_refused():
    folder, _ = random_pooler("bert")
    expected = pooled(folder)
    wrong = Submission(8, TokenPrompt((5,)), TokenSampling(1))
    with started_engine(folder, kernel_backend="reference") as engine:
        table = engine._executor.runner._decoder._parts.entry.embedding.table
        table.matrix[0] = torch.nan
        *good, bad, refused = run(engine, [*submissions([*INPUTS, [4, 0]]), wrong])
    assert "not finite" in str(bad.error) and "does not generate" in str(refused.error)
    assert_close(
        [o.pooled for o in good], [torch.tensor(np.frombuffer(v, "<f4")) for v in expected]
    )
