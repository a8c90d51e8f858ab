"""A pipeline of real ranks, with adapters, against one rank in this process."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep import LLM, Client, SamplingParams
from lockstep.cluster.launch.launcher import launch
from lockstep.lora.request import LoRARequest
from tests.support.cluster.clusters import (
    all_ready,
    cluster_config,
    is_gone,
    rank_pids,
    scrape,
    until,
)
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.hybrids import hybrid_checkpoint

pytestmark = pytest.mark.cluster

PROMPTS = [f"Story {n}: " * (1 + 3 * n) for n in range(8)]
PARAMS = SamplingParams(max_tokens=150, seed=3, logprobs=1, ignore_eos=True)
MODELS = ["sql", None] * 4


def bits(logprobs):
    return [{token: entry.logprob for token, entry in step.items()} for step in logprobs]


@pytest.mark.parametrize(
    ("ranks", "is_hybrid", "options"),
    # Ranks that claim two CPUs each cannot share a node.
    [(1, False, {"num_threads": 2}), (2, True, {"speculative_config": {"method": "ngram"}})],
    ids=["on two nodes", "a speculating hybrid"],
)
def test_two_stages_give_one_ranks_bits_through_a_failover(
    ray_address, tmp_path, ranks, is_hybrid, options
):
    model = hybrid_checkpoint("qwen3.5") if is_hybrid else tiny_checkpoint()
    make_adapter(model, tmp_path)
    with LLM(model, enable_lora=True) as llm:
        adapters = [name and LoRARequest(name, 1, tmp_path) for name in MODELS]
        outputs = llm.generate(PROMPTS, PARAMS, lora_request=adapters, use_tqdm=False)
    config = cluster_config(
        model,
        address=ray_address,
        name=f"pipeline-{ranks}",
        tensor_parallel_size=ranks,
        pipeline_parallel_size=2,
        max_num_batched_tokens=32,
        lora_modules=f"sql={tmp_path}",
        **options,
    )
    with launch(config) as cluster, Client(cluster.grpc_address) as client:
        pids = rank_pids(all_ready(cluster, 1))
        victims = [pids[ranks]]  # the first stage's link to the ring

        def listen(prompt, name):
            logprobs = []
            for delta in client.stream(prompt, PARAMS, model=name):
                logprobs += [step for choice in delta.choices for step in choice.logprobs or ()]
                if prompt == PROMPTS[0] and logprobs and victims:
                    os.kill(victims.pop(), signal.SIGKILL)
            return bits(logprobs)

        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            heard = list(pool.map(listen, PROMPTS, MODELS))
        assert heard == [bits(output.outputs[0].logprobs) for output in outputs]
        until(lambda: scrape(cluster.http_url)[0]["request_failovers_total"], "it is counted")
        until(lambda: all(map(is_gone, pids)), "all the old ranks are gone")
