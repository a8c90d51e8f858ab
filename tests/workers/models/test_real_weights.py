"""Published checkpoints on the native kernels, against `transformers` in f32."""

from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.protos.config import ModelConfig
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.models.checkpoints import chat_model
from tests.support.models.decoding import Driver, load_oracle, oracle_logits

NEW_TOKENS = 16
PROSE = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())


def continue_greedily(driver, prompt):
    """The prompt with the new tokens, and the logits at every position."""
    tokens, logits = list(prompt), [driver.feed(prompt)]
    for _ in range(NEW_TOKENS):
        tokens.append(int(logits[-1][-1].argmax()))
        logits.append(driver.feed(tokens[-1:]))
    return tokens, torch.cat(logits)


@pytest.mark.parametrize("name", ["openai-community/gpt2", chat_model()])
def test_greedy_tokens_and_logprobs_match_transformers(name):
    bundle, oracle = resolve_bundle(ModelConfig(name)), load_oracle(name)
    driver = Driver(bundle.model, CpuKernels(2), length=1024)
    tokenizer = Tokenizer.from_str(bundle.tokenizer.tokenizer_json)
    for prompt in (tokenizer.encode("The future of AI is").ids, tokenizer.encode(PROSE).ids[:900]):
        driver.restart()
        tokens, logits = continue_greedily(driver, prompt)
        expected = oracle_logits(oracle, tokens).log_softmax(-1)
        assert (logits.log_softmax(-1) - expected).abs().max() < 1e-3
        top = expected.topk(2)
        is_tie = top.values[:, 0] - top.values[:, 1] < 1e-3
        assert ((logits.argmax(-1) == top.indices[:, 0]) | is_tie).all()

    driver.restart(torch.float16)
    error = driver.feed(tokens[:64]).log_softmax(-1) - expected[:64]
    assert error.gather(1, top.indices[:64]).abs().mean() < 5e-3
