"""An embedder on a real cluster: the same bits through a failover, audits, and true counters."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep import LLM, Client
from lockstep.cluster.launch.launcher import launch
from tests.support.cluster.clusters import all_ready, billed, cluster_config, scrape, until
from tests.support.models.poolers import random_pooler

pytestmark = pytest.mark.cluster

TEXTS = [f"Sentence {number} is " + "long " * (number % 20) for number in range(200)]


def test_vectors_keep_their_bits_when_a_group_dies_and_are_audited_and_billed_once(ray_address):
    folder, _ = random_pooler("bert")
    with LLM(folder, device="cpu", num_threads=1) as llm:
        expected = llm.embed(TEXTS)
    options = {"name": "pooling", "replicas": 2, "audit_fraction": 0.2, "num_threads": 1}
    cluster = launch(cluster_config(folder, address=ray_address, **options))
    try:
        victim = all_ready(cluster, 2)["groups"][0]["ranks"][0]["pid"]
        with Client(cluster.grpc_address) as client, ThreadPoolExecutor(1) as thread:
            os.kill(victim, signal.SIGSTOP)  # so that it certainly dies with inputs in hand
            answer = thread.submit(client.embed, TEXTS)
            until(lambda: billed(cluster.http_url)[0], "the other group has answered some")
            os.kill(victim, signal.SIGKILL)
            outputs = answer.result()
        assert [o.outputs for o in outputs] == [o.outputs for o in expected]
        assert outputs[0].system_fingerprint == expected[0].system_fingerprint
        tokens = sum(len(output.prompt_token_ids) for output in outputs)
        until(lambda: billed(cluster.http_url) == (tokens, 0), "the counters equal the usage")
        until(lambda: scrape(cluster.http_url)[0]["audits_total"] >= 10, "inputs are audited")
        counters = scrape(cluster.http_url)[0]
        assert counters["request_failovers_total"] > 0 and counters["audit_mismatches_total"] == 0
    finally:
        cluster.stop(drain_s=0)
