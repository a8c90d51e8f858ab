"""Random traffic with pictures, over a model whose "encoded picture" is a list of tokens."""

import random
from dataclasses import replace

import numpy as np
import pytest

from lockstep.kernels.inputs import PictureField, StepLimits
from lockstep.protos.pictures import Picture, PictureSpan
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.towers import describe_tower, layout
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.engine import Engine
from lockstep.workers.engine.scheduling.pictures import with_room_for_pictures
from lockstep.workers.engine.scheduling.scheduler import Scheduler
from lockstep.workers.engine.step.picks import TokenRange
from tests.support.engine.fake_engine import EOS, VOCAB_SIZE, FakeModel, expected_output
from tests.support.engine.runs import step_into
from tests.support.models.vision import CASES

LIMITS = StepLimits(16, max_seqs=6, max_logit_rows=8, max_pages_per_seq=40, page_size=4)
MOST_TOKENS = 32


def tokens_of(pixels, count):
    return [1 + (pixels[0] + 5 * index) % (VOCAB_SIZE - 1) for index in range(count)]


class FakeTower(FakeModel):
    """It checks that each track's passes come once and in order, and adds up their cost."""

    def __init__(self, tower, windows):
        limits = replace(LIMITS, page_tables=len(windows))
        super().__init__(with_room_for_pictures(limits, tower), windows)
        self.tower, self.tracks, self.cost = tower, {}, 0.0
        self.encoded = np.full(tower.slots, -1, np.int32)

    def encode(self, work):
        rows, columns = self.tower.tower.grid(work.height, work.width)
        track, passes = self.tower.track_of(rows * columns), self.tower.passes(rows * columns)
        if work.first == 0:
            self.tracks[track] = (work, 0)
            self.encoded[work.slots] = -1
        begun, done = self.tracks[track]
        assert done == work.first < work.stop <= len(passes)
        self.tracks[track] = (begun, work.stop)
        self.cost += sum(each.cost for each in passes[work.first : work.stop])
        if work.stop == len(passes):
            self.encoded[begun.slots] = tokens_of(begun.pixels, rows * columns)

    def forward(self, inputs):
        cost, self.cost = self.cost, 0.0
        longest = max(each.cost for each in self.tower.passes(MOST_TOKENS))
        allowed = LIMITS.max_tokens + 2 * self.tower.overdraft + 2 * longest
        assert len(inputs.token_ids) + cost <= allowed
        if inputs.pictures is not None:
            slots, horizons = inputs.pictures.T[[PictureField.SLOT, PictureField.HORIZON]]
            assert (horizons < inputs.seq_lens.repeat(np.diff(inputs.seq_starts))).all()
            ids = np.where(slots >= 0, self.encoded[slots], inputs.token_ids)
            assert (ids >= 0).all(), "a picture is read before it is encoded"
            inputs = replace(inputs, token_ids=ids)
        if len(inputs.token_ids):
            super().forward(inputs)


def fake_group(sees_whole="nowhere", depth=1, windows=(None,), pages=200):
    case = CASES["qwen3_5"]
    config = {"model_type": "qwen3_5", "text_config": case.text, "vision_config": case.vision}
    config["image_token_id"] = 1
    tower = replace(describe_tower(config, describe(config)), sees_whole=sees_whole)
    tower = layout.TowerLayout(tower, MOST_TOKENS, LIMITS.max_tokens, token_products=100_000)
    limits = replace(LIMITS, page_tables=len(windows))
    pool = PoolLayout(
        limits, pages, pages * len(windows), windows, depth, overdraft=tower.overdraft
    )
    scheduler, model = Scheduler(CacheManager(pool, True), tower=tower), FakeTower(tower, windows)
    vocabulary = TokenRange(VOCAB_SIZE + 1, (EOS,))
    return Engine(model, scheduler, vocabulary, 160, encode=model.encode, background=depth > 1)


def submission(number, parts, **options):
    """Each part is a list of ids, or a picture's shade and tokens. Also gives its reply."""
    ids, seen, spans = [], [], []
    for part in parts:
        if isinstance(part, tuple):
            shade, count = part
            picture = Picture.of(4, 4 * count, bytes([shade]) * (48 * count))
            spans.append(PictureSpan(len(ids), count, picture))
        ids += [1] * count if isinstance(part, tuple) else part
        seen += tokens_of([shade], count) if isinstance(part, tuple) else part
    task = TokenSampling(**{"max_tokens": 3, "ignore_eos": True} | options)
    expected = expected_output(Submission(number, TokenPrompt(tuple(seen)), task))
    return Submission(number, TokenPrompt(tuple(ids), pictures=tuple(spans)), task), expected


@pytest.fixture(autouse=True)
def smallest_cache(monkeypatch):
    monkeypatch.setattr(layout, "CACHE_BYTES", 0)


@pytest.mark.parametrize("seed", range(24))
def test_every_reply_is_right_and_every_step_is_within_its_budget(seed):
    rng = random.Random(seed)
    engine = fake_group(
        rng.choice(["nowhere", "everywhere"]),
        rng.choice([1, 2]),
        rng.choice([(None,), (None, 6)]),
        rng.choice([36, 200]),
    )
    expected, outcomes = {}, {}

    def part():
        if rng.random() < 0.5:
            return [rng.choice((7, 8))] * rng.choice((1, 4, 13))
        return rng.randrange(3), rng.choice((1, 4, 9, MOST_TOKENS))

    for number in range(20):
        parts = [part() for _ in range(rng.randint(1, 3))]
        options = {"max_tokens": rng.randint(1, 20), "prompt_logprobs": rng.choice([None, None, 0])}
        request, expected[number] = submission(number, parts, **options)
        engine.submit([replace(request, priority=rng.choice((0, 0, 0, -1)))])
        for _ in range(rng.choice((0, 0, 3, 10))):
            step_into(engine, outcomes)
        if rng.random() < 0.15:
            engine.abort([victim := rng.choice(list(expected))])
            del expected[victim]
    for _ in range(20_000):
        if not engine.has_work:
            break
        step_into(engine, outcomes)
    assert {number: outcomes[number].token_ids for number in expected} == expected
    assert not engine.has_work and engine.load.used_pages == 0


@pytest.mark.parametrize("parts", [[[7] * 20], [(1, 4), [7]]], ids=["text", "a small picture"])
def test_a_small_request_does_not_wait_for_a_large_picture(parts):
    engine, outcomes = fake_group(), {}
    engine.submit([submission(0, [(0, MOST_TOKENS)])[0]])
    step_into(engine, outcomes)
    engine.submit([submission(1, parts, max_tokens=1)[0]])
    while 1 not in outcomes:
        step_into(engine, outcomes)
    assert engine.load.encoded_pictures == len(parts) - 1


def test_a_new_picture_gets_slots_though_others_never_stop_reading_an_old_one():
    engine, outcomes = fake_group(), {}
    for number in range(400):
        if engine.load.running + engine.load.waiting < 4:
            shade = int(number != 1)
            parts = [[1 + number % 60, 1 + number // 60], (shade, MOST_TOKENS)]
            engine.submit([submission(number, parts, max_tokens=1)[0]])
        step_into(engine, outcomes)
    assert outcomes[1].token_ids == submission(1, [[2, 1], (0, MOST_TOKENS)], max_tokens=1)[1]
