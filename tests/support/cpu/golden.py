"""Hashes of what the CPU computes, which are the same on every host.

    python -m tests.support.cpu.golden

records those that golden.json lacks. It changes none unless ARITHMETIC_VERSION has risen.
`scripts/pin-surface arithmetic` then pins them, so that recording afresh cannot hide a change.
"""

import hashlib
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lockstep import LLM, SamplingParams
from lockstep.kernels.arithmetic import ARITHMETIC_VERSION
from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.inputs import LogitEdits, RowStatus, StepLimits, TokenMasks
from lockstep.protos.config import LoraConfig, ModelConfig
from lockstep.workers.architectures.rope import read_rope
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.loading.adapters import find_adapter
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.models.blocks.rope_tables import rope_tables
from lockstep.workers.models.decoder import load_decoder
from tests.support.cpu.golden_models import (
    CASES,
    LENGTH,
    VOCAB_SIZE,
    draws,
    write_model,
    write_tokenizer,
)
from tests.support.cpu.steps import floats, ints, sampling_inputs, step_inputs
from tests.support.models.decoding import in_one_slot

PATH = Path(__file__).parents[2] / "kernels/cpu/golden.json"


def recorded():
    """The hashes of this version of the arithmetic, by name."""
    return json.loads(PATH.read_text()).get(str(ARITHMETIC_VERSION), {})


def _digest(*arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def model_hashes(name, folder, threads=1, page_size=16, chunk=LENGTH - 2, exchange=None):
    """Of a case's logits at every position, and of samples from them. `folder` has its files."""
    case, kernels = CASES[name], CpuKernels(threads)
    lora = LoraConfig() if case.adapted else None
    model = resolve_model(ModelConfig(str(folder), max_model_len=LENGTH, lora=lora, **case.options))
    pages = range(-(-LENGTH // page_size))[::-1]
    step = kernels.new_step(StepLimits(chunk, 1, chunk, len(pages), page_size))
    decoder = load_decoder(model, kernels, step, exchange)
    if case.adapted:
        decoder.load_adapter(0, find_adapter(str(folder / "adapter"), model).adapter)
    caches = decoder.new_caches(len(pages), case.kv_dtype, state_slots=1)
    forward = kernels.record(step, lambda: decoder.forward(caches))
    tokens, logits = draws("tokens", (LENGTH,), VOCAB_SIZE), torch.empty(LENGTH, VOCAB_SIZE)
    starts = sorted({*range(0, LENGTH, chunk), LENGTH - 1})
    for first, end in zip(starts, [*starts[1:], LENGTH], strict=True):
        slots = ints([0]) if case.adapted else None
        inputs = step_inputs([(first, end, pages)], tokens[first:end], range(end - first), slots)
        step.load(replace(inputs, **in_one_slot(first, end - first)))
        forward()
        logits[first:end] = decoder.logits[: end - first]
    samples = kernels.sample(logits, _every_kind_of_sampling())
    assert (samples.status == RowStatus.OK).all() and len(set(samples.token_ids)) > 10
    picked = samples.token_ids, samples.logprobs, samples.ranks
    return {
        "logits": _digest(logits.numpy()),
        "samples": _digest(*picked, samples.top_ids, samples.top_logprobs),
    }


def _every_kind_of_sampling():
    def chosen(name, *choices):
        return np.array(choices)[draws(name, (LENGTH,), len(choices))]

    edits = LogitEdits(
        starts=ints(range(LENGTH + 1)),
        token_ids=ints(draws("edited", (LENGTH,), VOCAB_SIZE)),
        bias=floats(chosen("bias", 0, 4.1, -np.inf)),
        repetition=floats(chosen("repetition", 1, 1.3)),
        penalty=floats(chosen("penalty", 0, 0.7)),
    )
    allowed = ints(draws("allowed", (1, -(-VOCAB_SIZE // 32)), 2**31))
    return sampling_inputs(
        LENGTH,
        edits,
        TokenMasks(ints(chosen("masked", -1, -1, 0)), allowed),
        temperature=chosen("temperature", 0, 0.3, 1, 1.7),
        top_k=chosen("top_k", 0, 0, 2, 40),
        top_p=chosen("top_p", 1, 0.95, 0.5),
        min_p=chosen("min_p", 0, 0, 0.05),
        uniform=draws("uniform", (LENGTH,), 2**32) / 2**32,
        num_logprobs=chosen("num_logprobs", -1, 0, 5),
    )


def long_rope_hashes():
    """Of Llama 3's tables, out to angles that no small model reaches."""
    rope = read_rope(Settings({"rope_theta": 5e5}), 16)
    tables = rope_tables(rope, 2**17, torch.device("cpu"))
    return {"tables": _digest(tables.cos.numpy(), tables.sin.numpy())}


def reply_hashes(folder):
    """Of whole replies, which add the engine's penalties, seeds, drafts, lists and beams."""
    write_model(CASES["llama float32"], folder)
    write_tokenizer(folder)
    asks = [
        {"top_p": 0.9, "n": 2, "prompt_logprobs": 1},
        {"presence_penalty": 0.3, "frequency_penalty": 0.1, "repetition_penalty": 1.3},
        {"allowed_token_ids": [5, 6, 7], "logit_bias": {7: 0.4}, "best_of": 3},
        {"logprob_token_ids": [200, 3]},
        {"temperature": 0, "use_beam_search": True, "n": 3, "length_penalty": 0.7},
    ]
    params = [SamplingParams(max_tokens=12, seed=1, logprobs=1, **ask) for ask in asks]
    options = {"device": "cpu", "max_model_len": LENGTH, "speculative_config": {"method": "ngram"}}
    with LLM(str(folder), **options) as llm:
        replies = llm.generate([[5, 6, 7, 5, 6, 7, 5]] * len(asks), params, use_tqdm=False)
    numbers = []
    for reply in replies:
        positions = list(filter(None, reply.prompt_logprobs or ()))
        for choice in reply.outputs:
            numbers += [*choice.token_ids, choice.cumulative_logprob]
            positions += choice.logprobs
        numbers += [x for top in positions for t in sorted(top) for x in (t, top[t].logprob)]
    return {"replies": _digest(np.array(numbers, np.float64))}


def _record():
    found = {"long rope": long_rope_hashes()}
    with tempfile.TemporaryDirectory() as scratch:
        found["engine"] = reply_hashes(Path(scratch))
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_model(case, Path(scratch))
            found[name] = model_hashes(name, Path(scratch))
    known = recorded()
    if changed := [name for name in found if known.get(name, found[name]) != found[name]]:
        sys.exit(f"These have changed, so raise ARITHMETIC_VERSION first: {', '.join(changed)}")
    lines = (f"{json.dumps(name)}: {json.dumps(h)}" for name, h in (known | found).items())
    PATH.write_text(f'{{"{ARITHMETIC_VERSION}": {{\n  ' + ",\n  ".join(lines) + "\n}}\n")


if __name__ == "__main__":
    _record()
