"""A hybrid's pages and state move between real groups of different sizes, which die meanwhile."""

import random

import pytest

from lockstep import LLM, Client, SamplingParams, Server
from lockstep.cluster.launch.launcher import launch
from tests.support.cluster.bit_flips import bit_flipper
from tests.support.cluster.clusters import (
    all_ready,
    cluster_config,
    listen,
    newest_epoch,
    scrape,
    until,
)
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.hybrids import hybrid_checkpoint
from tests.support.training import bits_of, tensors_of

pytestmark = pytest.mark.cluster

PARAMS = SamplingParams(max_tokens=200, seed=1, logprobs=2, ignore_eos=True)
PROMPTS = [random.Random(seed).choices(range(3, VOCAB_SIZE), k=200) for seed in range(4)]


@pytest.fixture(scope="module")
def expected():
    with LLM(hybrid_checkpoint("qwen3.5"), device="cpu", enable_prefix_caching=False) as llm:
        prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
        replies = [each.outputs[0] for each in llm.generate(prompts, PARAMS, use_tqdm=False)]
    return [(list(reply.token_ids), reply.logprobs) for reply in replies]


@pytest.fixture(scope="module")
def cluster(ray_address):
    options = {"prefill_replicas": 1, "prefill_tensor_parallel_size": 2, "prefill_min_tokens": 64}
    options |= {"num_gpu_blocks_override": 128, "max_num_seqs": 4, "num_threads": 1}
    model = hybrid_checkpoint("qwen3.5")
    with launch(cluster_config(model, address=ray_address, name="prefill", **options)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def plant(cluster, ray_address):
    """Gives `plant(fault, role)`, for the leader of the group that has this role."""
    with bit_flipper(ray_address) as flip:

        def plant(fault, role):
            [group] = (each for each in all_ready(cluster, 2)["groups"] if each["role"] == role)
            flip(fault, f"prefill/{group['id']}/rank0#{group['epoch']}")

        yield plant


def answer(cluster, number):
    with Client(cluster.grpc_address) as client:
        heard = listen(client, {"prompt_token_ids": PROMPTS[number]}, PARAMS)
    assert heard.error is None and heard.usage.cached_tokens == 0
    return heard.token_ids, heard.logprobs


def counted(cluster, name):
    return scrape(cluster.http_url)[0][f"{name}_total"]


def test_a_long_prompt_is_computed_on_two_ranks_and_answered_on_one(cluster, plant, expected):
    plant("patience", "decode")
    groups = all_ready(cluster, 2)["groups"]
    assert [(g["role"], len(g["ranks"])) for g in groups] == [("decode", 1), ("prefill", 2)]
    assert answer(cluster, 0) == expected[0]
    until(lambda: counted(cluster, "kv_pages_loaded") >= 12 + 1, "its pages and state have moved")


@pytest.mark.parametrize(("role", "number"), [("decode", 1), ("prefill", 2)])
def test_either_side_is_killed_in_the_middle_of_a_copy(cluster, plant, expected, role, number):
    status, failures = all_ready(cluster, 2), counted(cluster, "group_failures")
    plant("patience", "decode")
    plant("death in a copy", role)
    assert answer(cluster, number) == expected[number]
    until(lambda: counted(cluster, "group_failures") > failures, "it has died")
    if role == "prefill":
        until(lambda: counted(cluster, "kv_pages_not_loaded"), "the lost pages are counted")
        assert answer(cluster, 3) == expected[3]
    else:
        all_ready(cluster, 2, newer_than=newest_epoch(status))


@pytest.mark.slow
def test_prefill_groups_follow_new_weights_and_a_rollout(ray_address, tmp_path):
    prompt, wanted = {"prompt_token_ids": PROMPTS[0]}, []
    for seed in range(3):
        with LLM(tiny_checkpoint(seed=seed), device="cpu") as llm:
            wanted.append(bits_of(llm.generate(prompt, PARAMS, use_tqdm=False)[0]))
    options = {"prefill_replicas": 1, "prefill_min_tokens": 64, "kv_cache_dir": str(tmp_path)}
    options |= {"num_gpu_blocks_override": 128, "num_threads": 1, "enable_training_routes": True}
    options |= {"address": ray_address, "name": "changing", "served_model_name": "chat"}

    def check(seed):
        roles = [group["role"] for group in all_ready(cluster, 2)["groups"]]
        loaded = counted(cluster, "kv_pages_loaded")
        assert bits_of(client.generate(prompt, PARAMS)) == wanted[seed]
        until(lambda: counted(cluster, "kv_pages_loaded") > loaded, "its pages have moved")
        assert roles == ["decode", "prefill"] and not counted(cluster, "group_failures")

    options |= {"device": "cpu", "port": 0, "grpc_port": 0}
    with (
        Server(tiny_checkpoint(seed=0), **options) as cluster,
        Client(cluster.grpc_address) as client,
    ):
        check(0)
        client.training().update_weights(tensors_of(tiny_checkpoint(seed=1)))
        check(1)
        cluster.deploy(tiny_checkpoint(seed=2), served_model_name="chat")
        check(2)
