"""Two clusters, launched at once from threads of a running event loop, under unruly traffic."""

import asyncio
import logging
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lockstep import Client, SamplingParams
from lockstep.cluster.launch.launcher import launch
from lockstep.protos.errors import DuplicateRequestError, InvalidRequestError, UnavailableError
from tests.support.cluster.clusters import (
    PATIENCE_S,
    all_ready,
    billed,
    cluster_config,
    get,
    is_gone,
    listen,
    listen_to_all,
    rank_pids,
    scrape,
    until,
    usage_of,
)
from tests.support.cluster.shared_ray import run_as_driver
from tests.support.models.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.cluster

GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shutil.copytree(tiny_checkpoint(), tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="module")
def clusters(ray_address, model):
    """One logs its stats and has two groups; one is quiet, short of pages, and may grow."""
    configs = [
        cluster_config(model, address=ray_address, name="loud", replicas=2),
        cluster_config(
            model,
            address=ray_address,
            name="quiet",
            disable_log_stats=True,
            num_gpu_blocks_override=80,
            max_replicas=2,
        ),
    ]

    async def launch_both():
        second = asyncio.get_running_loop().run_in_executor(None, launch, configs[1])
        return launch(configs[0]), await second

    def process_state():
        return dict(os.environ), [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)]

    before = process_state()
    with ThreadPoolExecutor(1) as pool:
        loud, quiet = pool.submit(asyncio.run, launch_both()).result()
    with loud, quiet:
        assert process_state() == before
        yield {"loud": loud, "quiet": quiet}


def params(max_tokens, seed=0):
    return SamplingParams(max_tokens=max_tokens, seed=seed, ignore_eos=True)


def unruly(client, number, twins):
    """Of ten requests one is cancelled, and one has its id sent again while it runs."""
    name = f"request-{number}"

    def send_twin_then_cancel(_):
        twins.append(listen(client, "twin", params(1), name))
        return True

    if number % 10 > 1:
        return listen(client, f"Hello {number}", params(5 + number % 40, number), name)
    on_tokens = send_twin_then_cancel if number % 10 else lambda _: True
    return listen(client, f"Hello {number}", params(1200, number), name, on_tokens)


@pytest.mark.parametrize("name", ["loud", "quiet"])
def test_counters_are_true_after_200_unruly_requests(clusters, name, caplog):
    caplog.set_level(logging.INFO, "lockstep")
    url, done, scrapes, twins = clusters[name].http_url, threading.Event(), [], []

    def keep_scraping():
        while not done.wait(0.05):
            scrapes.append(scrape(url)[0])

    with Client(clusters[name].grpc_address) as client, ThreadPoolExecutor(201) as pool:
        scraper = pool.submit(keep_scraping)
        try:
            streams = list(pool.map(lambda number: unruly(client, number, twins), range(200)))
            # On a slow machine a twin may arrive after its original has ended, and be served.
            late = [twin for twin in twins if not isinstance(twin.error, DuplicateRequestError)]
            served = 200 + len(late)
            until(lambda: scrape(url)[0]["e2e_request_latency_seconds_count"] == served, "all end")
        finally:
            done.set()
        scraper.result()
        prompt_tokens = sum(len(client.tokenize(f"Hello {number}")) for number in range(200))
    until(lambda: not any(scrape(url)[1][gauge] for gauge in GAUGES), "the gauges are 0")

    counters, gauges = scrape(url)
    assert set(GAUGES) <= set(gauges)
    assert not any(a - b for a, b in zip(scrapes, [*scrapes[1:], counters], strict=True))
    assert [heard.error for heard in streams + late] == [None] * served
    assert counters["request_success_total"] == served
    assert counters["request_refused_total"] == 20 - len(late) > 0
    assert counters["prompt_tokens_total"] == prompt_tokens + usage_of(late)[0]
    # A cancelled client may not have read its last tokens, but each request's own total has them.
    assert counters["generation_tokens_total"] == counters["request_generation_tokens_sum"]
    assert counters["generation_tokens_total"] >= sum(len(heard.token_ids) for heard in streams)
    for heard in (heard for number, heard in enumerate(streams) if number % 10 > 1):
        m = heard.metrics
        times = [m.arrival_time, m.first_scheduled_time, m.first_token_time, m.last_token_time]
        assert [*times, m.finished_time] == sorted([*times, m.finished_time])
        assert m.time_in_queue >= 0 and m.model_execute_time >= m.model_forward_time > 0
        assert heard.usage.completion_tokens == len(heard.token_ids)
    if name == "loud":
        until(lambda: "Avg generation throughput" in caplog.text, "the stats line is logged")


def test_preemption_changes_no_reply_and_bills_each_prompt_once(clusters):
    requests = [(f"Hello {number}", params(400, number)) for number in range(12)]
    url = clusters["quiet"].http_url
    before, (counters, _) = billed(url), scrape(url)
    with Client(clusters["loud"].grpc_address) as roomy:
        expected = listen_to_all(roomy, requests)
    with Client(clusters["quiet"].grpc_address) as cramped:
        streams = listen_to_all(cramped, requests)
    assert streams == expected
    total = tuple(map(sum, zip(before, usage_of(streams), strict=True)))
    until(lambda: billed(url) == total, "the counters equal the usage")
    until(lambda: (scrape(url)[0] - counters)["num_preemptions_total"], "preemption is counted")
    # No prompt fills a page, so only a resumption could pass for a hit.
    rise = scrape(url)[0] - counters
    assert rise["prefix_cache_queries_total"] and not rise["prefix_cache_hits_total"]


def test_lasting_pressure_adds_a_group(clusters):
    cluster = clusters["quiet"]
    cluster.scale(1)  # the load of an earlier test may have added a group
    assert all_ready(cluster, 1)["replicas"] == 1

    def press(client, number):
        """Each prompt takes more than half of the pages, so the others always wait."""
        sent = 0
        while cluster.status()["replicas"] < 2 and not gave_up.is_set():
            assert listen(client, [10 + number] * 700, params(100)).error is None
            sent += 1
        return sent

    gave_up = threading.Event()
    with Client(cluster.grpc_address) as client, ThreadPoolExecutor(8) as pool:
        pressing = [pool.submit(press, client, number) for number in range(8)]
        try:
            until(lambda: all(future.done() for future in pressing), "it scales up")
        finally:
            gave_up.set()
        assert sum(future.result() for future in pressing), "it grew under no pressure"
    assert len({group["id"] for group in cluster.status()["groups"]}) == 2
    with pytest.raises(InvalidRequestError, match="from 1 to 2, not 3"):
        cluster.scale(3)
    cluster.scale(1)  # before the new group has started
    all_ready(cluster, 1)


def test_with_every_group_dead_health_says_so_and_requests_wait_for_the_rebuild(clusters, model):
    cluster = clusters["loud"]
    cluster.scale(1)
    (pid,) = rank_pids(all_ready(cluster, 1))
    weights, victims = model / "model.safetensors", [pid]

    def kill_and_hide_the_weights(_):
        if victims:
            weights.rename(model / "hidden")
            os.kill(victims.pop(), signal.SIGKILL)

    with Client(cluster.grpc_address) as client, ThreadPoolExecutor(1) as pool:
        expected = listen(client, "Hello", params(1500))
        stream = pool.submit(listen, client, "Hello", params(1500), None, kill_and_hide_the_weights)
        until(lambda: "no model.safetensors" in str(cluster.status()["groups"]), "it says why")
        assert get(cluster.http_url + "/health")[0] == 503
        with grpc.insecure_channel(cluster.grpc_address, [("grpc.enable_http_proxy", 0)]) as link:
            health = health_pb2_grpc.HealthStub(link).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.NOT_SERVING
        (model / "hidden").rename(weights)
        assert stream.result() == expected
    assert get(cluster.http_url + "/health")[0] == 200


def test_a_group_that_loaded_other_weights_never_serves(clusters, model):
    cluster, weights = clusters["loud"], model / "model.safetensors"
    cluster.scale(1)
    all_ready(cluster, 1)
    first = weights.read_bytes()
    weights.unlink()
    shutil.copy(tiny_checkpoint(seed=1) / weights.name, weights)
    cluster.scale(2)
    until(lambda: "model.safetensors differs" in str(cluster.status()["groups"]), "it says why")
    assert scrape(cluster.http_url)[1]["num_groups_serving"] == 1
    weights.unlink()
    weights.write_bytes(first)
    all_ready(cluster, 2)


def test_with_every_group_given_up_the_cluster_ends_with_the_cause(clusters, model, ray_address):
    cluster = clusters["loud"]
    cluster.scale(1)
    status = all_ready(cluster, 1)
    code = """
        def lose_patience(supervisor):
            from lockstep.cluster.supervision import backoff
            backoff.MAX_FAILED_STARTS = 1
        print(json.dumps(ray.get(ray.get_actor("loud/supervisor").__ray_call__.remote(lose_patience))))
    """
    run_as_driver(ray_address, code)
    (model / "model.safetensors").unlink()
    os.kill(rank_pids(status)[0], signal.SIGKILL)
    with pytest.raises(UnavailableError, match=r"given up.* no model\.safetensors"):
        cluster.wait(PATIENCE_S)
    until(lambda: is_gone(status["router"]["pid"]), "the router is gone")
