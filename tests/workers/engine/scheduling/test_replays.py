"""A replay gives the marks that its reply had, and takes nothing from any client."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lockstep.protos.config import SpeculativeConfig
from lockstep.protos.model import Adapter
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import (
    NOT_FINITE_MARK,
    Submission,
    TokenSampling,
    WeightCheck,
    task_for,
)
from lockstep.workers.engine.speculation.speculator import Speculator
from lockstep.workers.rank import checksums
from lockstep.workers.rank.runner import ModelRunner
from tests.support.engine.fake_engine import (
    POISON,
    VOCAB_SIZE,
    FakeModel,
    check_pages,
    expected_output,
    fake_engine,
    fake_limits,
)
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run, step_into
from tests.support.models.checkpoints import tiny_checkpoint
from tests.workers.engine.test_same_tokens import OPTIONS, make_submissions

CHECK = Submission(10**6, TokenPrompt(()), WeightCheck())


def audited_engine(*arguments, **options):
    return fake_engine(*arguments, check_weights=lambda part: (None, part < 3), **options)


def replay_of(submission, outcome):
    replayed_ids = (*outcome.token_ids, 0)[: len(outcome.marks)]
    return replace(submission, sequence_id=1000 + submission.sequence_id, replayed_ids=replayed_ids)


def real_submissions():
    """Each kind of rule, and every third with no logprobs asked for."""
    submissions = []
    for each in make_submissions(count=2 * len(OPTIONS), longest_prompt=60):
        task = replace(each.task, logprobs=None) if each.sequence_id % 3 == 0 else each.task
        submissions.append(replace(each, task=task_for(task), marked=True))
    listing = TokenSampling(4, logprobs=0, logprob_token_ids=(5, 9))
    return [*submissions, Submission(99, TokenPrompt((4, 5)), listing, (6, 7), marked=True)]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {"max_num_batched_tokens": 4096}),
        ({}, {"tensor_parallel_size": 2, "stages": 2, "max_num_batched_tokens": 56}),
        ({"family": "mistral", "sliding_window": 9}, {"block_size": 4}),
    ],
    ids=str,
)
def test_every_kind_of_reply_is_replayed_to_the_bit(model, options):
    model, submissions = tiny_checkpoint(**model), real_submissions()
    speculative = SpeculativeConfig(prompt_lookup_min=1)
    with started_engine(model, speculative=speculative, num_gpu_blocks_override=14) as engine:
        served = run(engine, submissions)
        assert served == run(engine, [replace(s, marked=False) for s in submissions])
        assert engine.load.accepted_draft_tokens
    assert all(len(o.marks) == max(1, len(o.token_ids)) and not o.error for o in served)
    replays = list(map(replay_of, submissions, served))
    with started_engine(model, audit_fraction=1.0, **options) as engine:
        assert [o.marks for o in run(engine, replays)] == [o.marks for o in served]
        # Other logprobs, with the same greedy tokens or none, give other marks.
        for replay in (replays[0], replays[11]):
            ids = replay.prompt.ids
            changed = replace(replay, prompt=TokenPrompt((*ids[:-2], ids[-2] + 1, ids[-1])))
            assert run(engine, [changed])[0].marks[0] != run(engine, [replay])[0].marks[0]


def test_a_weight_check_names_the_rank_whose_weights_changed(monkeypatch):
    monkeypatch.setattr(checksums, "PART_BYTES", 1 << 18)
    runners, take = {}, ModelRunner.take_checksums

    def note(runner):
        runners[2 * (1 - runner._peers.stage.index) + runner._peers.exchange.rank] = runner
        take(runner)

    monkeypatch.setattr(ModelRunner, "take_checksums", note)
    stream = Submission(0, TokenPrompt((5, 6)), TokenSampling(40, ignore_eos=True))
    with started_engine(tiny_checkpoint(), 2, stages=2, audit_fraction=1.0) as engine:
        engine.submit([stream, CHECK])
        outcomes = {}
        while CHECK.sequence_id not in outcomes:
            step_into(engine, outcomes)
        assert outcomes[CHECK.sequence_id].finish == "stop"
        assert 1 < len(outcomes[0].token_ids) < 40, "the stream went on between the parts"
        engine.abort_all()
        for rank, runner in runners.items():
            weights = max(runner._decoder.resident_tensors(), key=lambda tensor: tensor.nbytes)
            weights[-1] ^= 4
            assert f"of rank {rank} " in str(run(engine, [CHECK])[0].error)
            weights[-1] ^= 4
    assert len(runners) == 4


def random_submission(rng, sequence_id):
    prompt = tuple(rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 24)))
    rules = {"temperature": 1.0, "prompt_logprobs": rng.choice([None, None, 1])}
    task = task_for(TokenSampling(rng.choice([0, 1, 20]), sequence_id, **rules))
    priority = rng.choice([0, 0, 2**63 - 1])
    return Submission(sequence_id, TokenPrompt(prompt), task, priority=priority, marked=True)


@pytest.mark.parametrize("caches", [{}, {"windows": (None, 5)}, {"state_slots": 4}], ids=str)
@pytest.mark.parametrize("options", [{}, {"background": True}, {"depth": 3}], ids=str)
def test_clients_get_the_same_steps_with_and_without_replays(options, caches):
    beside_clients = 0
    for seed in range(5):
        rng = random.Random(seed)
        limits = fake_limits(4, rng.choice([1, 4]), rng.choice([4, 32]), max_model_len=48)
        shape = {"limits": limits, "prefix_caching": False, **caches, **options}
        pages = rng.choice([12, 20, 100])
        past = [random_submission(rng, i) for i in range(6)]
        served = run(audited_engine(pages, **shape), past)
        replays = list(map(replay_of, past, served))
        clients = [random_submission(rng, i) for i in range(10)]
        histories = []
        for extra in ([], replays):
            engine, history, outcomes = audited_engine(pages, **shape), [], {}
            engine.submit([*extra, *clients])
            while engine.has_work:
                report = step_into(engine, outcomes)
                check_pages(engine)
                load = engine.load
                if report and (own := [u for u in report.updates if u.sequence_id < 1000]):
                    gauges = (load.running, load.waiting, load.preemptions, load.used_pages)
                    history.append((load.steps, gauges, own))
                    audit_tokens = load.audit_tokens
            histories.append(history)
        beside_clients += audit_tokens
        assert [outcomes[r.sequence_id].marks for r in replays] == [o.marks for o in served]
        assert all(outcomes[c.sequence_id].token_ids == expected_output(c) for c in clients)
        # With several steps in flight, a replay may fill one that would have stayed empty.
        assert options or histories[0] == histories[1], f"seed {seed}"
        engine._scheduler.cache.pool.check_idle()
    assert beside_clients > 100


def test_a_replay_neither_reads_the_cache_nor_leaves_anything_in_it():
    engine = audited_engine(num_pages=12)
    asked = Submission(0, TokenPrompt(tuple(range(9, 26))), TokenSampling(4), marked=True)
    replay = replay_of(asked, *run(engine, [asked]))
    cached = dict(engine._scheduler.cache.pool._page_of)
    others = [replace(replay, sequence_id=i, prompt=TokenPrompt((i,) * 17)) for i in range(1, 9)]
    run(engine, [replay, *others])
    assert engine.load.audit_tokens == 9 * 20 and engine.load.recomputed_tokens == 0
    assert cached and engine._scheduler.cache.pool._page_of == cached


def test_a_replay_gives_up_before_it_would_unpin_a_prefix():
    engine = audited_engine(num_pages=8)
    pinned = Submission(0, TokenPrompt((9,) * 17), TokenSampling(1), pinned_tokens=16)
    replay = Submission(1, TokenPrompt((8,) * 30), TokenSampling(1), replayed_ids=(0,))
    run(engine, [pinned])
    assert "no room" in str(run(engine, [replay])[0].error)
    assert run(engine, [pinned])[0].cached_tokens == 16


def test_a_replay_takes_an_adapter_s_slot_only_from_an_idle_group():
    engine = audited_engine(max_loras=1)
    first, second = (
        Submission(i, TokenPrompt((9,), adapter=Adapter("", None, str(i))), TokenSampling(9))
        for i in (1, 2)
    )
    served = run(engine, [replace(first, marked=True)])[0]
    replay = replay_of(first, served)
    run(engine, [second])
    assert "no room" in str(run(engine, [second, replay])[1].error)
    assert run(engine, [replay])[0].marks == served.marks


def test_logits_that_are_not_finite_have_their_own_mark():
    engine = audited_engine()
    asked = Submission(0, TokenPrompt((9, POISON)), TokenSampling(4), marked=True)
    (served,) = run(engine, [asked])
    assert served.marks == run(engine, [replay_of(asked, served)])[0].marks == (NOT_FINITE_MARK,)


class LeakyModel(FakeModel):
    """As in CUDA's attention, a NaN reaches the earlier rows of its sequence's step."""

    def sample(self, inputs):
        samples = super().sample(inputs)
        samples.status[:] = samples.status.max()
        return samples


@pytest.mark.parametrize("kind", [FakeModel, LeakyModel])
def test_a_poisoned_draft_gives_no_mark_that_a_replay_would_not(kind):
    drafter = SimpleNamespace(
        cost=0.0,
        backlog=lambda sequence: 0,
        propose=lambda wanted: [(POISON,) * (len(s.tokens) == 4) for s, _ in wanted],
    )
    model = kind(fake_limits(max_seqs=9, max_tokens=64))
    engine = audited_engine(model=model, speculate=lambda cache: Speculator(drafter, 1, 100.0))
    asked = Submission(0, TokenPrompt((9, 8)), TokenSampling(6, ignore_eos=True), marked=True)
    (served,) = run(engine, [asked])
    assert len(served.token_ids) == (2 if kind is LeakyModel else 6)
    assert run(engine, [replay_of(asked, served)])[0].marks == served.marks


@pytest.mark.parametrize("options", [{}, {"background": True}, {"depth": 3}], ids=str)
def test_an_urgent_replay_overtakes_those_that_wait_or_have_begun(options):
    engine = audited_engine(**options)
    asked = Submission(0, TokenPrompt((9,) * 20), TokenSampling(20, ignore_eos=True), marked=True)
    (served,) = run(engine, [asked])
    replay, outcomes = replay_of(asked, served), {}
    engine.submit([replace(replay, sequence_id=i) for i in (1, 2)])
    for _ in range(6):
        step_into(engine, outcomes)
    engine.submit([replace(replay, sequence_id=3, priority=-1)])
    while engine.has_work:
        step_into(engine, outcomes)
        check_pages(engine)
    assert [(i, o.marks) for i, o in outcomes.items()] == [(i, served.marks) for i in (3, 1, 2)]


def test_an_engine_with_no_room_for_audits_refuses_their_work():
    replay = Submission(0, TokenPrompt((9,)), TokenSampling(1), replayed_ids=(0,))
    assert all("audit_fraction" in str(o.error) for o in run(fake_engine(), [replay, CHECK]))
