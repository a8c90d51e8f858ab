"""A trainer's calls on real groups. The tests share one server, and each leaves it awake."""

import json
import os
import shutil
import signal
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from lockstep import LLM, Client, InvalidRequestError, UnavailableError, UnknownModelError
from lockstep.cluster.launch.launcher import launch
from lockstep.lora.request import LoRARequest
from lockstep.protos.training import StartUpdate
from tests.support.cluster.clusters import (
    all_ready,
    billed,
    cluster_config,
    get,
    listen,
    newest_epoch,
    rank_pids,
    scrape,
    until,
)
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.training import PARAMS, PROMPT, ask, bad_updates, bits_of, fresh, tensors_of

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def expected():
    """The replies of the weights of seeds 0 and 1."""
    return [fresh(tiny_checkpoint(seed=seed), enable_lora=True) for seed in (0, 1)]


@pytest.fixture(scope="module")
def cluster(ray_address):
    options = {"enable_training_routes": True, "enable_lora": True, "audit_fraction": 1.0}
    options |= {"address": ray_address, "name": "training"}
    config = cluster_config(tiny_checkpoint(), tensor_parallel_size=2, num_threads=1, **options)
    cluster = launch(config)
    yield cluster
    cluster.stop()


@pytest.fixture
def client(cluster):
    with Client(cluster.grpc_address) as client:
        yield client


def post(url, body):
    headers, opener = (
        {"Content-Type": "application/json"},
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    try:
        reply = opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers))
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, json.load(reply)


def reply_of(client, **options):
    return client.generate(PROMPT, PARAMS, **options)


def assert_serves(client, wanted):
    reply = reply_of(client)
    assert (bits_of(reply), reply.system_fingerprint) == (
        bits_of(wanted),
        wanted.system_fingerprint,
    )


def test_updates_under_traffic_mix_no_reply_restart_no_rank_and_lose_no_count(
    cluster, client, expected
):
    pids, stop = rank_pids(cluster.status()), threading.Event()

    def keep_asking():
        replies = [reply_of(client)]
        while not stop.is_set():
            replies.append(reply_of(client))
        return replies

    with ThreadPoolExecutor(2) as pool:
        askers = [pool.submit(keep_asking) for _ in range(2)]
        try:
            for seed in (1, 0):
                body = {"update_info": {"folder": str(tiny_checkpoint(seed=seed))}}
                status, reply = post(cluster.http_url + "/update_weights", body)
                assert (status, reply["fingerprint"]) == (200, expected[seed].system_fingerprint)
                assert_serves(client, expected[seed])
        finally:
            stop.set()
    replies = [reply for asker in askers for reply in asker.result()]
    by_fingerprint = {each.system_fingerprint: bits_of(each) for each in expected}
    assert all(bits_of(reply) == by_fingerprint[reply.system_fingerprint] for reply in replies)
    assert rank_pids(cluster.status()) == pids

    until(lambda: not cluster.status()["audits"]["pending"], "the audits are done")
    audits = scrape(cluster.http_url)[0]["audits_total"]
    reply_of(client)
    until(lambda: scrape(cluster.http_url)[0]["audits_total"] > audits, "audits go on")
    tokens = PARAMS.max_tokens * (len(replies) + 3)
    until(lambda: billed(cluster.http_url)[1] == tokens, "the counters equal the usage")
    counters = scrape(cluster.http_url)[0]
    assert counters["audit_mismatches_total"] == 0
    assert counters.get("request_failovers_total") == 0


def test_a_bad_tensor_changes_nothing(cluster, client, expected):
    before = cluster.status()
    for pairs, words in bad_updates(tensors_of(tiny_checkpoint(seed=1)))[:-1]:
        with pytest.raises(InvalidRequestError, match=words):
            client.training().update_weights(pairs)
    assert_serves(client, expected[0])
    assert newest_epoch(cluster.status()) == newest_epoch(before)


@pytest.mark.slow
def test_nccl_without_vllm_is_refused_with_the_remedy(cluster):
    status, reply = post(cluster.http_url + "/init_weight_transfer_engine", {"init_info": {}})
    assert status == 400 and "installed beside Lockstep" in reply["error"]["message"]


def test_pauses_sleep_and_resets(cluster, client, expected):
    training, url = client.training(), cluster.http_url
    reply_of(client)
    assert reply_of(client).num_cached_tokens > 0
    training.reset_prefix_cache()
    assert reply_of(client).num_cached_tokens == 0

    def pause_once(heard):
        if not training.state().paused:
            training.pause_generation()

    # So many choices outlast any delay of the pause, which then spares their cost.
    endless = replace(PARAMS, max_tokens=1900, n=64)
    assert listen(client, PROMPT, endless, on_tokens=pause_once).finish_reasons == ["abort"] * 64
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(reply_of, client)
        training.sleep()
        training.resume_generation()
        training.update_weights(tensors_of(tiny_checkpoint(seed=1)))
        assert cluster.status()["groups"][0]["state"] == "asleep" and not held.done()
        assert get(url + "/health")[0] == 200
        assert json.loads(get(url + "/is_sleeping")[1]) == {"is_sleeping": True}
        training.wake_up()
        assert bits_of(held.result()) == bits_of(expected[1])
    info = json.loads(get(url + "/server_info?config_format=json")[1])
    config = info["vllm_config"]  # TRL reads each of these.
    wanted = {"dtype": "torch.float32", "quantization": None, "return_sampling_mask": False}
    assert config["model_config"].items() >= (wanted | {"logprobs_mode": "raw_logprobs"}).items()
    assert config["weight_transfer_config"] and config["parallel_config"]["data_parallel_size"] == 1
    assert config["lora_config"].keys() == {"max_loras", "max_lora_rank"}


def test_a_rebuilt_group_has_the_weights_and_adapters_that_were_sent(
    cluster, client, expected, tmp_path
):
    training, folder = client.training(), tmp_path / "adapter"
    training.update_weights(saved := shutil.copytree(tiny_checkpoint(seed=1), tmp_path / "saved"))
    with LLM(saved, enable_lora=True, num_threads=1) as llm:
        for seed in (0, 1):
            make_adapter(saved, folder, seed)
            training.load_lora_adapter("mine", folder, load_inplace=bool(seed))
            adapted = ask(llm, lora_request=LoRARequest("mine", 1, folder))
            assert bits_of(reply_of(client, model="mine")) == bits_of(adapted)
    assert client.model_info().roots["mine"] == str(folder)
    for name, path, words in [
        ("mine", folder, "already been loaded"),
        (str(tiny_checkpoint()), folder, "the model itself"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            training.load_lora_adapter(name, path)
    for path in (saved, tmp_path / "absent", folder / "adapter_config.json"):
        with pytest.raises(UnknownModelError, match="no adapter was found at lora_path"):
            training.load_lora_adapter("other", path)
    (folder / "adapter_config.json").write_text("{")
    with pytest.raises(InvalidRequestError, match=r"adapter_config\.json is not valid JSON"):
        training.load_lora_adapter("other", folder)
    shutil.rmtree(saved)
    shutil.rmtree(folder)

    # These weights fail only in a step, so their ranks are replaced.
    before = cluster.status()
    pairs, words = bad_updates(tensors_of(tiny_checkpoint()))[-1]
    with pytest.raises(InvalidRequestError, match=words):
        training.update_weights(pairs)
    assert not set(rank_pids(cluster.status())) & set(rank_pids(before))
    assert_serves(client, expected[1])
    assert bits_of(reply_of(client, model="mine")) == bits_of(adapted)
    training.unload_lora_adapter("mine")
    for call in (
        lambda: reply_of(client, model="mine"),
        lambda: training.unload_lora_adapter("mine"),
    ):
        with pytest.raises(UnknownModelError):
            call()


@pytest.mark.slow
def test_a_rank_that_dies_asleep_returns_only_at_the_waking(cluster, client, expected):
    training = client.training()
    training.sleep()
    before = cluster.status()
    os.kill(rank_pids(before)[1], signal.SIGKILL)
    until(lambda: not rank_pids(cluster.status()), "the group is fenced")
    training.update_weights(tiny_checkpoint())
    assert not rank_pids(cluster.status())
    training.wake_up()
    all_ready(cluster, 1, newer_than=newest_epoch(before))
    assert_serves(client, expected[0])


@pytest.mark.slow
def test_updates_reach_every_door_and_a_prefill_group_and_pass_by_old_pages(expected, tmp_path):
    options = {
        "api_server_count": 2,
        "prefill_replicas": 1,
        "prefill_min_tokens": 32,
        "kv_offloading_size": 0.01,
        "kv_cache_dir": str(tmp_path / "pages"),
        "enable_training_routes": True,
        "enable_lora": True,
        "num_threads": 1,
    }
    cluster = launch(cluster_config(tiny_checkpoint(), **options))
    try:
        pids, files = rank_pids(cluster.status()), []
        with Client(cluster.grpc_address) as client:
            for seed in (1, 0, 1, 0, 1, 0):
                # A caller that has gone leaves its update open, which must stop no other.
                client.training()._send(StartUpdate("left open"))
                body = {"update_info": {"folder": str(tiny_checkpoint(seed=seed))}}
                status, reply = post(cluster.http_url + "/update_weights", body)
                assert status == 200, reply
                assert_serves(client, expected[seed])
                for _ in range(4):  # Each connection may reach another door.
                    body = {"prompt": PROMPT, "max_tokens": 1}
                    reply = post(cluster.http_url + "/v1/completions", body)[1]
                    assert reply["system_fingerprint"] == expected[seed].system_fingerprint
                files.append(sum(psutil.Process(pid).num_fds() for pid in pids))
            make_adapter(tiny_checkpoint(), tmp_path / "adapter", 0)
            client.training().load_lora_adapter("mine", tmp_path / "adapter")
            assert bits_of(reply_of(client, model="mine")) != bits_of(expected[0])
        status = cluster.status()
        assert [group["state"] for group in status["groups"]] == ["ready", "ready"]
        assert rank_pids(status) == pids and files[-1] < files[1] + 4 * len(pids), files
    finally:
        cluster.stop()


@pytest.mark.slow
def test_an_llm_with_two_pipelines(expected):
    options = {"pipeline_parallel_size": 2, "replicas": 2, "enable_lora": True}
    with LLM(tiny_checkpoint(), device="cpu", num_threads=1, **options) as llm:
        llm.update_weights(tensors_of(tiny_checkpoint(seed=1)))
        llm.sleep()
        with pytest.raises(UnavailableError, match="wake_up"):
            ask(llm)
        llm.wake_up()
        prompts = [{"prompt": PROMPT, "cache_salt": str(n)} for n in range(8)]
        replies = llm.generate(prompts, PARAMS, use_tqdm=False)
    assert all(bits_of(reply) == bits_of(expected[1]) for reply in replies)
