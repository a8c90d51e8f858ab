"""Steps that take their tokens from the step before on the card, before the host reads them."""

import threading

import pytest

from lockstep.kernels.cuda.checks import fallbacks
from lockstep.kernels.cuda.layout import padding
from lockstep.kernels.cuda.triton import sampling
from lockstep.protos.config import LoraConfig
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.loading.adapters import find_adapter
from tests.support.cuda.host_nccl import HostNccl, join_all
from tests.support.cuda.interpreted_gpu import CapturedExchange, SharedGpu, as_the_card
from tests.support.engine.groups import bundle_of, started_engine, thread_seats
from tests.support.engine.runs import run
from tests.support.marks import slow
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.shapes import TOY

LORA = LoraConfig(1, 4)
OPTIONS = {"max_num_seqs": 4, "max_num_batched_tokens": 4, "num_gpu_blocks_override": 128}


class WatchedGpu(SharedGpu):
    """Notes the graph launches and the waits of the leader, which runs on this thread."""

    def __init__(self):
        super().__init__()
        self.calls, self._leader = [], threading.current_thread()

    def _note(self, call):
        if threading.current_thread() is self._leader:
            self.calls.append(call)

    def synchronize(self):
        self._note("wait")

    def capture(self, forward, pool):
        replay = super().capture(forward, pool)
        return lambda: self._note("launch") or replay()


def nccl_seats(config):
    if config.ranks == 1:
        return thread_seats(config)
    joined = [seat.result() for seat in join_all(config, list(map(HostNccl, range(config.ranks))))]
    return [(CapturedExchange(link), stage) for link, stage in joined]


def requests_with(adapter):
    """They leave at different steps, so that the rows of the others move."""
    one_then_none = TokenSampling(3, allowed_token_ids=(7,), bad_words=((7, 7),))
    penalized = TokenSampling(4, seed=1, temperature=1.0, frequency_penalty=2.0, ignore_eos=True)
    tasks = [
        ((9,), None, TokenSampling(3, allowed_token_ids=(5,), stop_token_ids=(5,))),
        ((250,), None, one_then_none),
        ((31,), adapter, TokenSampling(2, ignore_eos=True)),
        ((9, 200), None, penalized),
    ]
    return [
        Submission(index, TokenPrompt(ids, adapter=own), task)
        for index, (ids, own, task) in enumerate(tasks)
    ]


@pytest.mark.parametrize(("ranks", "on_host"), [(1, False), (2, False), slow(2, True)])
@pytest.mark.usefixtures("trusted_kernels", "trusted_graphs")
def test_fed_steps_give_the_references_tokens(ranks, on_host, monkeypatch, tmp_path):
    monkeypatch.setattr(padding, "_DECODE_TOKENS", (512,))  # each graph costs two passes
    if on_host:
        monkeypatch.setattr(sampling, "sample", fallbacks.sample)
    folder, gpu = tiny_checkpoint(**TOY), WatchedGpu()
    make_adapter(folder, tmp_path)
    requests = requests_with(
        find_adapter(str(tmp_path), bundle_of(folder, lora=LORA).model).adapter
    )
    options = OPTIONS | {"lora": LORA}
    with (
        as_the_card(gpu),
        started_engine(folder, ranks, device="cuda", seats=nccl_seats, **options) as engine,
    ):
        run(engine, [Submission(9, requests[2].prompt, TokenSampling(1))])  # loads the adapter
        gpu.calls.clear()
        outcomes, calls = run(engine, requests), list(gpu.calls)
    with started_engine(folder, kernel_backend="reference", **options) as engine:
        assert outcomes == run(engine, requests)
    assert [outcome.finish for outcome in outcomes] == ["stop", "error", "length", "length"]
    if not on_host:
        assert calls == ["launch", *["launch", "wait"] * 4, "wait"]
