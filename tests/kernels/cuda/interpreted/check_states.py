"""Saved states and a draft head, through the engine and its graphs."""

import pytest

from lockstep.protos.config import SpeculativeConfig
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.engine.speculation.speculator import Speculator
from tests.support.cuda.interpreted_gpu import InterpretedGpu, as_the_card
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.draft_heads import TAPS, Eagle3
from tests.support.models.hybrids import hybrid_checkpoint
from tests.support.models.shapes import TOY

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("trusted_kernels")]

OPTIONS = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 128}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SAMPLING = TokenSampling(4, ignore_eos=True, logprobs=0)


def test_a_hybrid_saves_a_state_after_a_token_that_was_still_being_sampled():
    model, first = (
        hybrid_checkpoint("qwen3.5", **TOY | HYBRID),
        Submission(0, TokenPrompt(tuple(range(5, 19))), SAMPLING),
    )

    def two_turns(engine):
        [reply] = run(engine, [first])
        prompt = TokenPrompt(first.prompt.ids + reply.token_ids)
        return run(engine, [Submission(1, prompt, SAMPLING)])[0]

    gpu = InterpretedGpu()
    with as_the_card(gpu), started_engine(model, device="cuda", **OPTIONS) as engine:
        outcome = two_turns(engine)
    with started_engine(model, kernel_backend="reference", enable_prefix_caching=False) as engine:
        expected = two_turns(engine)
    assert gpu.replays and outcome.cached_tokens == 16 and outcome.token_ids == expected.token_ids
    logprobs = [[entry.logprob for entry in o.logprobs] for o in (outcome, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def test_a_head_guesses_what_it_does_on_the_reference_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(Speculator, "can_pay", lambda _: True)  # the head outweighs this model
    model = tiny_checkpoint(**TOY)
    head = Eagle3(model, hidden=TOY["hidden_size"], options={TAPS: [0, 1, 1]})
    speculative = SpeculativeConfig("eagle3", str(head.save(tmp_path / "head")))

    def guesses(**options):
        with started_engine(model, 1, speculative, **OPTIONS, **options) as engine:
            speculator, drafts = engine._speculator, []
            propose = speculator._drafter.propose
            speculator._drafter.cost, speculator._depth = 0.0, lambda *_: 2
            speculator.observe = lambda *_: None
            speculator._drafter.propose = lambda wanted: (
                drafts.append(propose(wanted)) or drafts[-1]
            )
            [outcome] = run(engine, [Submission(0, TokenPrompt((5, 6, 7)), SAMPLING)])
        return outcome.token_ids, [draft for step in drafts for draft in step if draft]

    with as_the_card(gpu := InterpretedGpu()):
        tokens, drafts = guesses(device="cuda")
    assert gpu.replays and len(drafts[0]) == 2
    assert (tokens, drafts) == guesses(kernel_backend="reference")
