"""What a hybrid computes again, over a model that checks every state that it is given."""

import random
from dataclasses import replace

import pytest

from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.engine.speculation.speculator import Speculator
from tests.support.engine.fake_engine import (
    VOCAB_SIZE,
    check_pages,
    expected_output,
    fake_engine,
    fake_limits,
)
from tests.support.engine.runs import step_into
from tests.workers.engine.test_random_traffic import Oracle

MODES = {
    "plain": {},
    "overlap": {"background": True},
    "pipeline": {"depth": 2},
    "draft": {"speculate": lambda _: Speculator(Oracle(), max_depth=4, balance_rows=100)},
}


def hybrid(slots=64, max_seqs=16, **options):
    limits = fake_limits(16, max_seqs, max_tokens=512, max_model_len=8192)
    return fake_engine(2048, limits, state_slots=slots, **options)


def text(length, seed=0):
    return tuple(random.Random(seed).choices(range(1, VOCAB_SIZE), k=length))


def ask(engine, *prompts, max_tokens=1, each_choice=False, **fields):
    """The outcomes of prompts that arrive together, and how many tokens they cost."""
    task = TokenSampling(max_tokens, temperature=1.0, ignore_eos=True)
    submissions = [
        Submission(index, TokenPrompt(prompt), task, choice=index * each_choice, **fields)
        for index, prompt in enumerate(prompts)
    ]
    before, outcomes = engine.load.computed_tokens, {}
    engine.submit(submissions)
    while engine.has_work:
        step_into(engine, outcomes)
        check_pages(engine)
    outcomes = [outcomes[index] for index in range(len(prompts))]
    assert [o.token_ids for o in outcomes] == list(map(expected_output, submissions))
    return outcomes, engine.load.computed_tokens - before


def cached(engine, prompt, **fields):
    return ask(engine, prompt, **fields)[0][0].cached_tokens


@pytest.mark.parametrize("mode", MODES)
def test_a_second_turn_goes_on_from_the_last_page_of_the_reply(mode):
    engine, prompt = hybrid(**MODES[mode]), text(4000)
    [first], _ = ask(engine, prompt, max_tokens=100)
    assert cached(engine, prompt + first.token_ids + text(20, 1)) == 4096


@pytest.mark.parametrize("length", [4090, 4096, 4097, 4099, 4111])
def test_a_second_turn_whose_template_rewrote_the_reply_and_the_prompts_last_tokens(length):
    engine, prompt = hybrid(), text(length)
    ask(engine, prompt, max_tokens=40)
    assert cached(engine, prompt[:-4] + text(60, 1)) > length - 24


@pytest.mark.parametrize("edited", [30, 100, 250, 1000])
def test_an_edit_costs_in_proportion_to_its_distance_from_the_end(edited):
    engine, prompt = hybrid(), text(4200)
    ask(engine, prompt)
    assert 0 < 4200 - cached(engine, prompt[:-edited] + text(9, 1)) <= 8 * edited


def test_a_shared_system_prompt_is_saved_where_prompts_are_seen_to_part():
    engine, system = hybrid(), text(200)
    hits = [cached(engine, system + text(700, seed)) for seed in range(1, 5)]
    assert hits == [0, 0, 192, 192]


def test_prompts_that_arrive_together_compute_what_they_share_once():
    prompts = [text(200) + text(150, seed) for seed in range(1, 9)]
    assert ask(hybrid(), *prompts)[1] == 192 + 8 * 158


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("mode", ["plain", "overlap", "pipeline"])
def test_choices_and_beams_share_their_prompts_state(mode, caching):
    engine, prompt = hybrid(prefix_caching=caching, **MODES[mode]), text(600)
    assert ask(engine, *[prompt] * 8, each_choice=True, family=1)[1] == 592 + 8 * 8
    for length in range(1, 20):  # each round of a beam search is a new submission of each beam
        beams = [prompt + text(length, seed) for seed in range(1, 4)]
        assert ask(engine, *beams, family=1)[1] <= 3 * 17


def test_a_pinned_system_prompt_outlasts_other_traffic():
    engine, system = hybrid(slots=8), text(100)
    ask(engine, system + text(300, 1), pinned_tokens=100)
    ask(engine, *(text(80, seed) for seed in range(2, 20)))
    assert cached(engine, system + text(9, 2), pinned_tokens=100) == 96


def test_a_hit_needs_a_state_as_well_as_pages():
    engine, prompt = hybrid(slots=8), text(100)
    ask(engine, prompt)
    assert cached(engine, prompt) == 96
    ask(engine, *(text(80, seed) for seed in range(2, 20)))
    assert len(engine._scheduler.cache.pool._page_of) == 6 + 18 * 5  # no page was evicted
    assert cached(engine, prompt) == 0


def test_a_long_reply_keeps_one_state_and_does_not_evict_that_of_its_prompt():
    engine, prompt = hybrid(slots=8), text(100)
    ask(engine, prompt, max_tokens=300)
    assert len(engine._scheduler.cache.states.pool._page_of) == 3  # at 80, 96 and 384
    assert cached(engine, prompt + text(9, 1)) == 96


@pytest.mark.parametrize("mode", MODES)
def test_many_replies_and_their_drafts_do_not_evict_the_state_of_an_earlier_prompt(mode):
    engine, prompt = hybrid(slots=32, **MODES[mode]), text(100)
    ask(engine, prompt)
    ask(engine, *(text(seed, seed) for seed in range(1, 17)), max_tokens=80)
    assert cached(engine, prompt + text(9, 1)) == 96
    assert bool(engine.load.accepted_draft_tokens) == (mode == "draft")


def test_with_few_slots_a_replys_latest_state_takes_the_place_of_the_one_before():
    engine, prompts = hybrid(slots=8), [text(5, seed) for seed in range(3)]
    outcomes, _ = ask(engine, *prompts, max_tokens=80)
    assert cached(engine, prompts[2] + outcomes[2].token_ids) == 80


def test_a_paused_sequence_keeps_its_state():
    engine, outcomes = hybrid(max_seqs=1, prefix_caching=False), {}
    long = Submission(0, TokenPrompt(text(50)), TokenSampling(30, ignore_eos=True))
    engine.submit([long])
    for _ in range(5):
        step_into(engine, outcomes)
    engine.submit([replace(long, sequence_id=1, prompt=TokenPrompt(text(9, 1)), priority=-1)])
    step_into(engine, outcomes)
    assert engine._scheduler.admission.paused
    while engine.has_work:
        step_into(engine, outcomes)
    assert outcomes[0].token_ids == expected_output(long) and not engine.load.recomputed_tokens


def test_a_lost_slot_stops_the_engine_when_it_falls_idle():
    engine = hybrid()
    engine._scheduler.cache.states.pool.allocate()
    engine.submit([Submission(0, TokenPrompt(text(9)), TokenSampling(1))])
    with pytest.raises(AssertionError, match="1 of 64 state slots are in use"):
        engine.step()
