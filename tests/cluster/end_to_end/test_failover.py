"""Real processes of a real model are killed, stopped and stuck in mid-answer."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep import Client, SamplingParams
from lockstep.cluster.launch.launcher import launch
from lockstep.kernels.cpu.isa import ISA_VARIABLE, supported_isas
from lockstep.protos.config import RouterConfig
from lockstep.protos.errors import UnavailableError
from lockstep.protos.text.sampling import StructuredOutputsParams
from tests.support.agents import AGENT_TEMPLATE, AGENTS
from tests.support.cluster.clusters import (
    PATIENCE_S,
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

MODEL = "distilbert/distilgpt2"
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
        MODEL,
        RouterConfig(step_timeout_s=30),
        address=ray_address,
        name="failover",
        tensor_parallel_size=2,
        replicas=2,
        max_num_batched_tokens=64,
        max_num_seqs=32,
        # For this model, each of those markers would be seven tokens of a short context.
        chat_template=re.sub(r"<\|im_\w+\|>", "", AGENT_TEMPLATE),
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


@pytest.mark.slow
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


def painter(kind, cluster, colours, system="Be brief."):
    """An agent with a tool whose one argument is this many colours."""
    listed = {**SCHEMA, "minItems": colours, "maxItems": colours}
    schema = {"type": "object", "properties": {"colours": listed}, "required": ["colours"]}
    tool = {
        "name": "paint",
        "description": "",
        "parameters": schema | {"additionalProperties": False},
    }
    return kind(cluster.http_url, MODEL, system, [tool])


def test_the_three_chat_apis_give_the_same_text_and_calls_through_a_failover(cluster, undisturbed):
    def ask(kind, force, stream, on_event=lambda: None):
        options = {"limit": 400, "force": force} if force else {"limit": 60, "ignore_eos": True}
        agent = painter(kind, cluster, 15).say("Paint the fence.")
        salt = f"{kind}{force}{stream}"  # with no page in common, they spread over both groups
        return agent.turn(stream, on_event=on_event, seed=3, cache_salt=salt, **options)

    group = (status := all_ready(cluster, 2))["groups"][0]
    failovers = scrape(cluster.http_url)[0]["request_failovers_total"]
    cases = [(kind, force) for force in (None, "paint") for kind in AGENTS]
    midway = threading.Barrier(6, lambda: os.kill(group["ranks"][0]["pid"], signal.SIGKILL))

    def disturbed(case):
        first = iter([midway.wait])
        return ask(*case, True, lambda: next(first, bool)(PATIENCE_S))

    with ThreadPoolExecutor(6) as pool:
        whole = list(pool.map(lambda case: ask(*case, False), cases))
        streamed = list(pool.map(disturbed, cases))
    assert streamed == whole == [whole[0]] * 3 + [whole[3]] * 3
    assert whole[0].output_tokens == 60 and len(whole[3].calls[0][1]["colours"]) == 15
    until(lambda: scrape(cluster.http_url)[0]["request_failovers_total"] > failovers, "some moved")
    all_ready(cluster, 2, newer_than=newest_epoch(status))


def test_an_agents_turns_find_their_earlier_prompts_cached_through_each_api(cluster, undisturbed):
    def converse(kind):
        """Of the prompt tokens that an earlier turn had sent, the share that was cached."""
        system = f"You are {kind.__name__}. " + "Paint all that you are shown, and say so. " * 16
        agent, replies = painter(kind, cluster, 1, system), []
        for number in range(5):
            if number == 2:
                agent.say("The paint is running low.", role="system")
            agent.say(f"Paint fence {number}.")
            replies.append(agent.turn(stream=True, force="paint", limit=120, seed=number))
            replies.append(agent.answer_calls("Painted.").turn(limit=4, seed=number))
        assert all(reply.calls for reply in replies[::2])
        resent = [earlier.prompt_tokens for earlier in replies[:-1]]
        found = (reply.cached_tokens for reply in replies[1:])
        return sum(map(min, found, resent)) / sum(resent)

    all_ready(cluster, 2)
    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(converse, AGENTS))
    print("cached:", *(f"{share:.1%}" for share in shares))
    assert min(shares) >= 0.9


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
            supervisor._site.hub.variables[{ISA_VARIABLE!r}] = "portable"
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
