"""Two models on one `ray start`, as an operator sees them: commands, dashboard, logs, metrics."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lockstep import Client, SamplingParams
from tests.support.cluster.browser import dashboard, has_chromium, row_with
from tests.support.cluster.clusters import get, is_gone, rank_pids, until
from tests.support.cluster.collector import attributes, collecting
from tests.support.cluster.started_ray import started_ray
from tests.support.models.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.cluster

PROMPT = "The vault opens with marmalade"
SERVE = ("--device", "cpu", "--port", 0, "--grpc-port", 0, "--num-threads", 1)


@pytest.fixture(scope="module")
def ray():
    with started_ray(cpus=3) as started:
        yield started


@pytest.fixture(scope="module")
def collector():
    with collecting() as running:
        yield running


@pytest.fixture(scope="module")
def servers(ray, collector):
    """Their statuses. "left" is detached, "job" runs as a job, and each has answered once."""
    job = ["job", "submit", "--address", ray.dashboard_url, "--no-wait", "--submission-id", "job"]
    job += ["--", sys.executable, "-m", "lockstep", "serve", tiny_checkpoint("gpt2"), *SERVE]
    left = ["serve", tiny_checkpoint(), *SERVE, "-tp", 2, "--served-model-name", "tiny-llama"]
    left += ["--otlp-traces-endpoint", collector.endpoints["grpc"]]
    with ThreadPoolExecutor() as pool:
        submitted = pool.submit(ray.ray, *job, "--name", "job", "--enable-log-requests")
        ray.lockstep(*left, "--name", "left", "--detach")
        submitted.result()
    job_log = ray.folder / "session_latest/logs/job-driver-job.log"
    until(lambda: job_log.exists() and "Serving" in job_log.read_text(), "the job serves")
    statuses = {
        n: json.loads(ray.lockstep("status", "--json", "--name", n)) for n in ("left", "job")
    }
    for status in statuses.values():
        with Client(status["grpc_address"]) as client:
            client.generate(PROMPT, SamplingParams(max_tokens=7, ignore_eos=True), "first")
    return statuses


def pids_by_actor(status):
    ranks = {f"g0/rank{rank}": pid for rank, pid in enumerate(rank_pids(status))}
    return ranks | {role: status[role]["pid"] for role in ("supervisor", "router", "stats")}


def series(url, prefix, model, token=None):
    """One model's values, by name and by our own labels."""
    families = text_string_to_metric_families(get(url, token)[1])
    return {
        (
            s.name.removeprefix(prefix),
            *map(s.labels.get, ("le", "reason", "finished_reason")),
        ): s.value
        for family in families
        for s in family.samples
        if s.labels.get("model_name") == model and "cache_config_info" not in s.name
    }


def test_each_model_has_its_own_doors_and_its_own_cpus(ray, servers):
    models = [json.loads(get(s["http_url"] + "/v1/models")[1])["data"] for s in servers.values()]
    assert [model["id"] for (model,) in models] == ["tiny-llama", str(tiny_checkpoint("gpt2"))]
    for status in servers.values():
        assert "1 thread" in ray.log_of(rank_pids(status)[0])
    with pytest.raises(AssertionError, match="Ray has 3, of which 0 are free"):
        ray.lockstep("serve", tiny_checkpoint(), *SERVE, "-tp", 2, "--replicas", 2)


@pytest.mark.skipif(
    not has_chromium() and os.environ.get("CI") != "true",
    reason="needs chromium and chromedriver on PATH",
)
def test_the_dashboard_shows_every_actor_by_name_and_its_log(ray, servers):
    with dashboard(ray) as browser:
        browser.get(f"{ray.dashboard_url}/#/actors")
        row_with(browser, "ALIVE")
        browser.find_element("xpath", "//label[.='Name']/..//input").send_keys("left/")  # one page
        for actor, pid in pids_by_actor(servers["left"]).items():
            row_with(browser, f"left/{actor}", "tiny-llama", "ALIVE", str(pid))
        actor_id = row_with(browser, "left/g0/rank1").split()[0]
        link = browser.find_element("partial link text", actor_id)
        browser.get(link.get_attribute("href"))
        page = browser.find_element("tag name", "body")
        until(lambda: "Following" in page.text, "the rank's page shows its log")
    groups = get(f"{ray.dashboard_url}/api/v0/placement_groups", ray.token)[1]
    assert "left/g0#0 (tiny-llama)" in groups


def test_ray_s_endpoint_has_the_figures_of_ours(ray, servers):
    ours = series(servers["left"]["http_url"] + "/metrics", "lockstep:", "tiny-llama")
    assert ours["generation_tokens_total", None, None, None] == 7
    rays = partial(series, ray.metrics_url, "ray_lockstep_", "tiny-llama", ray.token)
    until(lambda: rays() == ours, "they agree")


def test_the_router_sends_its_spans(servers, collector):
    span = until(lambda: collector.by_request().get("first"), "the span has come")
    assert attributes(span)["gen_ai.usage.completion_tokens"] == 7


def test_watch_finds_the_door_through_ray_and_ends_on_ctrl_c(ray, servers):
    command = [sys.executable, "-m", "lockstep", "status", "--watch", "0.1", "--json"]
    command += ["--address", ray.address, "--name", "left"]
    with subprocess.Popen(command, env=ray.environment, stdout=subprocess.PIPE) as watch:
        try:
            assert json.loads(watch.stdout.readline())["groups"][0]["state"] == "ready"
            with Client(servers["left"]["grpc_address"]) as client:
                client.generate(PROMPT, SamplingParams(max_tokens=5, ignore_eos=True))
            frames = (json.loads(line)["figures"] for line in watch.stdout)
            figures = next(frame for frame in frames if "whole_request" in frame["latency_s"])
        finally:
            watch.send_signal(signal.SIGTERM)
    assert figures["per_second"]["generated_tokens"] * figures["window_s"] == pytest.approx(5)
    assert watch.returncode == 130


def test_each_stops_alone_and_has_logged_its_states_but_no_prompt_unasked(ray, servers):
    left, job = (pids_by_actor(servers[name]) for name in ("left", "job"))
    ray.lockstep("stop", "--name", "left")
    until(lambda: all(map(is_gone, left.values())), "the detached one is gone")
    assert get(servers["job"]["http_url"] + "/health")[0] == 200
    ray.ray("job", "stop", "--address", ray.dashboard_url, "job")
    until(lambda: all(map(is_gone, job.values())), "the job's is gone")
    states = {
        "supervisor": ("g0 is ready", "Serving", "Stopping"),
        "router": ("Listening", "'g0': 1", "Draining"),
        "stats": ("Counting", "Stopping"),
        "g0/rank0": ("Loading", "Leading", "Stopping"),
        "g0/rank1": ("Loading", "Following", "Stopping"),
    }
    for actor, words in states.items():
        log = ray.log_of(left[actor])
        assert [word for word in words if word in log] == list(words), log
        assert "marmalade" not in log
    assert PROMPT in ray.log_of(job["router"])
