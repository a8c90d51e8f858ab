"""How fast a random model of Llama-3-8B's shape runs through the engine, against the targets."""

import json
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from lockstep.kernels.cuda.device.gpu import GIB
from lockstep.protos.config import CacheConfig, ModelConfig
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.engine.runs import step_into
from tests.support.models.shapes import SHAPES, TOY


@dataclass(frozen=True)
class Speeds:
    """Decode rates in tokens a second, and what bounds that of one stream."""

    one_stream: float
    one_stream_in_4_bits: float
    batch: float
    deterministic_batch: float
    weight_bytes: int  # that a step reads in 16 bits
    copy_bytes_per_s: float

    def verdicts(self):
        """For each target: whether it is met, and a line that gives the figure."""
        read = self.one_stream * self.weight_bytes
        share = read / self.copy_bytes_per_s
        gain = self.one_stream_in_4_bits / self.one_stream
        cost = 1 - self.deterministic_batch / self.batch
        return [
            (
                share >= 0.9,
                f"One stream reads weights at {read / 1e9:.0f} GB/s, {share:.1%} of the "
                f"{self.copy_bytes_per_s / 1e9:.0f} GB/s that a copy moves (target: 90% or more)",
            ),
            (gain >= 2.2, f"4 bits run {gain:.2f} times as fast as 16 (target: 2.2 or more)"),
            (cost <= 0.15, f"--deterministic costs {cost:.1%} in a batch (target: 15% or less)"),
        ]


def measure(card):
    """Print our rates beside those of transformers, and return the ones that have targets."""
    shape, batches, prompt, steps = SHAPES["llama-3-8b"], (1, 16, 64), 128, 128
    if card.toy:
        shape, batches, prompt, steps = shape | TOY | {"vocab_size": 320}, (1, 2), 3, 2
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))

        def rates(sizes, quantization=None, **options):
            config = ModelConfig(
                folder,
                tokenizer=str(card.checkpoint()),
                load_format="dummy",
                max_model_len=32 if card.toy else None,
                quantization=quantization,
            )
            with card.engine(resolve_bundle(config), sizes[-1], CacheConfig(), **options) as engine:
                rounds = 1 if card.toy else 2
                found = [_engine_rates(engine, rounds, n, prompt, steps) for n in sizes]
            del engine
            card.release()
            return found

        ours = rates(batches)
        [(_, in_4_bits)] = rates(batches[:1], "int4")
        [(_, deterministic)] = rates(batches[-1:], deterministic=True)
        with card.gpu.device:
            hf_config = transformers.AutoConfig.from_pretrained(folder)
            peer = transformers.AutoModelForCausalLM.from_config(hf_config, dtype=card.dtype).eval()
    print(f"Tokens/s, with {prompt} prompt tokens and {steps} decode steps a sequence")
    print(f"{'batch':>6}{'prefill':>12}{'decode':>12}{'transformers prefill':>24}{'decode':>12}")
    for batch, own in zip(batches, ours, strict=True):
        theirs = _peer_rates(card.gpu, peer, batch, prompt, steps)
        print(f"{batch:6}{own[0]:12.1f}{own[1]:12.1f}{theirs[0]:24.1f}{theirs[1]:12.1f}")
    # A step reads every weight but the embedding table, which is as large as the head.
    weight_bytes = sum(p.nbytes for p in peer.parameters()) - peer.lm_head.weight.nbytes
    copy_rate = _copy_bytes_per_s(card.gpu, 2**20 if card.toy else GIB)
    return Speeds(ours[0][1], in_4_bits, ours[-1][1], deterministic, weight_bytes, copy_rate)


def _engine_rates(engine, rounds, batch, prompt, steps):
    sampling, rng = TokenSampling(steps + 1, ignore_eos=True), np.random.default_rng(batch)
    for _ in range(rounds):  # the last round counts
        prompts = rng.integers(3, 300, (batch, prompt)).tolist()
        outcomes, started = {}, time.perf_counter()
        engine.submit(
            [Submission(i, TokenPrompt(tuple(ids)), sampling) for i, ids in enumerate(prompts)]
        )
        while len(outcomes) < batch:
            step_into(engine, outcomes)
        prefilled, early = time.perf_counter(), sum(len(o.token_ids) for o in outcomes.values())
        while engine.has_work:
            step_into(engine, outcomes)
        ended = time.perf_counter()
        assert all(len(outcome.token_ids) == steps + 1 for outcome in outcomes.values())
    decoded = batch * (steps + 1) - early
    return batch * prompt / (prefilled - started), decoded / (ended - prefilled)


def _peer_rates(gpu, peer, batch, prompt, steps):
    ids = torch.randint(3, 300, (batch, prompt), device=gpu.device)

    def generate(tokens):
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        peer.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths)

    generate(steps + 1)
    first_s, all_s = (_seconds(gpu, partial(generate, n)) for n in (1, steps + 1))
    return batch * prompt / first_s, batch * steps / (all_s - first_s)


def _copy_bytes_per_s(gpu, size) -> float:
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=gpu.device)
    return 2 * size / min(_seconds(gpu, partial(target.copy_, source)) for _ in range(10))


def _seconds(gpu, work) -> float:
    gpu.synchronize()
    started = time.perf_counter()
    work()
    gpu.synchronize()
    return time.perf_counter() - started
