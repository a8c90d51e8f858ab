"""A chat model and an embedder from one config file, changed while they serve."""

import json
import os
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lockstep import Client, DeployError, QueueFullError, SamplingParams, Server, UnknownModelError
from lockstep.cli.main import main
from lockstep.options.args import ServerArgs
from lockstep.options.config_file import read_config
from tests.support.cluster.bit_flips import bit_flipper
from tests.support.cluster.clusters import get, until
from tests.support.cluster.traffic import check_each_is_of_one_edition, replies_to, streaming
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.poolers import random_pooler

pytestmark = pytest.mark.cluster

REQUESTS = [
    (f"Story {n}:", SamplingParams(max_tokens=48, seed=n, logprobs=0, ignore_eos=True))
    for n in range(32)
]
CONFIG = """\
name: team
port: 0
grpc-port: 0
device: cpu
num-gpu-blocks-override: 256
models:
  - model: {chat}
    served-model-name: chat
  - model: {embed}
    served-model-name: embed
    max-num-seqs: 1
    max-queued-requests: 2
"""
EMBED_CAPACITY = 4  # one running, one sent ahead, and two queued


@pytest.fixture(scope="module")
def server(ray_address, tmp_path_factory):
    path = tmp_path_factory.mktemp("team") / "team.yaml"
    path.write_text(CONFIG.format(chat=tiny_checkpoint(), embed=random_pooler("bert")[0]))
    with Server(**read_config(path, ServerArgs), address=ray_address) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_address) as client:
        yield client


def model_in(server, name):
    return next(model for model in server.status()["models"] if model["name"] == name)


def groups_of(server, name):
    return [group for group in server.status()["groups"] if group["model"] == name]


def by_model(server, name):
    families = text_string_to_metric_families(get(server.http_url + "/metrics")[1])
    found = Counter()
    for sample in (s for family in families for s in family.samples):
        found[sample.labels["model_name"]] += sample.value * (sample.name == f"lockstep:{name}")
    return found


def roll(server, client, change, name="chat"):
    """Make a change under 32 streams. Give the replies of the edition before it, and after."""
    before, billed = replies_to(client, REQUESTS, name), by_model(server, "generation_tokens_total")
    with streaming(client, REQUESTS, name) as replies:
        change()
    after = replies_to(client, REQUESTS, name)
    check_each_is_of_one_edition(replies, before, after)
    assert after[0].fingerprints == {model_in(server, name)["fingerprint"]}
    tokens = billed[name] + 48 * (32 + sum(map(len, replies)))
    until(lambda: by_model(server, "generation_tokens_total")[name] == tokens, "all are billed")
    return before, after


def test_an_embedder_at_ten_times_its_capacity_costs_the_chat_model_nothing(server, client):
    listed = json.loads(get(server.http_url + "/v1/models")[1])["data"]
    assert [model["id"] for model in listed] == ["chat", "embed"]
    with pytest.raises(UnknownModelError, match="use 'chat' or 'embed'"):
        client.generate("Hi", model="other")
    alone, ended, refusals = replies_to(client, REQUESTS, "chat"), threading.Event(), []

    def flood():
        while not ended.wait(0.02):
            try:
                client.embed(["Hello there, world! " * 4] * 4, model="embed")
            except QueueFullError as error:
                refusals.append(error)

    with ThreadPoolExecutor(10 * EMBED_CAPACITY) as pool:
        floods = [pool.submit(flood) for _ in range(10 * EMBED_CAPACITY)]
        try:
            until(lambda: refusals or any(f.done() for f in floods), "the embedder refuses")
            assert replies_to(client, REQUESTS, "chat") == alone
        finally:
            ended.set()
    assert [flood.result() for flood in floods] and refusals
    # The one refusal of chat's is that of the unknown name, which the first model takes.
    refused = {"chat": 1, "embed": len(refusals)}
    until(lambda: by_model(server, "request_refused_total") == refused, "each refusal is counted")


@pytest.mark.slow
def test_an_edition_that_does_not_start_is_rolled_back_with_the_cause(server, client, tmp_path):
    from safetensors.numpy import load_file, save_file

    broken = shutil.copytree(tiny_checkpoint(), tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * float("nan")
    save_file(tensors, broken / "model.safetensors")
    groups = groups_of(server, "chat")

    def change():
        with pytest.raises(DeployError, match=r"was rolled back: g\d did not start: .* holds NaN"):
            server.deploy(broken, served_model_name="chat")

    before, after = roll(server, client, change)
    assert before == after and "rolled back" in model_in(server, "chat")["last_error"]
    assert [g["epoch"] for g in groups_of(server, "chat")] == [g["epoch"] for g in groups]


def test_a_rollout_in_which_the_only_old_rank_is_killed_fails_no_request(server, client):
    [old], [embedder] = groups_of(server, "chat"), groups_of(server, "embed")

    def change():
        os.kill(old["ranks"][0]["pid"], signal.SIGSTOP)  # so that the rollout cannot end first
        with ThreadPoolExecutor(1) as pool:
            deploy = pool.submit(server.deploy, tiny_checkpoint(seed=1), served_model_name="chat")
            until(lambda: deploy.done() or groups_of(server, "chat")[1:], "a new group starts")
            os.kill(old["ranks"][0]["pid"], signal.SIGKILL)
            assert deploy.result()["state"] == "ready"

    before, after = roll(server, client, change)
    assert all(a.logprobs != b.logprobs for a, b in zip(before, after, strict=True))
    assert by_model(server, "group_failures_total") == {"chat": 1, "embed": 0}
    assert groups_of(server, "embed")[0]["epoch"] == embedder["epoch"]


@pytest.mark.slow
def test_a_rollout_to_new_weights_from_the_command_line(server, client):
    command = ["deploy", str(tiny_checkpoint(seed=2)), "--served-model-name", "chat"]
    before, after = roll(server, client, lambda: main([*command, "--url", server.http_url]))
    assert before[0].fingerprints != after[0].fingerprints


@pytest.mark.slow
def test_new_options_give_the_old_bits_although_a_new_rank_is_killed(server, client, caplog):
    caplog.set_level("INFO", "lockstep")
    edition = model_in(server, "chat")["edition"]

    def new_rank():
        new = [group for group in groups_of(server, "chat") if group["edition"] != edition]
        return new and new[0]["ranks"] and new[0]["ranks"][-1]["pid"]

    def change():
        with ThreadPoolExecutor(1) as pool:
            deploy = pool.submit(server.deploy, served_model_name="chat", tensor_parallel_size=2)
            os.kill(until(new_rank, "a new rank has a process"), signal.SIGKILL)
            deploy.result()

    before, after = roll(server, client, change)
    assert before == after and len(groups_of(server, "chat")[0]["ranks"]) == 2
    assert "with the old groups' answers to 9 requests" in caplog.text


@pytest.mark.slow
def test_groups_that_differ_by_one_bit_of_a_weight_fail_the_check(server, client, ray_address):
    [old] = groups_of(server, "chat")
    replies_to(client, REQUESTS, "chat")
    with bit_flipper(ray_address) as flip:
        flip("weight", f"team/{old['id']}/rank0#{old['epoch']}")
    with pytest.raises(DeployError, match=r"rolled back: .* failed its check: .* other bits on"):
        server.deploy(served_model_name="chat", tensor_parallel_size=1)
    assert [group["epoch"] for group in groups_of(server, "chat")] == [old["epoch"]]


@pytest.mark.slow
def test_an_embedder_is_checked_on_its_vectors(server, client, caplog):
    caplog.set_level("INFO", "lockstep")
    before = client.embed("Hello", model="embed")[0].outputs.embedding
    server.deploy(served_model_name="embed", max_num_seqs=8)
    assert client.embed("Hello", model="embed")[0].outputs.embedding == before
    assert "with the old groups' answers to" in caplog.text


@pytest.mark.slow
def test_a_model_is_parked_when_idle_woken_by_a_request_and_undeployed(server, client):
    server.deploy(tiny_checkpoint(), served_model_name="rare", min_replicas=0, idle_timeout_s=1)
    first = replies_to(client, REQUESTS[:4], "rare")
    until(lambda: not groups_of(server, "rare"), "its groups have gone")
    assert client.tokenize("Hello") and model_in(server, "rare")["state"] == "parked"
    assert by_model(server, "model_held") == {"chat": 0, "embed": 0, "rare": 1}
    assert replies_to(client, REQUESTS[:4], "rare") == first
    assert main(["undeploy", "rare", "--url", server.http_url]) == 0
    assert not groups_of(server, "rare")
    with pytest.raises(UnknownModelError):
        client.generate("Hi", model="rare")


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_rollout_with_no_spare_device(ray_address, replicas):
    """Each node has 3 CPUs, so it holds one rank that claims 2. With one group, it takes both."""
    options = {"replicas": replicas, "tensor_parallel_size": 2 // replicas, "num_threads": 2}
    options |= {"served_model_name": "full", "name": "full", "num_gpu_blocks_override": 256}
    places = {"address": ray_address, "port": 0, "grpc_port": 0, "device": "cpu"}
    with (
        Server(tiny_checkpoint(), **options, **places) as server,
        Client(server.grpc_address) as client,
    ):

        def change():
            server.deploy(tiny_checkpoint(seed=1), served_model_name="full")

        before, after = roll(server, client, change, "full")
        assert before[0].fingerprints != after[0].fingerprints
        assert [group["state"] for group in groups_of(server, "full")] == ["ready"] * replicas


@pytest.mark.slow
def test_a_rollout_behind_two_doors_with_a_prefill_group(ray_address):
    options = {"api_server_count": 2, "prefill_replicas": 1, "prefill_min_tokens": 1}
    options |= {"served_model_name": "wide", "name": "wide", "num_gpu_blocks_override": 256}
    places = {"address": ray_address, "port": 0, "grpc_port": 0, "device": "cpu"}
    with (
        Server(tiny_checkpoint(), **options, **places) as server,
        Client(server.grpc_address) as client,
    ):

        def change():
            server.deploy(tiny_checkpoint(seed=1), served_model_name="wide")

        def ready():
            groups = groups_of(server, "wide")
            return [(g["role"], g["edition"]) for g in groups if g["state"] == "ready"]

        before, after = roll(server, client, change, "wide")
        assert before[0].fingerprints != after[0].fingerprints
        until(lambda: ready() == [("decode", 2), ("prefill", 2)], "the prefill group is back")
        assert replies_to(client, REQUESTS, "wide") == after
