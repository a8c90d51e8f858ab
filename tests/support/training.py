"""What the tests of training share."""

import torch
from safetensors.torch import load_file

from lockstep import LLM, SamplingParams

PROMPT = "The future of AI is in the hands of the people. " * 3
PARAMS = SamplingParams(max_tokens=6, seed=1, logprobs=2, ignore_eos=True)


def bits_of(output):
    return output.outputs[0].token_ids, output.outputs[0].logprobs


def ask(llm, **options):
    return llm.generate(PROMPT, PARAMS, use_tqdm=False, **options)[0]


def fresh(folder, **options):
    """The reply of a model that has just been loaded from this folder."""
    with LLM(folder, device="cpu", num_threads=1, **options) as llm:
        return ask(llm)


def tensors_of(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def bad_updates(tensors):
    """Each has good tensors before its bad one, and comes with the words that refuse it."""
    name = "model.layers.1.mlp.down_proj.weight"
    good, matrix = [pair for pair in tensors.items() if pair[0] != name], tensors[name]
    cases = [
        ((name, matrix[:, 1:]), f"{name} has shape"),
        ((name, matrix.clone().fill_diagonal_(torch.nan)), f"{name} holds NaN"),
        ((name, matrix.int()), f"{name} has the unsupported type"),
        ((name, matrix.to(torch.complex64)), f"{name} has the unsupported type"),
        (("model.layers.9.weight", matrix), "layers.9.weight has no place"),
        (good[0], f"{good[0][0]} was sent twice"),
        (name, "pairs"),
        # Only a step shows this one, so the old weights have to be loaded again.
        ((name, matrix * 3e37), "did not start: .*same logit"),
    ]
    return [([*good, bad], words) for bad, words in cases]
