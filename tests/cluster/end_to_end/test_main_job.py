"""`lockstep serve SmolLM2 -tp 2 --replicas 2`, from outside the checkout, from start to SIGTERM."""

import json
import re
import signal
from functools import partial

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from lockstep import Client, EngineArgs, SamplingParams
from lockstep.cli.status import status_table
from lockstep.options.configure import cluster_config
from lockstep.protos.text.requests import ChatPrompt
from lockstep.workers.loading.resolve import resolve_bundle
from lockstep.workers.loading.version import fingerprint_of
from tests.support.cluster.clusters import Served, get, listen, listen_to_all, rank_pids, until
from tests.support.models.checkpoints import chat_model
from tests.support.surface import pins
from tests.support.surface.parts import OF_A_CLUSTER

pytestmark = pytest.mark.cluster

API_KEY = "a-key-that-no-log-may-hold"
METADATA = [("authorization", f"Bearer {API_KEY}")]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    arguments = (chat_model(), "-tp", 2, "--replicas", 2, "--api-key", API_KEY, "--public-metrics")
    with Served(tmp_path_factory.mktemp("main-job"), *arguments) as served:
        served.wait_ready()
        yield served


@pytest.fixture
def client(served):
    with Client(served.grpc_address, API_KEY) as client:
        yield client


class WithKey:
    """A channel whose streams carry the key, which reflection needs too."""

    def __init__(self, channel):
        self._channel = channel

    def stream_stream(self, *arguments, **options):
        return partial(self._channel.stream_stream(*arguments, **options), metadata=METADATA)


def test_a_client_that_knows_only_reflection_streams(served):
    """What grpcurl does."""
    with grpc.insecure_channel(served.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(WithKey(channel)))
        method = pool.FindServiceByName("lockstep.v1.Inference").FindMethodByName("Generate")
        request = json_format.Parse(
            '{"request_id":"a","prompt":"Hello","sampling":{"max_tokens":8,"temperature":0}}',
            message_factory.GetMessageClass(method.input_type)(),
        )
        replies = channel.unary_stream(
            "/lockstep.v1.Inference/Generate",
            type(request).SerializeToString,
            message_factory.GetMessageClass(method.output_type).FromString,
        )(request, metadata=METADATA)
        messages = list(replies)
    outputs = [output for message in messages for output in message.outputs]
    assert {message.request_id for message in messages} == {"a"}
    assert sum(len(output.token_ids) for output in outputs) == 8
    assert outputs[-1].finish_reason == "length"
    assert messages[-1].usage.completion_tokens == 8


def test_the_answer_is_right(client):
    question = ChatPrompt([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in listen(client, question, SamplingParams(temperature=0, max_tokens=16)).text


def test_status_shows_every_actor_and_no_key(served):
    code, text = get(served.http_url + "/status", API_KEY)
    status = json.loads(text)
    assert code == 200
    assert [(g["id"], g["state"]) for g in status["groups"]] == [("g0", "ready"), ("g1", "ready")]
    pids = {*rank_pids(status), *(status[part]["pid"] for part in ("router", "stats"))}
    assert len(pids) == 6
    assert pids < {process.pid for process in served.traces.processes()}
    assert API_KEY not in text
    assert (status["http_url"], status["grpc_address"]) == (served.http_url, served.grpc_address)
    assert list(status["router"]) == ["pid", "queued"]
    assert list(status["groups"][0])[:7] == [
        "id",
        "state",
        "epoch",
        "ranks",
        "fingerprint",
        "running",
        "waiting",
    ]


def test_every_door_and_group_has_the_fingerprint_of_one_embedded_rank(served, client):
    config = cluster_config(EngineArgs(chat_model()))
    alone = fingerprint_of(resolve_bundle(config.model), config.group, config.requests)
    status, models = (
        json.loads(get(served.http_url + p, API_KEY)[1]) for p in ("/status", "/v1/models")
    )
    assert [each["fingerprint"] for each in (*status["groups"], *models["data"])] == [alone] * 3
    assert client.generate("Hello", SamplingParams(max_tokens=1)).system_fingerprint == alone
    assert status_table(status).count(alone) == 2


@pytest.mark.parametrize("part", OF_A_CLUSTER)
def test_status_and_metrics_are_as_they_were_pinned(served, part):
    pins.check(part, OF_A_CLUSTER[part](get(f"{served.http_url}/{part}", API_KEY)[1]))


def test_ray_keeps_no_idle_worker_no_named_shared_memory_and_no_key(served):
    titles = [" ".join(process.cmdline()) for process in served.traces.processes()]
    assert sum(title.startswith("ray::RankActor") for title in titles) == 4
    assert not any(title.startswith("ray::IDLE") for title in titles)
    (scratch,) = served.traces.files()
    logs = [path for path in scratch.rglob("*") if path.is_file()]
    assert any("g0 is ready" in path.read_text(errors="replace") for path in logs)
    assert not any(API_KEY.encode() in path.read_bytes() for path in logs)


def test_the_stats_line_reaches_the_terminal_bare(served, client):
    client.generate("Hello", SamplingParams(max_tokens=4, ignore_eos=True))
    line = (
        r"^INFO [\d:]+ Avg prompt throughput: [\d.]+ tokens/s, Avg generation throughput: (?!0\.0)"
    )
    until(lambda: re.search(line, served.log(), re.MULTILINE), "the stats line is logged")


def test_sigterm_drops_no_stream_and_leaves_nothing(served, client):
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    requests = [(f"{number} sheep", params) for number in range(3)]
    streams = listen_to_all(client, requests, lambda: served.process.send_signal(signal.SIGTERM))
    assert [(len(heard.token_ids), heard.error) for heard in streams] == [(24, None)] * 3
    assert served.wait_clean_exit() == 0
    assert served.traces.files() == []
    lines = [line for line in served.log().splitlines() if "hub is unreachable" not in line]
    assert [line for line in lines if not line.startswith("INFO ")] == []
    assert API_KEY not in served.log()
