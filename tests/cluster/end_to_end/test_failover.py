"""Real processes of a real model are killed, stopped and stuck in mid-answer."""

import os
import signal

import pytest

from lockstep import Client, SamplingParams
from lockstep.cluster.launch.launcher import launch
from lockstep.kernels.cpu.isa import ISA_VARIABLE, supported_isas
from lockstep.protos.config import RouterConfig
from lockstep.protos.errors import UnavailableError
from lockstep.protos.sampling import StructuredOutputsParams
from tests.support.cluster.clusters import (
    all_ready,
    billed,
    cluster_config,
    get,
    is_gone,
    listen,
    listen_to_all,
    newest_epoch,
    rank_pids,
    scrape,
    until,
    usage_of,
)
from tests.support.cluster.shared_ray import run_as_driver

pytestmark = pytest.mark.cluster

SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 30}
KINDS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.4, "ignore_eos": True},
    {"temperature": 1.0, "structured_outputs": StructuredOutputsParams(json=SCHEMA)},
]
REQUESTS = [
    (f"Story {n}:", SamplingParams(max_tokens=24, seed=n, logprobs=0, **KINDS[n % 3]))
    for n in range(32)
]


@pytest.fixture(scope="module")
def cluster(ray_address):
    config = cluster_config(
        "distilbert/distilgpt2",
        RouterConfig(heartbeat_timeout_s=6, step_timeout_s=12),
        address=ray_address,
        name="failover",
        tensor_parallel_size=2,
        replicas=2,
        max_num_batched_tokens=64,
        max_num_seqs=32,
    )
    with launch(config) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with Client(cluster.grpc_address) as client:
        yield client


@pytest.fixture(scope="module")
def undisturbed(cluster, client):
    streams = listen_to_all(client, REQUESTS)
    assert [(len(heard.token_ids), heard.error) for heard in streams] == [(24, None)] * 32
    until(lambda: billed(cluster.http_url) == usage_of(streams), "the counters equal the usage")
    return streams


def run_through(fault, cluster, client, undisturbed):
    """Check that the streams and their bill are those of the undisturbed run."""
    before = billed(cluster.http_url)
    streams = listen_to_all(client, REQUESTS, fault)
    assert streams == undisturbed
    expected = tuple(map(sum, zip(before, usage_of(streams), strict=True)))
    until(lambda: billed(cluster.http_url) == expected, "the counters equal the usage")
    return streams


def lose_a_group(prepare, cluster, client, undisturbed):
    """`prepare(group)` gives the fault to cause in mid-answer."""
    status = all_ready(cluster, 2)
    group = status["groups"][0]
    failovers = scrape(cluster.http_url)[0]["request_failovers_total"]
    streams = run_through(prepare(group), cluster, client, undisturbed)
    print(f"longest pause: {max(heard.longest_pause_s for heard in streams):.2f} s")
    assert scrape(cluster.http_url)[0]["request_failovers_total"] > failovers
    all_ready(cluster, 2, newer_than=newest_epoch(status))
    until(lambda: all(is_gone(rank["pid"]) for rank in group["ranks"]), "the old ranks are gone")


@pytest.mark.parametrize(
    ("rank", "how"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_a_rank_is_killed_or_stopped(cluster, client, undisturbed, rank, how):
    def prepare(group):
        return lambda: os.kill(group["ranks"][rank]["pid"], how)

    lose_a_group(prepare, cluster, client, undisturbed)


def test_an_engine_thread_alone_is_stuck(cluster, client, undisturbed, ray_address):
    def prepare(group):
        name = f"failover/{group['id']}/rank0#{group['epoch']}"
        code = f"""
            def hang_at_the_tenth_step(actor):
                import itertools, threading
                engine, count = actor._thread._engine, itertools.count()
                step = engine.step
                engine.step = lambda: step() if next(count) < 10 else threading.Event().wait()
            print(json.dumps(ray.get(ray.get_actor({name!r}).__ray_call__.remote(hang_at_the_tenth_step))))
        """
        run_as_driver(ray_address, code)

    lose_a_group(prepare, cluster, client, undisturbed)


def test_the_stats_actor_is_killed(cluster, client, undisturbed):
    pid = all_ready(cluster, 2)["stats"]["pid"]
    run_through(lambda: os.kill(pid, signal.SIGKILL), cluster, client, undisturbed)
    until(lambda: cluster.status()["stats"]["pid"] not in (pid, None), "a new one runs")


def test_a_new_router_takes_the_same_ports_and_the_same_groups(cluster, client, undisturbed):
    status = all_ready(cluster, 2)
    before, _ = scrape(cluster.http_url)
    victims = [status["router"]["pid"]]
    orphan = listen(
        client,
        "Once",
        SamplingParams(max_tokens=1000, ignore_eos=True),
        on_tokens=lambda _: victims and os.kill(victims.pop(), signal.SIGKILL),
    )
    assert isinstance(orphan.error, UnavailableError)
    until(lambda: get(cluster.http_url + "/health")[0] == 200, "the new router serves")
    assert rank_pids(all_ready(cluster, 2)) == rank_pids(status)
    until(lambda: scrape(cluster.http_url)[1]["kv_cache_usage_perc"] == 0, "orphans are dropped")
    assert not before - scrape(cluster.http_url)[0]
    with Client(cluster.grpc_address) as fresh:
        assert listen_to_all(fresh, REQUESTS[:3]) == undisturbed[:3]


def test_scaling_down_drops_no_stream(cluster, undisturbed):
    leaving = all_ready(cluster, 2)["groups"][1]
    with Client(cluster.grpc_address) as client:
        assert listen_to_all(client, REQUESTS, lambda: cluster.scale(1)) == undisturbed
    all_ready(cluster, 1)
    until(lambda: all(is_gone(rank["pid"]) for rank in leaving["ranks"]), "its ranks are gone")


@pytest.mark.skipif(len(supported_isas()) < 2, reason="this CPU has one instruction set")
def test_streams_go_on_from_portable_on_the_best_instruction_set(cluster, undisturbed, ray_address):
    cluster.scale(1)
    all_ready(cluster, 1)
    # Every new rank gets the hub's variables, so this one stands for a node with an older CPU.
    code = f"""
        def choose(supervisor):
            supervisor._deployment.hub.variables[{ISA_VARIABLE!r}] = "portable"
        print(json.dumps(ray.get(ray.get_actor("failover/supervisor").__ray_call__.remote(choose))))
    """
    run_as_driver(ray_address, code)
    cluster.scale(2)
    groups = sorted(all_ready(cluster, 2)["groups"], key=lambda group: group["epoch"])
    leaders = [f"failover/{group['id']}/rank0#{group['epoch']}" for group in groups]
    code = f"""
        def isa(_):
            from lockstep.kernels.cpu.isa import choose_isa
            return choose_isa()
        print(json.dumps([ray.get(ray.get_actor(x).__ray_call__.remote(isa)) for x in {leaders}]))
    """
    assert run_as_driver(ray_address, code) == [supported_isas()[0], "portable"]

    def kill_the_portable_leader():
        os.kill(groups[1]["ranks"][0]["pid"], signal.SIGKILL)

    # Of only three streams, all have begun to answer before the fault.
    sampled, failovers = slice(1, 8, 3), scrape(cluster.http_url)[0]["request_failovers_total"]
    with Client(cluster.grpc_address) as client:
        streams = listen_to_all(client, REQUESTS[sampled], kill_the_portable_leader)
    assert streams == undisturbed[sampled]
    until(lambda: scrape(cluster.http_url)[0]["request_failovers_total"] > failovers, "one moved")
