"""Drives a decoder without an engine, and asks `transformers` for the right answer."""

import numpy as np
import torch

from lockstep.kernels.inputs import StepInputs, StepLimits
from lockstep.workers.models.decoder import load_decoder
from tests.support.engine.exchange import run_ranks

PAGE_SIZE = 16


def in_one_slot(first, count):
    """The fields of `StepInputs` for a lone sequence that keeps its recurrent state in slot 0."""
    return {
        "state_sources": np.array([0 if first else -1], np.int32),
        "state_targets": np.array([-1] * (count - 1) + [0], np.int32),
    }


class Driver:
    """One sequence on one rank of a decoder."""

    def __init__(self, model, kernels, exchange=None, *, length, kv_dtype=torch.float32):
        self._pages = -(-length // PAGE_SIZE)
        self._step = kernels.new_step(StepLimits(length, 1, length, self._pages, PAGE_SIZE))
        self.decoder = load_decoder(model, kernels, self._step, exchange)
        self._kernels = kernels
        self.restart(kv_dtype)

    def restart(self, kv_dtype=torch.float32):
        caches = self.decoder.new_caches(self._pages, kv_dtype, state_slots=1)
        self._run = self._kernels.record(self._step, lambda: self.decoder.forward(caches))
        self._length = 0

    def feed(self, token_ids, logit_rows=None, adapter_slot=None):
        """Append tokens, and return the logits of the given rows, by default all."""
        rows = range(len(token_ids)) if logit_rows is None else logit_rows
        states = in_one_slot(self._length, len(token_ids))
        self._length += len(token_ids)
        pages = [range(self._pages)[::-1]]
        fields = (token_ids, [0, len(token_ids)], [self._length], pages, rows)
        slots = None if adapter_slot is None else np.array([adapter_slot], np.int32)
        arrays = (np.array(field, np.int32) for field in fields)
        self._step.load(StepInputs(*arrays, adapter_slots=slots, **states))
        self._run()
        return self.decoder.logits[: len(rows)].cpu().clone()


def decoder_logits(model, new_kernels, token_ids, ranks=1):
    """Every position's logits, from two prefill chunks and then two decode steps."""

    def work(exchange):
        driver = Driver(model, new_kernels(), exchange, length=len(token_ids))
        chunks = (token_ids[:7], token_ids[7:-2], token_ids[-2:-1], token_ids[-1:])
        return torch.cat([driver.feed(chunk) for chunk in chunks])

    first, *others = run_ranks(ranks, work)
    assert all(torch.equal(first, other) for other in others), "the ranks disagree"
    return first


def load_oracle(name, **overrides):
    from transformers import AutoModelForCausalLM

    # Only the eager paths apply Gemma 2's cap on attention scores, and take experts of any width.
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **eager, **overrides)


@torch.inference_mode()
def oracle_logits(oracle, token_ids):
    """Every position's logits, from one uncached pass in f32."""
    return oracle(torch.tensor([token_ids]), use_cache=False).logits[0]


def random_tokens(count, vocab_size):
    return np.random.default_rng(count).integers(3, vocab_size, count).tolist()
