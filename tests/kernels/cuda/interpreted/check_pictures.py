"""Towers and their decoders on the CUDA back end, against the reference."""

import pytest

from lockstep.kernels.cuda.layout import padding
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from tests.support.cuda.interpreted_gpu import CapturedExchange, SharedGpu, as_the_card
from tests.support.engine.groups import bundle_of, started_engine, thread_seats
from tests.support.engine.runs import run
from tests.support.marks import slow
from tests.support.models.vision import prompt_of, random_picture, vision_checkpoint

SIZES = {"qwen3_vl": (8, 4), "qwen2_5_vl": (4, 16), "gemma3": (16, 16)}
SIZES |= dict.fromkeys(("gemma4", "gemma4 as E2B"), (6, 12))


def seats(config):
    return [(CapturedExchange(link), stage) for link, stage in thread_seats(config)]


@pytest.fixture
def as_quick_as_it_may_be(request, monkeypatch, trusted_graphs):
    """The slow cases make the self-check too."""
    monkeypatch.setattr(padding, "_DECODE_TOKENS", (1, 512))
    monkeypatch.setattr(padding, "_PROMPT_TOKENS", (1,))
    monkeypatch.setattr("lockstep.workers.rank.memory.gpu._largest_step", lambda limits: [2])
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("trusted_kernels")


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("qwen3_vl", 1),
        slow("gemma4", 1),
        slow("gemma3", 1),
        slow("qwen2_5_vl", 2),
        slow("gemma4 as E2B", 2),
    ],
)
@pytest.mark.usefixtures("as_quick_as_it_may_be")
def test_a_picture_and_then_a_token_from_a_graph(name, ranks, monkeypatch):
    folder, gpu = vision_checkpoint(name), SharedGpu()
    vision = bundle_of(folder).model.vision
    # The start runs the largest picture, to measure its memory.
    monkeypatch.setitem(vars(vision), "max_tokens", vision.tokens(*SIZES[name]))
    prompt = prompt_of(vision, 1, random_picture(*SIZES[name]), 1)
    requests = [Submission(0, prompt, TokenSampling(2, ignore_eos=True, logprobs=0))]
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 32}
    with (
        as_the_card(gpu),
        started_engine(folder, ranks, device="cuda", seats=seats, **options) as engine,
    ):
        [got] = run(engine, requests)
    with started_engine(folder, kernel_backend="reference") as engine:
        [want] = run(engine, requests)
    assert gpu.replays and got.token_ids == want.token_ids
    logprobs = pytest.approx([entry.logprob for entry in want.logprobs], abs=1e-4)
    assert [entry.logprob for entry in got.logprobs] == logprobs
