"""Fair steps: no request keeps a small one waiting, and making way costs little."""

import sys
import tracemalloc
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from lockstep.kernels.inputs import Samples
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from tests.support.engine.fake_engine import expected_output, fake_engine, fake_limits
from tests.support.engine.runs import run, step_into

LIMITS = fake_limits(16, 256, 512, 256, 32_768)  # the defaults on a CPU
IDS = count()


class FreeModel:
    """Picks tokens without looking at any, so that loads can have their real size."""

    def forward(self, inputs):
        pass

    def sample(self, inputs):
        zeros = np.zeros(len(inputs.uniform), np.int32)
        picked = 1 + (60 * inputs.uniform).astype(np.int32)
        return Samples(picked, zeros, zeros, zeros, zeros[:, None], zeros[:, None])

    def fence(self):
        return lambda: None


def request(prompt_len, max_tokens, n=1, rules=None, **fields):
    family = next(IDS)
    ids = np.random.default_rng(family).integers(1, 60, prompt_len)
    prompt = TokenPrompt(tuple(ids.tolist()))
    task = TokenSampling(max_tokens, temperature=1.0, ignore_eos=True, **rules or {})
    fields["family"] = family if n > 1 else None
    return [Submission(next(IDS), prompt, task, choice=choice, **fields) for choice in range(n)]


def requests(number, *args, **fields):
    return [s for _ in range(number) for s in request(*args, **fields)]


def steps_to_answer(engine, submissions):
    engine.submit(submissions)
    waiting = {submission.sequence_id for submission in submissions}
    for steps in range(1, 60):
        waiting -= {update.sequence_id for update in engine.step().updates if update.finish}
        if not waiting:
            return steps
    return None


LOADS = {
    "choices": lambda: request(20, 400, n=256),
    "choices at a worse priority": lambda: request(20, 400, n=256, priority=1),
    "choices of a long prompt": lambda: request(4000, 400, n=256),
    "requests at a worse priority": lambda: requests(300, 20, 400, priority=1),
    "a long prompt": lambda: request(32_000, 1),
    "a long prompt at a better priority": lambda: request(32_000, 1, priority=-1),
    "a long prompt to score": lambda: request(32_000, 1, rules={"prompt_logprobs": 0}),
    "long prompts": lambda: requests(4, 20_000, 100),
    "a call of short prompts": lambda: requests(2048, 8, 400, call_id="a"),
    "a call of longer prompts": lambda: requests(300, 400, 1, call_id="a"),
    "two calls": lambda: requests(300, 8, 400, call_id="a") + requests(300, 8, 400, call_id="b"),
}


@pytest.mark.parametrize(("num_pages", "background"), [(20_000, False), (2_100, True)])
@pytest.mark.parametrize("load", LOADS)
def test_a_small_request_is_answered_within_three_steps(load, num_pages, background):
    engine = fake_engine(num_pages, LIMITS, model=FreeModel(), background=background)
    engine.submit(LOADS[load]())
    for steps in (0, 1, 12, 25):
        for _ in range(steps):
            engine.step()
        assert steps_to_answer(engine, request(10, 1)) in (1, 2, 3)


@pytest.mark.parametrize(("prompt_len", "most_steps"), [(60, 1), (200, 34)])
@pytest.mark.parametrize("fields", [{"call_id": "a"}, {"priority": 1}], ids=str)
def test_a_full_pool_makes_way(fields, prompt_len, most_steps):
    engine = fake_engine(200, LIMITS, model=FreeModel())
    engine.submit(requests(40, 330, 400, **fields))
    for _ in range(20):
        engine.step()
    assert steps_to_answer(engine, request(prompt_len, 1)) <= most_steps


def test_preempting_all_that_run_in_vain_stops_no_one():
    engine, outcomes = fake_engine(16, fake_limits(max_tokens=64)), {}
    (first,) = request(32, 8)
    sharer = replace(first, sequence_id=next(IDS), priority=1)
    engine.submit([first, sharer])
    step_into(engine, outcomes)
    engine.submit(later := request(40, 2) + request(3, 2, priority=2))
    # The paused one keeps the pages that they share, and its turn comes after the newcomer's.
    admission = engine._admission
    admission._pause(paused := admission.running[0])
    admission.waiting._turns.end_turn(paused.line)
    for _ in range(40):
        step_into(engine, outcomes)
    for submission in (first, sharer, *later):
        assert outcomes[submission.sequence_id].token_ids == expected_output(submission)


def test_replies_that_fill_every_step_make_way():
    engine = fake_engine(2000, fake_limits(16, 64, 64), model=FreeModel())
    engine.submit(request(1, 200, n=64))
    engine.step()
    assert steps_to_answer(engine, request(20, 1)) == 1


@pytest.mark.parametrize("caching", [True, False])
def test_a_lone_call_has_every_seat_and_loses_no_work_by_making_way(caching):
    engine, outcomes = fake_engine(400, prefix_caching=caching), {}
    call, others = requests(8, 3, 30, call_id="a"), requests(10, 3, 2)
    engine.submit(call)
    assert len(step_into(engine, outcomes).updates) == 8
    for other in others:
        engine.submit([other])
        assert len(step_into(engine, outcomes).updates) == 8 and other.sequence_id in outcomes
    while engine.has_work:
        step_into(engine, outcomes)
    assert all(outcomes[s.sequence_id].token_ids == expected_output(s) for s in call + others)
    assert engine.load.computed_tokens == 8 * 32 + 10 * 4


def test_short_prompts_leave_a_long_one_half_of_each_step():
    engine, (long,) = fake_engine(20_000, LIMITS, model=FreeModel()), request(5120, 1)
    engine.submit([long])
    outcomes = {}
    for _ in range(20):
        step_into(engine, outcomes)
        engine.submit(requests(30, 20, 1))
    assert long.sequence_id in outcomes and len(outcomes) > 200


def test_short_prompts_cannot_keep_the_pages_from_a_long_one():
    engine, outcomes = fake_engine(100, LIMITS, model=FreeModel()), {}
    engine.submit([*request(500, 20), *(long := request(1590, 1))])
    for _ in range(40):
        engine.submit(request(10, 8))
        step_into(engine, outcomes)
    assert long[0].sequence_id in outcomes


@pytest.mark.parametrize(
    ("prompt_len", "rules"),
    [
        (8, {"logit_bias": tuple((token, 1.0) for token in range(16_384))}),
        (8, {"bad_words": tuple((token, 7) for token in range(4000))}),
        (30_000, {"repetition_penalty": 1.2}),
    ],
    ids=["logit_bias", "bad_words", "repetition_penalty"],
)
def test_further_choices_cost_little_python_and_memory(prompt_len, rules):
    def cost(n):
        engine, lines = fake_engine(20_000, LIMITS, model=FreeModel()), [0]
        engine._vocabulary = vocabulary = engine._vocabulary._replace(size=32_000)
        engine._intake._vocab_size = vocabulary.size
        prompt = TokenPrompt(tuple(range(1, prompt_len + 1)))
        task = TokenSampling(4, temperature=1.0, ignore_eos=True, **rules)

        def trace(frame, *_):
            # The pages that a choice shares are counted one by one, which is quick.
            if frame.f_globals["__name__"].endswith((".rules", ".intake", ".prefix")):
                lines[0] += 1
                return trace

        tracer = sys.gettrace()
        tracemalloc.start()
        sys.settrace(trace)
        try:
            engine.submit([Submission(i, prompt, task, choice=i, family=0) for i in range(n)])
            while len(updates := engine.step().updates) < n:
                assert not any(update.error for update in updates)
            return np.array([lines[0], tracemalloc.get_traced_memory()[0]])
        finally:
            sys.settrace(tracer)
            tracemalloc.stop()

    lines, held_bytes = (cost(11) - cost(1)) / 10
    assert lines < 1000 and held_bytes < 20_000 + 6 * prompt_len


def test_choices_that_share_rules_end_as_they_would_alone():
    rules = {"logit_bias": ((3, 1.0),), "repetition_penalty": 1.3, "frequency_penalty": 0.5}
    choices, seen = request(6, 12, n=3, rules=rules | {"min_tokens": 4}), []

    class Watched(FreeModel):
        def sample(self, inputs):
            edits = inputs.edits
            columns = (edits.token_ids, edits.bias, edits.repetition, edits.penalty)
            rows = np.split(np.stack(columns, 1), edits.starts[1:-1])
            seen.extend(sorted(row.tolist()) for row in rows)
            return super().sample(inputs)

    run(fake_engine(model=Watched()), choices)
    together, seen[:] = list(seen), []
    for choice in choices:
        run(fake_engine(model=Watched()), [choice])
    assert sorted(together) == sorted(seen) and len(seen) == 36
