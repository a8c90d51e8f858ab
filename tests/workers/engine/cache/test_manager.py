"""Windowed layers give pages back: over a fake model with pages of 4 tokens, then real ones."""

import logging
from dataclasses import replace

import pytest

from lockstep.protos.config import SpeculativeConfig
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.rank import start
from lockstep.workers.rank.memory import cache_sizes
from tests.support.engine.fake_engine import (
    POISON,
    check_pages,
    expected_output,
    fake_engine,
    fake_limits,
)
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run, step_into
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import random_tokens

STEM = tuple(range(1, 61))
each_layout = pytest.mark.parametrize("windows", [(None, 8, 8), (8,), (20, 8)], ids=str)


def submission(sequence_id, prompt=(*STEM, 50), max_tokens=1, cache_salt="", **fields):
    task = TokenSampling(max_tokens, ignore_eos=True)
    return Submission(sequence_id, TokenPrompt(prompt, cache_salt=cache_salt), task, **fields)


def cost_of(engine, *submissions):
    before = engine.load.computed_tokens
    for each, outcome in zip(submissions, run(engine, submissions), strict=True):
        assert outcome.token_ids == expected_output(each)
    return engine.load.computed_tokens - before


@each_layout
def test_given_back_pages_stay_cached_so_any_prefix_can_hit(windows):
    engine = fake_engine(windows=windows)
    assert cost_of(engine, submission(0)) == 61
    assert cost_of(engine, submission(0)) == 1
    assert cost_of(engine, submission(0, (*STEM[:24], 9, 9))) == 2


@each_layout
def test_a_hit_needs_the_windows_pages_and_no_earlier_ones(windows):
    engine = fake_engine(windows=windows)
    engine.submit([submission(0)])
    (sequence,) = engine._sequences.values()
    run(engine, [])
    pool, tables = engine._scheduler.cache.pool, len(windows)
    narrowest = sequence.keys[tables - 1 :: tables]
    pool.forget(narrowest[:6])
    assert cost_of(engine, submission(0)) == 1
    pool.forget(narrowest[13:14])  # the prefix must then end before this page
    assert cost_of(engine, submission(0)) == 61 - 13 * 4
    assert cost_of(engine, submission(0, (*STEM[:28], 9))) == 29


@each_layout
@pytest.mark.parametrize("caching", [True, False])
def test_a_family_and_a_pinned_prompt_are_computed_once(windows, caching):
    engine = fake_engine(40, prefix_caching=caching, windows=windows)
    assert cost_of(engine, *(submission(n, family=7, choice=n) for n in range(3))) == 63
    run(engine, [submission(0, (5, *STEM), pinned_tokens=48)])
    run(engine, [submission(n, (n,) * 40, cache_salt="churn") for n in range(20)])
    assert cost_of(engine, submission(0, (5, *STEM), pinned_tokens=48)) == 13


@each_layout
def test_a_poisoned_sequences_given_back_pages_leave_the_cache(windows):
    engine = fake_engine(windows=windows)
    assert run(engine, [submission(0, (*STEM, POISON))])[0].finish == "error"
    assert cost_of(engine, submission(0, STEM[:21])) == 21


@each_layout
@pytest.mark.parametrize("options", [{}, {"background": True}, {"depth": 3}], ids=str)
@pytest.mark.parametrize(("prompt_len", "max_tokens"), [(159, 1), (4, 156)])
def test_a_sequence_as_long_as_the_pool_runs_whatever_the_padding(
    windows, options, prompt_len, max_tokens
):
    engine = fake_engine(40, fake_limits(max_tokens=9), windows=windows, padding=100, **options)
    run(engine, [submission(0, pinned_tokens=40)])
    cost_of(engine, submission(1, (7,) * prompt_len, max_tokens))
    assert engine.load.preemptions == 0


def test_full_layers_of_other_sequences_use_what_is_given_back():
    """Each sequence would fill the pool if it kept its pages."""
    engine, outcomes = fake_engine(64, fake_limits(max_tokens=16), windows=(None, *[8] * 5)), {}
    submissions = [submission(n, (n,) * 156, 100) for n in range(4)]
    engine.submit(submissions)
    most_running = 0
    while engine.has_work:
        most_running = max(most_running, step_into(engine, outcomes).load.running)
        check_pages(engine)
    assert (most_running, engine.load.preemptions) == (4, 0)
    assert [outcomes[n].token_ids for n in range(4)] == list(map(expected_output, submissions))


WINDOW = 32
SMALL = {"hidden_size": 48, "head_dim": 8, "intermediate_size": 64, "sliding_window": WINDOW}


def five_to_one(layers=6):
    return tiny_checkpoint("gemma3_text", num_hidden_layers=layers, **SMALL)


@pytest.fixture
def keep_every_page(monkeypatch):
    """Call it, and engines that start later have one whole table."""
    return lambda: monkeypatch.setattr(start, "table_windows", lambda *_: (None,))


def test_five_windowed_layers_to_one_hold_under_three_tenths(keep_every_page, caplog):
    def peak_and_outcomes():
        options = {"num_gpu_blocks_override": 128, "max_num_batched_tokens": WINDOW}
        with started_engine(five_to_one(), **options) as engine:
            assert (engine.capacity.num_pages, engine.capacity.max_sequence_tokens) == (128, 2048)
            prompt = TokenPrompt(tuple(random_tokens(15 * WINDOW, VOCAB_SIZE)))
            engine.submit(
                [Submission(0, prompt, TokenSampling(WINDOW, ignore_eos=True, logprobs=2))]
            )
            pool, outcomes, shares = engine._scheduler.cache.pool, {}, []
            allocate = pool.allocate  # the peak is inside a step, where no gauge is read
            pool.allocate = lambda: shares.append((pool.used + 1) / pool.num_pages) or allocate()
            while engine.has_work:
                assert step_into(engine, outcomes).load.used_pages < 128 * max(shares) + 1
            caches = {id(cache) for cache in engine._executor.runner._caches}
            assert len(caches) * pool.num_pages == 6 * 128, "the pool is another size"
            return max(shares), outcomes

    with caplog.at_level(logging.INFO, "lockstep"):
        peak, outcomes = peak_and_outcomes()
    assert "128 pages of 16 tokens" in caplog.text and "for 5.6 sequences of 2048" in caplog.text
    keep_every_page()
    whole_peak, expected = peak_and_outcomes()
    assert outcomes == expected and peak <= 0.3 * whole_peak


def test_a_pool_sized_by_memory_holds_the_longest_sequence_that_its_windows_allow(monkeypatch):
    prompt = TokenPrompt(tuple(random_tokens(500, VOCAB_SIZE)))
    submission = Submission(0, prompt, TokenSampling(12, ignore_eos=True, logprobs=2))
    with started_engine(five_to_one()) as engine:
        expected = run(engine, [submission])
    counts = []
    monkeypatch.setattr(
        cache_sizes, "count_host_pages", lambda *given: counts.append(given[-1](32)) or counts[0]
    )
    with started_engine(five_to_one(), max_num_batched_tokens=WINDOW) as engine:
        # One table has 32 pages. Five have a window, a step and a page more: 57 of six tables.
        assert engine.capacity.num_pages == 10
        assert engine.capacity.max_sequence_tokens == (60 - 25) * 16
        assert run(engine, [submission]) == expected


def traffic():
    stem = tuple(random_tokens(150, VOCAB_SIZE))
    sampling = TokenSampling(40, temperature=0.8, ignore_eos=True, logprobs=2)
    return [
        Submission(0, TokenPrompt(stem), sampling),
        Submission(1, TokenPrompt(stem[:100] + stem[:30]), replace(sampling, seed=1)),
        Submission(2, TokenPrompt(stem[50:]), replace(sampling, prompt_logprobs=1)),
        Submission(3, TokenPrompt(stem[:8] * 12), replace(sampling, temperature=0.0)),
        Submission(4, TokenPrompt(stem), sampling, choice=1),
    ]


@pytest.mark.parametrize(
    ("model", "tables", "options"),
    [
        (five_to_one, 6, {}),
        (five_to_one, 6, {"tensor_parallel_size": 2, "block_size": 5}),
        (five_to_one, 6, {"speculative": SpeculativeConfig("ngram")}),
        (five_to_one, 3, {"stages": 2}),  # only the second stage has a full layer
        (lambda: five_to_one(13), 7, {}),  # the last table has room for one layer more
        (lambda: tiny_checkpoint("mistral", **SMALL), 1, {"stages": 2}),
    ],
    ids=["one rank", "two ranks", "ngram", "two stages", "padded", "all windowed"],
)
def test_giving_pages_back_changes_no_bit(model, tables, options, keep_every_page):
    def results(engine):
        outcomes = run(engine, traffic())
        return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in outcomes]

    pages = 200 // options.get("block_size", 16)
    tight = {"num_gpu_blocks_override": pages, "max_num_batched_tokens": 24}
    with started_engine(model(), **tight, **options) as engine:
        windows = engine._scheduler.cache.layout.windows
        assert (len(windows), windows[-1]) == (tables, WINDOW)
        got = results(engine)
    keep_every_page()
    with started_engine(model()) as engine:
        assert got == results(engine)


def test_a_draft_model_keeps_every_page():
    draft = tiny_checkpoint("mistral", num_hidden_layers=1, **SMALL | {"sliding_window": 8})
    with started_engine(five_to_one()) as engine:
        expected = run(engine, traffic()[:1])
    speculative = SpeculativeConfig("draft_model", str(draft))
    with started_engine(five_to_one(), speculative=speculative) as engine:
        assert run(engine, traffic()[:1]) == expected and engine.load.draft_tokens
        assert engine._scheduler.cache.layout.windows == (None,)
