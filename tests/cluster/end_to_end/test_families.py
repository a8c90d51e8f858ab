"""Each family's rank is killed in mid-answer. Its replies end on the group that is rebuilt."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep import Client, SamplingParams, Server
from tests.support.cluster.clusters import listen, rank_pids, scrape, until
from tests.support.cpu.golden_models import CASES, FAMILIES, write_model, write_tokenizer
from tests.workers.engine.test_same_tokens_by_family import STEM

# tests/cluster/router/test_families.py takes the same path with no Ray, in a moment.
pytestmark = [pytest.mark.cluster, pytest.mark.slow]

# They run two at a time, so most of the work is still to do when the first token is heard.
REQUESTS = [
    (STEM[: 30 + n], SamplingParams(max_tokens=100, seed=n, logprobs=1, ignore_eos=True))
    for n in range(12)
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_failover_changes_no_bit(family, ray_address, tmp_path):
    write_model(CASES[f"{family} float32"], tmp_path)
    write_tokenizer(tmp_path)
    options = {"name": family.replace("_", "-"), "max_num_seqs": 2, "num_threads": 1}
    places = {"address": ray_address, "port": 0, "grpc_port": 0, "device": "cpu"}
    with Server(tmp_path, **options, **places) as server, Client(server.grpc_address) as client:
        [pid], once = rank_pids(server.status()), threading.Lock()

        def kill(_):
            if once.acquire(blocking=False):
                os.kill(pid, signal.SIGKILL)

        def replies(on_tokens=None):
            with ThreadPoolExecutor(len(REQUESTS)) as pool:
                return list(pool.map(lambda x: listen(client, *x, on_tokens=on_tokens), REQUESTS))

        undisturbed = replies()
        assert [(len(x.token_ids), x.error) for x in undisturbed] == [(100, None)] * len(REQUESTS)
        assert replies(kill) == undisturbed
        until(lambda: scrape(server.http_url)[0]["request_failovers_total"], "it is counted")
