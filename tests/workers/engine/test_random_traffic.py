"""Seeded traffic through engines of random shapes, over a model that shows any cache fault."""

import random
from dataclasses import replace

import pytest

from lockstep.protos.model import Adapter
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling, task_for
from lockstep.workers.engine.cache import loads as page_loads
from lockstep.workers.engine.speculation.drafters import ModelDrafter
from lockstep.workers.engine.speculation.heads import HeadDrafter
from lockstep.workers.engine.speculation.speculator import Speculator
from lockstep.workers.pages import form
from lockstep.workers.pages.memory import MemoryTier
from tests.support.engine.fake_engine import (
    POISON,
    VOCAB_SIZE,
    FakeHead,
    FakeModel,
    check_pages,
    expected_logprob,
    expected_output,
    fake_engine,
    fake_limits,
)
from tests.support.engine.fake_pages import ByHand, FakeCaches, FakeFolder, attach_store
from tests.support.engine.runs import step_into

BROKEN = Adapter("broken", None, "0")
ADAPTERS = [*[None] * 9, *(Adapter("path", None, digest) for digest in "111223"), BROKEN]
WINDOWS = [(2,), (9,), (None, 2), (None, 16), (None, 7, 7, 7), (None, 20, 5), (24, 3)]


class SloppyModel(FakeModel):
    """A draft model that is right most of the time."""

    def sample(self, inputs):
        samples = super().sample(inputs)
        samples.token_ids[samples.token_ids % 5 == 1] = 2
        return samples


class SloppyHead(SloppyModel, FakeHead):
    """Likewise a head."""


class Oracle:
    """A drafter with no pages, as `ngram` is, that is right most of the time."""

    cost = 0.0

    def backlog(self, sequence):
        return 0

    def propose(self, wanted):
        return [self._guess(sequence, depth) for sequence, depth in wanted]

    def _guess(self, sequence, depth):
        made = len(sequence.tokens) - len(sequence.submission.prompt.ids)
        coming = expected_output(sequence.submission)[made : made + depth]
        return tuple(2 if token % 5 == 1 else token for token in coming)


def random_engine(rng, mode, windowed, hybrid):
    limits = fake_limits(
        page_size=rng.choice([1, 2, 4, 16]),
        max_seqs=rng.choice([1, 3, 16]),
        max_tokens=rng.choice([1, 5, 16, 128]),
        max_logit_rows=rng.choice([2, 7, None]),
        max_model_len=64,
    )
    options = {"background": mode == "overlap", "max_loras": rng.choice([1, 2])}
    if "pipeline" in mode:
        options["depth"] = rng.randint(2, 4)
    if windowed:
        options |= {"windows": rng.choice(WINDOWS), "padding": rng.choice([1.0, 1.125, 100.0])}
    if hybrid:
        options["state_slots"] = rng.choice([4, 6, 24, 200])
    draft_slots = rng.choice([0, 2, 7, 40]) if hybrid else 0

    def speculate(cache):
        model = SloppyModel(limits, state_slots=draft_slots)
        drafter = Oracle() if windowed else ModelDrafter(model, cache, 50, 0.0, draft_slots)
        return Speculator(drafter, max_depth=4, balance_rows=100)

    if "draft" in mode:
        options["speculate"] = speculate
    if mode == "head":
        options["windows"] = windows = (None, *options.get("windows", ())[1:])
        options["model"] = served = FakeModel(limits, windows)
        options["lookahead"] = 1
        options["speculate"] = lambda cache: Speculator(
            HeadDrafter(SloppyHead(served), cache, 0.0, range(VOCAB_SIZE)), 4, balance_rows=100
        )
    ticks = iter(range(10**9))
    pool_tokens = rng.choice([48, 48, 64, 400] if windowed else [48, 64, 80, 400])
    if windowed and not hybrid and limits.max_seqs > 1:  # then sequences may outgrow `num_pages`
        options["caps_sequences"] = False
    return fake_engine(
        pool_tokens // limits.page_size,
        limits,
        prefix_caching=rng.random() < 0.7,
        clock=lambda: next(ticks) / 10,
        **options,
    )


def random_submission(rng, sequence_id, stems, adapters):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(1, len(stem))] + tuple(rng.choices(range(3), k=rng.randint(0, 6)))
    sampling = TokenSampling(
        max_tokens=rng.choice([0, 1, 2, 10, 40, 40]),
        seed=rng.randrange(3),
        temperature=rng.choice([0.0, 1.0]),
        ignore_eos=rng.random() < 0.5,
        stop_token_ids=rng.choice([(), (5, 6)]),
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=rng.choice([None, None, 1]),
    )
    return Submission(
        sequence_id,
        TokenPrompt(
            prompt,
            cache_salt=rng.choice(["", "", "tenant"]),
            adapter=None if POISON in prompt else rng.choice(adapters),
        ),
        task_for(sampling),
        choice=rng.randrange(2),
        family=rng.choice([None, 1, 2]),
        priority=rng.choice([0, 0, -1, 3]),
        pinned_tokens=rng.choice([0, 0, 0, 16]),
        call_id=rng.choice(["", "", "call"]),
    )


def check_outcome(submission, outcome, longest):
    prompt, sampling = submission.prompt.ids, submission.task
    if POISON in prompt:
        assert outcome.finish == "error" and "not finite" in str(outcome.error)
        return
    if submission.prompt.adapter == BROKEN:
        assert outcome.finish == "error" and "did not load" in str(outcome.error)
        return
    output = expected_output(submission, longest)
    assert outcome.finish in ("stop", "length") and outcome.token_ids == output
    whole = prompt + output
    scores = [expected_logprob(whole[:n], submission.prompt.adapter) for n in range(1, len(whole))]
    if sampling.max_tokens and sampling.logprobs is not None:
        assert [entry.logprob for entry in outcome.logprobs] == scores[len(prompt) - 1 :]
    if sampling.prompt_logprobs is not None:
        assert [entry.logprob for entry in outcome.prompt_logprobs] == scores[: len(prompt) - 1]


def add_tiers(rng, engine, mode, copies):
    head = engine._speculator._drafter._executor if mode == "head" else None
    memory, folder = (
        {"memory": MemoryTier(rng.choice([8_000, 2**20]))},
        {"folder": FakeFolder(2**20)},
    )
    tiers = rng.choice([memory, folder, memory | folder])
    attach_store(engine, copies, FakeCaches(engine._executor, head), address="here", **tiers)


def run_traffic(seed, mode, windowed, hybrid, tiers=False):
    rng, copies = random.Random(seed), ByHand()
    engine = random_engine(rng, mode, windowed, hybrid)
    if tiers and engine._cache.prefixes.enabled:
        add_tiers(rng, engine, mode, copies)
    stems = [tuple(rng.choices(range(VOCAB_SIZE), k=36)) for _ in range(3)]
    stems.append((*stems[0][:20], POISON, *stems[0][:9]))
    adapters = rng.choice([[None], ADAPTERS])
    to_come = [random_submission(rng, index, stems, adapters) for index in range(25)]
    live, outcomes, arrived_s = {}, {}, {}
    for _ in range(20_000):
        while to_come and rng.random() < 0.4:
            live[to_come[-1].sequence_id] = to_come[-1]
            arrived_s[to_come[-1].sequence_id] = engine.clock()
            engine.submit([to_come.pop()])
        if live and rng.random() < 0.03:
            engine.abort([live.pop(rng.choice(list(live))).sequence_id])
        if live and rng.random() < 0.05:
            known = rng.choice(list(live.values()))
            if outcome := outcomes.get(known.sequence_id):
                again = replace(known, output_ids=outcome.token_ids, attempt=known.attempt + 1)
                live[known.sequence_id] = again
                engine.submit([again])
        while copies.jobs and rng.random() < 0.8:
            copies.advance(rng.choice(copies.jobs))
        report = step_into(engine, outcomes)
        check_pages(engine)
        for update in report.updates if report else ():
            assert update.attempt == live[update.sequence_id].attempt
            # Steps overlap, but no moment may be counted twice.
            lived_s = engine.clock() - arrived_s[update.sequence_id] - update.queue_s
            assert 0 <= update.forward_s <= update.execute_s + 1e-6 <= lived_s
            if update.finish:
                submission, outcome = live.pop(update.sequence_id), outcomes[update.sequence_id]
                check_outcome(submission, outcome, engine.capacity.max_sequence_tokens)
        if not (to_come or engine.has_work):
            break
    load = engine.load
    assert not live and not engine.has_work
    assert (load.running, load.waiting, load.preempted, load.used_pages) == (0, 0, 0, 0)
    return load


@pytest.mark.parametrize("caches", ["whole", "windowed", "hybrid", "windowed hybrid"])
@pytest.mark.parametrize(
    "mode", ["plain", "overlap", "draft", "head", "pipeline", "pipeline+draft"]
)
def test_every_sequence_gets_its_own_tokens_and_no_page_is_lost(mode, caches):
    loads, windowed, hybrid = [], "windowed" in caches, "hybrid" in caches
    seeds = {"whole": 80, "windowed": 60, "hybrid": 24, "windowed hybrid": 12}[caches]
    for seed in range(seeds):
        try:
            loads.append(run_traffic(seed, mode, windowed, hybrid))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert sum(load.preemptions for load in loads) > (
        seeds / 6 if hybrid else 25 if windowed else 50
    )
    assert sum(load.prefix_hit_tokens for load in loads) > (5 * seeds if hybrid else 1000)
    if "draft" in mode or mode == "head":
        drafted = sum(load.draft_tokens for load in loads)
        assert 0.4 * drafted < sum(load.accepted_draft_tokens for load in loads) < drafted


@pytest.mark.parametrize("caches", ["whole", "windowed", "hybrid", "windowed hybrid"])
@pytest.mark.parametrize("mode", ["plain", "overlap", "draft", "head", "pipeline"])
def test_and_so_with_tiers_whose_copies_lag_behind_the_steps(mode, caches, monkeypatch):
    monkeypatch.setattr(page_loads, "LEAST_TOKENS", 2)
    monkeypatch.setattr(form, "BATCH_BYTES", 1500)
    loaded = 0
    for seed in range(6):
        try:
            load = run_traffic(seed, mode, "windowed" in caches, "hybrid" in caches, tiers=True)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        loaded += load.pages_from_memory + load.pages_from_folder
    assert loaded
