"""A new `LLM` in a forked worker."""

import os
import subprocess
import sys

from tests.support.doors import PATIENCE_S
from tests.support.models.checkpoints import tiny_checkpoint

# The stand-in for a large checkpoint makes the load use OpenMP, which tiny tensors do not.
PROGRAM = """
import multiprocessing, sys, torch
from lockstep import LLM, SamplingParams
from lockstep.cluster import embedded

def start_large(*arguments, start=embedded.start_engine):
    torch.set_num_threads(2)
    torch.ones(2**20).half()
    return start(*arguments)

def generate():
    with LLM(sys.argv[1], device="cpu", num_threads=2) as llm:
        (output,) = llm.generate("Hi", SamplingParams(max_tokens=4, seed=1), use_tqdm=False)
    return output.outputs[0].token_ids

embedded.start_engine = start_large
expected = generate()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(generate).get(float(sys.argv[2])) == expected
"""


def test_it_gives_the_tokens_that_the_parent_s_did():
    command = [sys.executable, "-c", PROGRAM, tiny_checkpoint(), str(PATIENCE_S)]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)


# The parent's call fails, since its port is bound and not listening, but it starts gRPC's loop.
AFTER_A_CLUSTER = """
import asyncio, gc, multiprocessing, socket, sys
from lockstep import LLM
from lockstep.client import AsyncClient
from lockstep.protos.errors import UnavailableError

def ask():
    asyncio.run(AsyncClient(f"127.0.0.1:{port.getsockname()[1]}").model_info())

def start():
    LLM("model", device="cpu", tensor_parallel_size=2)

def refusal(work):
    try:
        work()
    except UnavailableError as error:
        return str(error)

port = socket.socket()
port.bind(("127.0.0.1", 0))
for _ in range(10):
    assert "cannot reach" in refusal(ask)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        # The parent's call is garbage by now, and it is not the child's to collect.
        pool.apply_async(gc.collect).get(float(sys.argv[1]))
        assert gc.isenabled() and pool.apply(gc.isenabled)
        for work in (ask, start):
            assert "'spawn'" in pool.apply_async(refusal, [work]).get(float(sys.argv[1]))
"""


def test_it_says_why_it_cannot_use_a_cluster_after_the_parent_has():
    subprocess.run([sys.executable, "-c", AFTER_A_CLUSTER, str(PATIENCE_S)], check=True)
