"""What is computed, shared and counted, over a fake model with pages of 4 tokens."""

import sys
from dataclasses import replace

import pytest

from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling, task_for
from lockstep.workers.engine.scheduling.waiting import OVERDUE_S
from tests.support.engine.fake_engine import expected_output, fake_engine, fake_limits
from tests.support.engine.runs import run, step_into

STEM = tuple(range(1, 41))


def submission(sequence_id, prompt=(*STEM, 50), max_tokens=1, cache_salt="", **fields):
    task = task_for(TokenSampling(max_tokens, ignore_eos=True))
    return Submission(sequence_id, TokenPrompt(prompt, cache_salt=cache_salt), task, **fields)


def cost_of(engine, *submissions):
    before = engine.load.computed_tokens
    run(engine, submissions)
    return engine.load.computed_tokens - before


def churn(engine):
    """Push enough through the pool to evict all that can be."""
    run(engine, [submission(100 + n, (n,) * 21, cache_salt="churn") for n in range(30)])


@pytest.mark.parametrize("max_tokens", [7, 16, 512])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(max_tokens):
    engine = fake_engine(limits=fake_limits(max_tokens=max_tokens))
    assert cost_of(engine, *(submission(n, (*STEM, n)) for n in range(20))) == len(STEM) + 20


def test_a_page_is_found_only_after_the_same_tokens_and_under_the_same_salt():
    engine = fake_engine()
    assert cost_of(engine, submission(0)) == 41
    assert cost_of(engine, submission(0)) == 1
    assert cost_of(engine, submission(0, cache_salt="\ud800")) == 41
    assert cost_of(engine, submission(0, (9, *STEM[1:], 50))) == 41
    assert cost_of(engine, submission(0, (*STEM[:8], 1, *STEM[9:], 50))) == 33


def test_generated_tokens_are_cached_for_the_next_turn():
    engine, first = fake_engine(), submission(0, STEM, max_tokens=9)
    run(engine, [first])
    assert run(engine, [submission(1, (*STEM, *expected_output(first), 3))])[0].cached_tokens == 48


def test_with_caching_off_only_a_family_shares():
    engine = fake_engine(prefix_caching=False)
    assert cost_of(engine, submission(0), submission(1)) == 82
    assert cost_of(engine, *(submission(n, family=7, choice=n) for n in range(3))) == 43
    assert cost_of(engine, submission(3, family=7, output_ids=(5,), max_tokens=2)) == 2  # a beam
    assert cost_of(engine, submission(4, family=8)) == 41
    assert engine.load.prefix_query_tokens == engine.load.prefix_hit_tokens == 0


@pytest.mark.parametrize("caching", [True, False])
def test_pinned_pages_outlast_any_traffic(caching):
    engine = fake_engine(24, prefix_caching=caching)
    run(engine, [submission(0, pinned_tokens=32)])
    churn(engine)
    assert cost_of(engine, submission(0, pinned_tokens=32)) == 9


@pytest.mark.parametrize(("prompt_len", "max_tokens"), [(95, 1), (4, 92)])
def test_pins_give_way_to_a_sequence_that_could_not_run_otherwise(prompt_len, max_tokens):
    engine, huge = fake_engine(24), submission(1, (7,) * prompt_len, max_tokens)
    run(engine, [submission(0, pinned_tokens=40)])
    assert run(engine, [huge])[0].token_ids == expected_output(huge)


def test_a_resumption_is_neither_a_cache_hit_nor_a_new_prompt():
    engine = fake_engine(12)
    outcomes = run(engine, [submission(n, (n,) * 10, max_tokens=30) for n in range(3)])
    load = engine.load
    assert load.preemptions > 0 and load.recomputed_tokens > 0
    assert (load.prefix_query_tokens, load.prefix_hit_tokens) == (30, 0)
    assert load.computed_tokens - load.recomputed_tokens == 3 * 39
    assert [outcome.cached_tokens for outcome in outcomes] == [0, 0, 0]


def test_a_long_prompt_does_not_pause_a_running_reply():
    engine = fake_engine(limits=fake_limits(max_tokens=8))
    engine.submit([submission(0, (1,), 100), submission(1, STEM * 3, priority=-1)])
    while not any(update.sequence_id == 0 for update in engine.step().updates):
        pass
    engine.submit([submission(2, STEM[::-1] * 3, priority=-1)])
    assert all(0 in [u.sequence_id for u in engine.step().updates] for _ in range(20))


def test_lower_priority_values_run_first_and_are_preempted_last():
    engine, outcomes = fake_engine(limits=fake_limits(max_seqs=1)), {}
    engine.submit([submission(n, priority=p) for n, p in enumerate([5, 0, 10**30, -3, 0])])
    while engine.has_work:
        step_into(engine, outcomes)
    assert list(outcomes) == [3, 1, 4, 0, 2]

    engine = fake_engine(10)
    engine.submit([submission(0, (1,), 35)])
    engine.step()
    engine.submit([submission(1, (2,), 35, priority=-1)])
    assert all(1 in [u.sequence_id for u in engine.step().updates] for _ in range(35))
    assert engine.load.preemptions == 1


def test_a_flood_of_urgent_requests_cannot_starve_another():
    now_s, outcomes = [0.0], {}
    engine = fake_engine(10, fake_limits(max_seqs=3), clock=lambda: now_s[0])
    engine.submit([submission(0, (1,), 30, priority=9)])
    for n in range(1, int(OVERDUE_S) + 80):
        engine.submit([submission(n, (2, n % 60), 20)])
        now_s[0] += 1
        step_into(engine, outcomes)
    assert outcomes[0].finish == "length" and engine.load.waiting > 20


def test_blank_pages_are_reused_before_fresh_ones_are_touched():
    engine = fake_engine(10**12, prefix_caching=False)
    for n in range(20):
        run(engine, [submission(n)])
    assert len(engine._executor.pages) == 11


def test_a_leaked_page_is_noticed_when_the_engine_goes_idle():
    engine = fake_engine()
    engine._scheduler.cache.pool.allocate()
    engine.submit([submission(0, (1,))])
    with pytest.raises(AssertionError, match="1 of 64 KV pages are in use"):
        engine.step()


def test_a_step_runs_no_more_python_with_ten_thousand_waiting():
    def lines_run(waiting):
        engine, lines = fake_engine(), [0]
        engine.submit([replace(submission(0, (1, 2), 3), sequence_id=n) for n in range(waiting)])

        def count(frame, *_):
            # Other code may run here too: Hypothesis has a callback in the garbage collector.
            lines[0] += frame.f_globals["__name__"].startswith("lockstep.")
            return count

        tracer = sys.gettrace()
        sys.settrace(count)
        try:
            for _ in range(12):
                engine.step()
        finally:
            sys.settrace(tracer)
        return lines[0]

    assert 0 < lines_run(10_000) <= lines_run(100)
