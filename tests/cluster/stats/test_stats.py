"""From the ledger to `/metrics` and the log line. The simulation adds loss and reordering."""

import asyncio
import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lockstep.cluster.stats import ledger as ledger_module
from lockstep.cluster.stats import reporter as reporter_module
from lockstep.cluster.stats.actor import MAX_FORMER_MODELS, StatsActor
from lockstep.cluster.stats.aggregator import Aggregator
from lockstep.cluster.stats.exposition import Exposition
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.stats.reporter import Reporter
from lockstep.cluster.stats.throughput import ThroughputLog
from lockstep.protos.config import CacheConfig, StatsConfig
from lockstep.protos.errors import QueueFullError, UnavailableError
from lockstep.protos.stats import Gauges
from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.requests import RequestRecord, Usage
from lockstep.protos.tokens.sequences import GroupLoad
from tests.support.cluster.actors import LocalHandle, RecordingSupervisor
from tests.support.cluster.scrapes import samples

TIMES = RequestMetrics(100.0, 100.25, 101.0, 103.0, 103.5, 0.25, 0.0, 0.0, 0.0)
RECORD = RequestRecord(Usage(7, 10, 0), TIMES, ("length", "tool_calls"), 0, 1, 6, 6)


def shown(*reports):
    aggregator = Aggregator()
    for report in reports:
        aggregator.add(report)
    return samples(Exposition("lockstep", "m").totals(aggregator.totals))


def report(ledger, now=0.0, **gauges):
    return ledger.report(Gauges(**gauges), now)


def test_a_request_feeds_each_series_once_however_often_it_is_reported():
    ledger = Ledger(1)
    ledger.count_prompt(7)
    early = report(ledger)
    ledger.count_generated(1, None)
    ledger.count_generated(9, 0.36)
    ledger.finish(RECORD)
    ledger.finish(RequestRecord(Usage(0, 0, 0), TIMES, ("abort",)))
    ledger.count_refusal(QueueFullError())
    expected = {
        "prompt_tokens_total": 7,
        "generation_tokens_total": 10,
        "request_success_total/length": 1,
        "request_success_total/stop": 1,
        "request_success_total/abort": 1,
        "request_refused_total/queue_full": 1,
        "blank_replies_total": 1,
        "empty_replies_total": 0,
        "inter_token_latency_seconds_bucket/0.025": 0,
        "inter_token_latency_seconds_bucket/0.05": 9,
        "inter_token_latency_seconds_sum": 0.36,
        "time_to_first_token_seconds_bucket/0.75": 0,
        "time_to_first_token_seconds_bucket/1.0": 1,
        "time_to_first_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 2,
        "e2e_request_latency_seconds_sum": 7.0,
        "request_queue_time_seconds_sum": 0.5,
        "request_prefill_time_seconds_sum": 0.75,
        "request_decode_time_seconds_sum": 2.0,
        "request_inference_time_seconds_sum": 2.75,
        "request_time_per_output_token_seconds_sum": 0.5,
        "request_params_n_sum": 3,
        "request_params_max_tokens_sum": 6,
        "request_max_num_generation_tokens_sum": 6,
    }
    found = shown(report(ledger), early, report(ledger))
    assert {key: found[key] for key in expected} == expected


def test_events_past_the_buffer_are_counted_and_counters_stay_exact(monkeypatch):
    monkeypatch.setattr(ledger_module, "MAX_EVENTS", 5)
    monkeypatch.setattr(ledger_module, "MAX_EVENTS_PER_REPORT", 2)
    ledger, reports = Ledger(1), []
    for _ in range(8):
        ledger.finish(RECORD)
    while (sent := report(ledger)).events:
        reports.append(sent)
        ledger.acknowledge(sent)
    found = shown(*reports)
    assert found["request_success_total/length"] == 8
    assert found["e2e_request_latency_seconds_count"] == 5
    assert found["dropped_request_events_total"] == 3


def test_a_dead_leaders_work_is_kept_and_state_does_not_grow_with_rebuilds():
    ledger, aggregator, sizes = Ledger(1), Aggregator(), []
    for epoch in range(0, 200, 2):
        ledger.note_load(0, epoch, GroupLoad(preemptions=1))
        ledger.note_load(0, epoch + 1, GroupLoad(preemptions=2))
        aggregator.add(sent := report(ledger))
        aggregator.add(sent)
        ledger.acknowledge(sent)
        sizes.append(len(aggregator.checkpoint()))
    assert aggregator.totals["num_preemptions"] == 300
    assert not report(ledger).groups
    assert sizes[-1] < sizes[0] + 10


def test_a_checkpoint_of_another_version_is_refused():
    with pytest.raises(ValueError, match="version 99"):
        Aggregator(json.dumps({"version": 99}).encode())


def test_series_have_the_prefix_and_any_model_name_stays_text():
    name = 'a "model"\\\n{with} more'
    exposition = Exposition("vllm", name)
    gauges = Gauges(running=3, waiting=2, preempted=1, used_pages=25, num_pages=100)
    text = exposition.gauges(gauges, CacheConfig()) + exposition.totals({})
    found = [s for f in text_string_to_metric_families(text.decode()) for s in f.samples]
    assert {(s.name.split(":")[0], s.labels["model_name"]) for s in found} == {("vllm", name)}
    by_name = {sample.name: sample for sample in found}
    assert by_name["vllm:num_requests_waiting"].value == 3
    assert by_name["vllm:kv_cache_usage_perc"].value == 0.25
    labels = by_name["vllm:cache_config_info"].labels
    assert (labels["block_size"], labels["num_gpu_blocks"]) == ("16", "100")


def test_the_log_line_gives_true_rates_while_there_is_traffic_and_once_after():
    ledger, log = Ledger(1), ThroughputLog()
    assert [log.add(report(ledger, now)) for now in (0, 5)] == [None, None]
    ledger.count_prompt(4062)
    late = report(ledger, 7)
    ledger.count_generated(1505, None)
    busy = {"running": 8, "waiting": 2, "used_pages": 1, "num_pages": 8}
    assert log.add(report(ledger, 10, **busy)) == (
        "Avg prompt throughput: 812.4 tokens/s, Avg generation throughput: 301.0 tokens/s, "
        "Running: 8 reqs, Swapped: 0 reqs, Pending: 2 reqs, "
        "GPU KV cache usage: 0.0%, CPU KV cache usage: 12.5%"
    )
    assert log.add(late) is None
    ledger.count_generated(80, None)
    line = log.add(report(ledger, 18, **busy, on_gpu=True))
    assert "generation throughput: 10.0 " in line and "GPU KV cache usage: 12.5%" in line
    assert "Running: 0 reqs" in log.add(report(ledger, 23))
    assert log.add(report(ledger, 28)) is None


def test_a_new_routers_clock_is_never_compared_with_the_last_ones():
    old, new, log = Ledger(1), Ledger(2), ThroughputLog()
    old.count_generated(1000, None)
    assert [log.add(report(old, 3600)), log.add(report(new, 1))] == [None, None]
    new.count_generated(20, None)
    assert log.add(report(new, 3)) is None
    assert "generation throughput: 10.0 " in log.flush()


def stats_actor(supervisor, **config):
    incarnation, checkpoint = supervisor.stats_incarnation, supervisor.checkpoint
    return StatsActor(StatsConfig(**config), incarnation, checkpoint, LocalHandle(supervisor))


async def test_what_was_shown_survives_a_restart_and_a_replaced_actor_shows_nothing_new():
    supervisor, ledger = RecordingSupervisor(), Ledger(1)
    first = stats_actor(supervisor)
    ledger.finish(RECORD)
    text = await first.report({"m": report(ledger)}, True)
    supervisor.stats_incarnation = 2
    assert await stats_actor(supervisor).report({"m": report(ledger)}, True) == text
    ledger.count_prompt(1)
    for _ in range(2):
        with pytest.raises(UnavailableError):
            await first.report({"m": report(ledger)}, True)


@pytest.mark.parametrize("disabled", [False, True])
async def test_turning_the_log_off_changes_no_figure(disabled, caplog):
    caplog.set_level(logging.INFO)
    actor, ledger = stats_actor(RecordingSupervisor(), disable_log_stats=disabled), Ledger(1)
    for now in (0, 5, 6):
        text = await actor.report({"m": report(ledger, now)}, True)
        ledger.count_generated(5, None)
    await actor.stop()
    assert samples(text)["generation_tokens_total"] == 10
    assert len(caplog.messages) == (0 if disabled else 2)


async def test_each_model_has_its_own_series_and_each_metric_is_described_once(caplog):
    caplog.set_level(logging.INFO)
    actor, ledgers = stats_actor(RecordingSupervisor()), {"a": Ledger(1), "# b\n": Ledger(1)}
    for now in (0, 5):
        for tokens, ledger in enumerate(ledgers.values(), 1):
            ledger.count_prompt(tokens)
        text = await actor.report({name: report(x, now) for name, x in ledgers.items()}, True)
    families = list(text_string_to_metric_families(text.decode()))
    assert len({family.name for family in families}) == len(families)
    prompts = next(family for family in families if family.name == "lockstep:prompt_tokens")
    assert {s.labels["model_name"]: s.value for s in prompts.samples} == {"a": 2, "# b\n": 4}
    assert caplog.messages[0].startswith("a: Avg prompt throughput: 0.2 ")


async def test_the_counters_of_models_that_have_gone_stay_for_a_while_and_are_bounded():
    supervisor = RecordingSupervisor()
    actor = stats_actor(supervisor)
    for number in range(40):
        await actor.report({name: report(Ledger(1)) for name in ("stays", str(number))}, False)
    assert set(supervisor.checkpoint) == {"stays", *map(str, range(39 - MAX_FORMER_MODELS, 40))}


class HungStats:
    async def report(self, report, render):
        await asyncio.Event().wait()


async def test_scrapes_are_exact_at_rest_and_outlive_a_hung_stats_actor(monkeypatch):
    supervisor, ledger = RecordingSupervisor(), Ledger(1)
    reporter = Reporter(lambda: {"m": (ledger, Gauges())})
    reporter.set_stats(LocalHandle(stats_actor(supervisor)))
    for total in range(1, 4):
        ledger.count_prompt(1)
        assert samples(await reporter.totals())["prompt_tokens_total"] == total
    with monkeypatch.context() as patch:
        patch.setattr(reporter_module, "SCRAPE_WAIT_S", 0.01)
        reporter.set_stats(LocalHandle(HungStats()))
        ledger.count_prompt(1)
        assert samples(await reporter.totals())["prompt_tokens_total"] == 3
    reporter.set_stats(LocalHandle(stats_actor(supervisor)))
    assert samples(await reporter.totals())["prompt_tokens_total"] == 4
    await reporter.close()


async def test_scrapes_under_load_share_reports(monkeypatch):
    monkeypatch.setattr(reporter_module, "MAX_AGE_S", 3600)
    ledger = Ledger(1)
    reporter = Reporter(lambda: {"m": (ledger, Gauges(running=1))})
    reporter.set_stats(LocalHandle(stats_actor(RecordingSupervisor())))
    texts = set(await asyncio.gather(*(reporter.totals() for _ in range(20))))
    ledger.count_generated(1, None)
    assert {await reporter.totals()} == texts
    await reporter.close()
