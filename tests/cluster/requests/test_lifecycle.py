"""One outcome per request, and counts that equal its usage, however it ends."""

import asyncio
import dataclasses
import itertools
import random
import threading
from threading import get_ident

import pytest

from lockstep.cluster.requests.bounds import lanes
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.cluster.requests.telemetry import timeline
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import (
    DeadlineError,
    DuplicateRequestError,
    GenerationError,
    LockstepError,
    QueueFullError,
    UnavailableError,
)
from lockstep.protos.text.requests import ChatPrompt, Request, Usage
from lockstep.protos.text.sampling import SamplingParams
from lockstep.protos.tokens.sequences import SequenceUpdate
from tests.support.backends import collect, read_all, scripted_bundle, scripted_layer

LONG_PROMPT = "the fox " * 400
HUGE_PROMPT = "the fox " * 10_000


def request(request_id="a", prompt="Hi", timeout_s=None, **options):
    return Request(request_id, prompt, SamplingParams(**options), timeout_s=timeout_s)


def in_order(metrics):
    values = dataclasses.astuple(metrics)
    return list(values[:5]) == sorted(values[:5]) and min(values[5:]) >= 0


async def turns(count=5):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.fixture
def hold_tokenizer(monkeypatch):
    """Blocks the tokenizing of these texts, on whichever thread it runs, until released."""
    release, encode = threading.Event(), Vocabulary.encode

    def hold(*texts):
        def held(self, text, add_special_tokens):
            if text in texts:
                assert threading.current_thread() is not threading.main_thread()
                release.wait()
            return encode(self, text, add_special_tokens)

        monkeypatch.setattr(Vocabulary, "encode", held)
        return release

    yield hold
    release.set()


@pytest.mark.parametrize("prompt", ["Hi", LONG_PROMPT], ids=["short", "long"])
async def test_a_duplicate_id_is_refused_and_then_free_again(prompt):
    served = scripted_layer()
    starts = (served.layer.start(request(prompt=prompt)) for _ in range(2))
    first, second = await asyncio.gather(*starts, return_exceptions=True)
    assert isinstance(second, DuplicateRequestError)
    assert (await read_all(first)).choices[0].text == "Hello there"
    again = await served.layer.start(request())
    first.close()  # the old stream has no hold on the id
    assert (await read_all(again)).choices[0].finish_reason == "stop"


async def test_a_huge_prompt_delays_no_smaller_one(hold_tokenizer):
    release = hold_tokenizer(HUGE_PROMPT)
    served = scripted_layer(bundle=scripted_bundle(max_model_len=10**6))
    huge = [asyncio.ensure_future(collect(served.layer, HUGE_PROMPT)) for _ in range(4)]
    await turns()
    for prompt in ("Hi", LONG_PROMPT):
        assert (await collect(served.layer, prompt)).choices[0].text == "Hello there"
    assert not any(task.done() for task in huge)
    release.set()
    await asyncio.gather(*huge)


@pytest.mark.parametrize("schema", [{"title": LONG_PROMPT}, {"properties": {LONG_PROMPT: {}}}])
async def test_a_long_chat_is_tokenized_off_the_loop_wherever_its_text_is(schema, monkeypatch):
    threads = []
    served = scripted_layer()
    monkeypatch.setattr(Vocabulary, "encode", lambda *_: threads.append(get_ident()) or [5])
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    await served.layer.tokenize(ChatPrompt([{"role": "user", "content": "Hi"}], [tool]))
    assert threads and get_ident() not in threads


async def test_waiting_prompts_are_bounded(hold_tokenizer, monkeypatch):
    release = hold_tokenizer(HUGE_PROMPT)
    monkeypatch.setattr(lanes, "_MAX_WAITING_CHARS", 2 * len(HUGE_PROMPT))
    served = scripted_layer()
    tasks = [asyncio.ensure_future(served.layer.tokenize(HUGE_PROMPT)) for _ in range(4)]
    with pytest.raises(QueueFullError):
        await tasks.pop()
    release.set()
    assert all(await asyncio.gather(*tasks))


@pytest.mark.parametrize("timeout_s", [None, 1000])
async def test_cancelling_start_leaks_nothing(hold_tokenizer, timeout_s):
    release = hold_tokenizer(LONG_PROMPT)
    served = scripted_layer()
    starts = [served.layer.start(request(f"{i}", LONG_PROMPT, timeout_s)) for i in range(5)]
    tasks = [asyncio.ensure_future(start) for start in starts]
    await turns()
    assert served.layer.num_in_flight == 5
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    release.set()
    assert (served.layer.num_in_flight, served.backend.submissions) == (0, [])
    assert (await read_all(await served.layer.start(request("0", LONG_PROMPT)))).usage


async def test_abort_while_tokenizing(hold_tokenizer):
    release = hold_tokenizer(LONG_PROMPT)
    served = scripted_layer()
    start = asyncio.ensure_future(served.layer.start(request(prompt=LONG_PROMPT, n=2)))
    await turns()
    assert await served.layer.abort("a")
    release.set()
    reply = await read_all(await start)
    assert [choice.finish_reason for choice in reply.choices] == ["abort", "abort"]
    assert (reply.usage, served.backend.submissions) == (Usage(0, 0, 0), [])
    assert not await served.layer.abort("a")


async def test_a_deadline_frees_the_sequences(hold_tokenizer):
    hold_tokenizer(LONG_PROMPT)
    served = scripted_layer()
    served.backend.gate.clear()
    with pytest.raises(DeadlineError):
        await read_all(await served.layer.start(request(timeout_s=0.01, n=2)))
    with pytest.raises(DeadlineError):
        await served.layer.start(request(prompt=LONG_PROMPT, timeout_s=0.01))
    assert (served.layer.num_in_flight, served.backend.live) == (0, {})
    assert [record.finish_reasons for record in served.observer.records] == [("error", "error")]


async def test_a_refusal_by_the_back_end_is_not_recorded():
    served = scripted_layer()
    served.backend.refusal = QueueFullError("full")
    with pytest.raises(QueueFullError):
        await served.layer.start(request())
    assert (served.layer.num_in_flight, served.observer.records) == (0, [])


async def test_a_failure_follows_the_tokens_before_it_and_frees_the_other_choices():
    error = GenerationError("logits are not finite")
    served = scripted_layer(lambda s: itertools.repeat(9) if s.choice else [9, 9, error])
    stream = await served.layer.start(request(n=2))
    await turns(20)
    assert (await anext(stream)).choices[0].token_ids == [9, 9]
    with pytest.raises(GenerationError, match="not finite"):
        await anext(stream)
    assert not served.backend.live


async def test_closing_the_layer_ends_every_request():
    served = scripted_layer()
    stream = await served.layer.start(request())
    served.layer.close()
    for attempt in (read_all(stream), served.layer.start(request("b"))):
        with pytest.raises(UnavailableError):
            await attempt
    assert not served.backend.live


async def test_tokens_coalesce_for_a_slow_reader():
    served = scripted_layer("ab")
    stream = await served.layer.start(request(n=2, max_tokens=500, ignore_eos=True))
    while served.backend.live:
        await turns()
    reply = await read_all(stream)
    assert (len(reply.deltas), reply.usage.completion_tokens) == (1, 1000)


async def test_counts_equal_usage_however_requests_end():
    rng = random.Random(0)
    failing = [9, 9, GenerationError("broken")]
    served = scripted_layer(
        lambda s: failing if s.sequence_id % 23 == 0 else "the quick brown fox jumps",
        tokens_per_update=2,
    )
    kinds = [{}, {"n": 3}, {"best_of": 3}, {"n": 2, "use_beam_search": True}, {"stop": "bro"}]
    received = []

    async def client(name):
        stream = await served.layer.start(request(name, **rng.choice(kinds)))
        await turns(rng.randrange(8))
        if rng.random() < 0.4:
            await served.layer.abort(name)
        try:
            async for delta in stream:
                received.extend(i for choice in delta.choices for i in choice.token_ids)
        except LockstepError:
            return
        assert delta.usage is not None

    await asyncio.gather(*(client(f"r{i}") for i in range(300)))
    observer, usages = served.observer, [record.usage for record in served.observer.records]
    assert len(usages) == 300
    assert observer.generated_tokens == sum(u.completion_tokens for u in usages) == len(received)
    assert observer.prompt_tokens == sum(u.prompt_tokens for u in usages)
    reasons = {reason for record in observer.records for reason in record.finish_reasons}
    assert reasons >= {"stop", "abort", "error"}
    assert all(in_order(record.metrics) for record in observer.records)
    assert (served.layer.num_in_flight, served.backend.live) == (0, {})


def test_times_stay_in_order_under_wrong_clocks_and_attempts_add_up(monkeypatch):
    line = timeline.Timeline()
    monkeypatch.setattr(timeline.time, "time", lambda: 0.0)
    for attempt, forward_s in ((0, 1.0), (0, 2.0), (1, 0.5)):
        for sequence_id in (0, 1):
            line.note(SequenceUpdate(sequence_id, attempt, (5,), queue_s=3600, forward_s=forward_s))
    metrics = line.metrics()
    assert in_order(metrics)
    assert metrics.model_forward_time == 2.5


async def test_an_empty_reply_names_its_token_and_is_counted():
    served = scripted_layer([])
    [choice] = (await collect(served.layer)).choices
    assert (choice.text, choice.stop_reason) == ("", served.bundle.model.eos_token_ids[0])
    served.backend.script = "Hello"
    assert (await collect(served.layer)).choices[0].stop_reason is None
    assert [record.empty_choices for record in served.observer.records] == [1, 0]


@pytest.mark.parametrize("token", ["\n", "<|im_start|>"])
async def test_a_blank_reply_is_counted_and_its_token_logged(token, caplog):
    served = scripted_layer(token * 9)
    caplog.clear()
    for _ in range(2):
        await collect(served.layer, max_tokens=4)
    for served.backend.script in (token * 3 + "xyz", token * 3 + "🎉"):  # cut inside a character
        await collect(served.layer, max_tokens=4)
    assert [record.blank_choices for record in served.observer.records] == [1, 1, 0, 0]
    [line] = caplog.messages
    assert repr(token) in line


async def test_best_of_returns_and_bills_the_likeliest():
    served = scripted_layer(lambda s: [[90, 90], [10, 10], [50, 50]][s.choice])
    reply = await collect(served.layer, n=2, best_of=3, max_tokens=2)
    assert [(c.index, c.token_ids, c.logprobs) for c in reply.choices] == [
        (0, [10, 10], None),
        (1, [50, 50], None),
    ]
    assert reply.usage.completion_tokens == 4
    assert len({s.family for s in served.backend.submissions} - {None}) == 1


async def test_seeds_come_from_the_request_or_the_engine_seed_or_chance():
    async def seeds(engine_seed, **options):
        served = scripted_layer(config=RequestConfig(seed=engine_seed))
        for _ in range(2):
            await collect(served.layer, **options)
        return [submission.task.seed for submission in served.backend.submissions]

    assert await seeds(1) == await seeds(1) != await seeds(2)
    assert len({*await seeds(None), *await seeds(None), *await seeds(1)}) == 6
    assert await seeds(1, seed=-2) == [2**64 - 2] * 2


@pytest.mark.parametrize("prompt", ["the fox", LONG_PROMPT], ids=["short", "long"])
async def test_prompt_logprobs_with_no_new_token(prompt):
    served = scripted_layer()
    reply = await collect(served.layer, prompt, n=2, max_tokens=0, prompt_logprobs=3, logprobs=1)
    ids, (first, *rest) = reply.prompt.token_ids, reply.prompt.logprobs
    assert first is None
    assert [next(iter(position)) for position in rest] == ids[1:]
    assert [entry.rank for entry in rest[0].values()] == [1, 2, 3]
    assert [(c.token_ids, c.finish_reason) for c in reply.choices] == [([], "length")] * 2
    assert [s.task.prompt_logprobs for s in served.backend.submissions] == [3, None]


async def test_a_read_cancelled_while_logprobs_are_made_loses_no_token(monkeypatch):
    served, release = scripted_layer("ab", tokens_per_update=500), threading.Event()
    stream = await served.layer.start(request(max_tokens=500, ignore_eos=True, logprobs=20))
    await turns()
    monkeypatch.setattr(Vocabulary, "token_text", lambda *_: release.wait() and "")
    read = asyncio.ensure_future(anext(stream))
    await turns()
    cancelled = read.cancel()
    release.set()
    assert cancelled
    assert len((await read_all(stream)).choices[0].logprobs) == 500
