"""Outcomes, aborts, failures and the order of a step, over a fake model."""

import subprocess
import sys
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from lockstep.protos.errors import GenerationError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Scoring, Submission, TokenSampling
from tests.support.engine.fake_engine import (
    POISON,
    FakeModel,
    expected_output,
    fake_engine,
    fake_limits,
)
from tests.support.engine.runs import run

GOOD = Submission(0, TokenPrompt((1, 2, 3)), TokenSampling(20, ignore_eos=True))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (Submission(1, TokenPrompt((1, 2, 3, 4, POISON)), TokenSampling(5)), "not finite"),
        (Submission(1, TokenPrompt((POISON, 1)), Scoring(prompt_logprobs=1)), "not finite"),
        (Submission(1, TokenPrompt((1,) * 64), TokenSampling(5)), "at least 65 tokens.* allow 64"),
        (Submission(1, TokenPrompt(()), TokenSampling(5)), "no tokens"),
        (
            Submission(1, TokenPrompt((1, 999)), TokenSampling(5, prompt_logprobs=0)),
            "token 999 is outside",
        ),
        (
            Submission(1, TokenPrompt((1,)), TokenSampling(5, logit_bias=((-1, 1.0),))),
            "token -1 is outside",
        ),
        (
            Submission(1, TokenPrompt((1,)), TokenSampling(5, min_tokens=1, stop_token_ids=(65,))),
            "token 65",
        ),
        (Submission(1, TokenPrompt((2**40,)), TokenSampling(5)), "OverflowError"),
        (
            Submission(1, TokenPrompt((1,)), TokenSampling(5, allowed_token_ids=(10**6,))),
            "IndexError",
        ),
    ],
)
def test_a_failure_ends_its_own_sequence_only(bad, reason, overlap):
    good, failed = run(fake_engine(16, background=overlap), [GOOD, bad])
    assert good.token_ids == expected_output(GOOD)
    assert (failed.finish, failed.token_ids) == ("error", ())
    with pytest.raises(GenerationError, match=reason):
        raise failed.error


@pytest.mark.parametrize("overlap", [False, True])
def test_poisoned_pages_are_not_cached(overlap):
    engine = fake_engine(background=overlap)
    poisoned = Submission(0, TokenPrompt((POISON, *range(20))), TokenSampling(5), pinned_tokens=8)
    run(engine, [poisoned])
    assert run(engine, [poisoned])[0].cached_tokens == 0


def test_a_reply_ends_where_the_pool_does():
    (outcome,) = run(fake_engine(4), [GOOD])
    assert (outcome.finish, outcome.token_ids) == ("length", expected_output(GOOD)[:13])


def test_a_resumed_sequence_that_has_all_its_tokens_ends_at_once():
    (outcome,) = run(fake_engine(), [replace(GOOD, output_ids=expected_output(GOOD))])
    assert (outcome.finish, outcome.token_ids) == ("length", ())


@pytest.mark.parametrize("overlap", [False, True])
def test_abort_frees_everything_by_the_next_report(overlap):
    engine = fake_engine(6, background=overlap)
    engine.submit([replace(GOOD, sequence_id=n) for n in range(20)])
    while not engine.load.preempted:
        engine.step()
    engine.submit([Submission(50, TokenPrompt(()), TokenSampling(1))])
    engine.abort([*range(20), 50, 99])
    report = engine.step()
    load = report.load
    assert report.updates == () and not engine.has_work
    assert (load.running, load.waiting, load.preempted, load.used_pages) == (0, 0, 0, 0)


def test_only_a_higher_attempt_replaces_a_sequence():
    engine = fake_engine()
    engine.submit([replace(GOOD, attempt=1), replace(GOOD, attempt=3)])
    engine.step()
    engine.submit([replace(GOOD, attempt=2), replace(GOOD, attempt=3)])
    (update,) = engine.step().updates
    assert (update.attempt, update.token_ids) == (3, expected_output(GOOD)[1:2])


def test_durations_add_up_over_the_attempt():
    ticks = count(100)
    engine = fake_engine(clock=lambda: next(ticks))
    engine.submit([GOOD], arrived_s=93)
    (first,), (second,) = engine.step().updates, engine.step().updates
    assert first.queue_s == second.queue_s == 7
    assert first.scheduler_s > 0 and 0 < first.forward_s < first.execute_s
    assert second.execute_s == 2 * first.execute_s


@pytest.mark.parametrize("options", [{}, {"background": True}, {"depth": 3}], ids=str)
def test_the_models_time_is_counted_exactly_once_however_steps_overlap(options):
    model = FakeModel(fake_limits(max_tokens=4))
    engine = fake_engine(64, model.limits, model=model, clock=lambda: model.batches, **options)
    engine.submit(
        [Submission(0, TokenPrompt(tuple(range(1, 21))), TokenSampling(6, ignore_eos=True))]
    )
    updates = []
    while engine.has_work:
        updates += engine.step().updates
    assert updates[-1].forward_s == updates[-1].execute_s == model.batches == 10


class QueueingModel(FakeModel):
    """Notes each call with the number of the batch that it concerns."""

    def __init__(self, limits):
        super().__init__(limits)
        self.calls = []

    def forward(self, inputs):
        super().forward(inputs)
        self.calls.append(f"forward {self.batches}")

    def sample(self, inputs):
        self.calls.append(f"sample {self.batches}")
        samples, wait = super().sample(inputs), self.fence()
        return SimpleNamespace(result=lambda: wait() or samples)

    def fence(self):
        return lambda batch=self.batches: self.calls.append(f"wait {batch}")


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_step_is_launched_before_the_tokens_of_the_last_one_are_read(penalty):
    model = QueueingModel(fake_limits())
    request = replace(GOOD, task=replace(GOOD.task, frequency_penalty=penalty))
    (outcome,) = run(fake_engine(model=model, background=True), [request])
    steps = [(f"forward {n}", f"wait {n - 1}", f"sample {n}") for n in range(2, 21)]
    assert model.calls == ["forward 1", "sample 1", *sum(steps, ()), "wait 20"]
    assert outcome.token_ids == expected_output(GOOD)


def test_the_host_stays_one_step_ahead_through_a_long_prompt():
    model = QueueingModel(fake_limits(max_tokens=4))
    request = Submission(0, TokenPrompt(tuple(range(1, 17))), TokenSampling(1))
    run(fake_engine(64, model.limits, model=model, background=True), [request])
    steps = [(f"forward {n}", f"wait {n - 1}") for n in range(2, 5)]
    assert model.calls == ["forward 1", *sum(steps, ()), "sample 4", "wait 4"]


def test_the_decisions_import_no_torch():
    code = "import sys, lockstep.workers.engine.thread; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
