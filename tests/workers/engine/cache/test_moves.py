"""When pages are saved and loaded. The copies go on only when a test says so."""

from dataclasses import replace

import pytest

from lockstep.protos.tokens.prefixes import prefix_keys
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import PagePurge, Submission, TokenSampling, WeightCheck
from lockstep.workers.engine.cache import loads
from lockstep.workers.pages.memory import MemoryTier
from lockstep.workers.pages.store import LOADERS
from tests.support.engine.fake_engine import (
    POISON,
    check_pages,
    expected_output,
    fake_engine,
    fake_limits,
)
from tests.support.engine.fake_pages import ByHand, FakeCaches, FakeFolder, attach_store
from tests.support.engine.runs import step_into

LIMITS = fake_limits(page_size=16, max_tokens=64, max_model_len=128)
RECORD_BYTES = 1000  # a little more than one takes in memory


def chat(number, length=65, sequence_id=None, max_tokens=2):
    prompt = TokenPrompt((8 + number, *[9] * (length - 1)))
    sampling = TokenSampling(max_tokens, ignore_eos=True)
    return Submission(number if sequence_id is None else sequence_id, prompt, sampling)


def run_with(engine, runner, submissions, outcomes=None):
    outcomes = {} if outcomes is None else outcomes
    engine.submit(submissions)
    while engine.has_work:
        step_into(engine, outcomes)
        check_pages(engine)
        runner.finish()
    return [outcomes[submission.sequence_id] for submission in submissions]


class Rig:
    def __init__(self, pages=8, caches=None, engine=None, **options):
        self.now, self.runner = 0.0, ByHand()
        self.engine = fake_engine(pages, LIMITS, clock=lambda: self.now, **engine or {})
        caches = caches and caches(self.engine._executor)
        self.store = attach_store(self.engine, self.runner, caches, **options)

    def cached(self, *submissions):
        outcomes = run_with(self.engine, self.runner, submissions)
        assert [x.token_ids for x in outcomes] == list(map(expected_output, submissions))
        return [outcome.cached_tokens for outcome in outcomes]


@pytest.fixture
def folder():
    """It has chats 0 to 7."""
    folder = FakeFolder(2**20)
    Rig(folder=folder).cached(*map(chat, range(8)))
    return folder


@pytest.mark.parametrize("engine", [{}, {"windows": (None, 20)}, {"state_slots": 6}])
def test_a_working_set_of_four_pools_comes_back_from_memory(engine):
    rig = Rig(memory=MemoryTier(2**20), engine=engine)
    chats = list(map(chat, range(8)))
    assert (rig.cached(*chats), rig.cached(*chats)) == ([0] * 8, [64] * 8)
    load = rig.engine.load
    assert load.prefix_hit_tokens == 8 * 64 and load.pages_from_memory >= 7 * 4


def test_memory_that_is_smaller_than_the_pool_adds_to_it():
    rig = Rig(pages=41, memory=MemoryTier(20 * RECORD_BYTES))
    for number in range(12):
        rig.cached(chat(number))
    assert [rig.cached(chat(number)) for number in (1, 11)] == [[64], [64]]
    assert rig.engine.load.pages_from_memory


def test_sequences_that_lack_the_same_pages_wait_for_one_load(folder):
    rig = Rig(pages=32, folder=folder)
    assert rig.cached(*(chat(0, 65 + i, sequence_id=i) for i in range(6))) == [64] * 6
    assert rig.engine.load.pages_from_folder == 4


def test_others_go_on_beside_a_load_that_hangs_and_then_it_is_computed(folder):
    rig, outcomes = Rig(pages=32, folder=folder), {}
    rig.engine.submit([chat(0), short := chat(9, length=5)])
    for _ in range(4):
        step_into(rig.engine, outcomes)
    assert list(outcomes) == [9] and outcomes[9].token_ids == expected_output(short)
    rig.runner.advance(rig.runner.jobs[0])  # it has chosen its pages, and written none
    rig.now += loads.GRACE_S + 1
    while 0 not in outcomes:
        step_into(rig.engine, outcomes)
    run_with(rig.engine, rig.runner, [], outcomes)
    assert (outcomes[0].token_ids, outcomes[0].cached_tokens) == (expected_output(chat(0)), 0)
    assert (rig.engine.load.late_pages, rig.engine.load.pages_from_folder) == (4, 0)


def test_nothing_waits_for_a_folder_that_holds_every_loader(folder):
    rig = Rig(pages=64, folder=folder)
    rig.engine.submit(map(chat, range(LOADERS)))
    rig.engine.step()
    for job in list(rig.runner.jobs):
        rig.runner.advance(job)
    rig.engine.abort(range(LOADERS))
    rig.engine.submit([chat(7, length=40)])
    assert rig.engine.step().updates


def test_a_load_gives_its_pages_to_a_running_sequence(folder):
    rig, outcomes = Rig(pages=7, folder=folder), {}
    rig.engine.submit([growing := chat(9, length=5, max_tokens=90), chat(0)])
    while 9 not in outcomes or not outcomes[9].finish:
        step_into(rig.engine, outcomes)
        check_pages(rig.engine)
    assert outcomes[9].token_ids == expected_output(growing) and not rig.engine.load.preemptions
    run_with(rig.engine, rig.runner, [], outcomes)
    assert outcomes[0].token_ids == expected_output(chat(0))


@pytest.mark.parametrize(("copy_s", "copies"), [(0.01, 8), (1.0, 2)])
def test_another_group_is_seldom_asked_once_copying_has_proved_slower(folder, copy_s, copies):
    def dial(address, names):
        clock.append(clock[-1] + copy_s)
        return neighbour

    def forward(inputs):
        rig.now += 0.001 * len(inputs.token_ids)
        compute(inputs)

    clock, neighbour = [0.0], folder
    neighbour.label, neighbour.close = "groups", lambda: None
    rig = Rig(dial=dial, clock=lambda: clock[-1])
    compute, rig.engine._executor.forward = rig.engine._executor.forward, forward
    rig.cached(chat(20))
    assert sum(rig.cached(replace(chat(i), source="there"))[0] for i in range(8)) == 64 * copies


def test_a_page_that_is_evicted_while_it_is_read_is_not_saved():
    class Overtaken(FakeCaches):
        def read(self, pieces):
            rig.engine.submit([chat(1, length=120)])
            for _ in range(2):
                rig.engine.step()
            super().read(pieces)

    rig = Rig(caches=Overtaken, memory=MemoryTier(2**20))
    rig.engine.submit([chat(0)])
    for _ in range(4):
        rig.engine.step()
    rig.runner.advance(rig.runner.jobs[0])
    assert (rig.store.counts["pages_to_memory"], rig.store.counts["unsaved_pages"]) == (0, 4)


def test_a_reset_empties_memory_with_the_pool():
    rig = Rig(memory=MemoryTier(2**20))
    rig.cached(chat(0))
    rig.engine.reset_prefix_cache()
    assert rig.cached(chat(0)) == [0]


def test_a_folder_that_is_to_be_emptied_gives_no_page_meanwhile(folder):
    rig = Rig(folder=folder)
    rig.engine.reset_prefix_cache(folder_too=True)
    emptying, outcomes = rig.runner.jobs.pop(), {}
    rig.engine.submit([chat(0)])
    for _ in range(8):
        step_into(rig.engine, outcomes)
        rig.runner.finish()
    assert outcomes[0].token_ids and outcomes[0].cached_tokens == 0
    rig.runner.run(emptying)
    rig.runner.finish()
    assert Rig(folder=folder).cached(chat(1)) == [0]


def test_a_tier_that_fails_costs_only_the_cache(caplog):
    class Full(FakeFolder):
        def put(self, name, record):
            raise OSError("No space left on device")

    rig = Rig(folder=Full(2**20))
    assert rig.cached(*map(chat, range(4)), chat(0, sequence_id=4)) == [0] * 5
    assert rig.engine.load.unsaved_pages >= 20 and caplog.text.count("No space left") == 1


def test_a_poisoned_sequence_leaves_nothing_in_a_tier():
    rig = Rig(folder=(folder := FakeFolder(2**20)))
    rig.cached(chat(0))
    poisoned = replace(chat(0), prompt=TokenPrompt((*chat(0).prompt.ids, POISON)))
    assert run_with(rig.engine, rig.runner, [poisoned])[0].finish == "error"
    assert rig.engine.load.pages_to_folder and not folder._records


@pytest.mark.parametrize(("task", "keeps"), [(PagePurge(), False), (WeightCheck(), True)])
def test_a_purge_empties_the_tiers_and_a_check_of_the_weights_does_not(folder, task, keeps):
    rig = Rig(folder=folder, engine={"check_weights": lambda part: (None, False)})
    [outcome] = run_with(rig.engine, rig.runner, [Submission(0, TokenPrompt(()), task)])
    assert outcome.finish == "stop"
    assert rig.cached(chat(1)) == [64 * keeps] and bool(folder._records) == keeps


def test_a_purged_group_drops_what_it_has_loaded_and_neither_loads_nor_lends(folder):
    rig, records = Rig(pages=32, folder=folder), dict(folder._records)
    assert rig.cached(chat(1)) == [64]
    run_with(rig.engine, rig.runner, [Submission(0, TokenPrompt(()), PagePurge())])
    for name, record in records.items():  # a group that has not heard yet saves them again
        folder.put(name, record)
    assert rig.cached(chat(1), chat(2)) == [0, 0]
    assert all(record is None for record in rig.store.lend(list(records)))


@pytest.mark.parametrize(("memory_bytes", "kept"), [(0, [2]), (2**20, [0, 1, 2])])
def test_the_router_is_told_what_is_gained_and_lost(memory_bytes, kept):
    rig, held = (
        Rig(5, address="here", memory=(memory_bytes and MemoryTier(memory_bytes)) or None),
        {},
    )
    for number in range(3):
        rig.engine.submit([chat(number)])
        while rig.engine.has_work:
            if (report := rig.engine.step()) and report.prefixes:
                held |= report.prefixes.changes
            rig.runner.finish()
    expected = {key for number in kept for key in prefix_keys(chat(number).prompt)}
    assert {key for key, is_held in held.items() if is_held} == expected
