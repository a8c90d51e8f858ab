"""Encoders' kernels against the reference, and whole encoders through the engine's graphs."""

from typing import get_args

import numpy as np
import pytest
import torch

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.reference import ReferenceKernels
from lockstep.kernels.spans import PoolMode
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Pooling, Submission
from tests.support.cpu.steps import loaded_step, nans, randn
from tests.support.cuda.interpreted_gpu import InterpretedGpu, as_the_card
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.marks import slow
from tests.support.models.poolers import random_pooler
from tests.support.models.spans import LAYERS


def both():
    return CudaKernels(InterpretedGpu(), torch.float32, deterministic=True), ReferenceKernels()


def whole(kernels, counts, **inputs):
    return loaded_step(kernels, [(0, count, [0]) for count in counts], **inputs)


def attended(kernels, counts, qkv, spans):
    out = nans(len(qkv), spans.attention.heads * spans.attention.head_dim)
    kernels.attend_spans(whole(kernels, counts), qkv, spans, out)
    return out


@pytest.mark.usefixtures("trusted_kernels")
@pytest.mark.parametrize("name", ["biased", "by row", *map(slow, ["windowed", "grouped", "wide"])])
def test_attention_gives_the_references_values(name):
    qkv = randn(45, LAYERS[name].attention.qkv_width)
    ours, theirs = (attended(kernels, [3, 41, 1], qkv, LAYERS[name]) for kernels in both())
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("trusted_kernels")
def test_a_span_has_the_same_bits_alone_and_beside_nans():
    (kernels, reference), spans = both(), LAYERS["windowed"]
    own = randn(20, spans.attention.qkv_width)
    crowded = torch.cat([nans(3, own.shape[1]), own, nans(2, own.shape[1])])
    alone = attended(kernels, [20], own, spans)
    assert torch.equal(attended(kernels, [3, 20, 2], crowded, spans)[3:-2], alone)
    torch.testing.assert_close(alone, attended(reference, [20], own, spans), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", get_args(PoolMode))
def test_pools_give_the_references_values(mode):
    x, results = randn(28, 19), []
    for kernels in both():
        results.append(nans(3, 19))
        kernels.pool_rows(whole(kernels, [1, 20, 7], logit_rows=[0, 3, 21]), x, mode, results[-1])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("family", "head"),
    [("bert", "ForSequenceClassification"), slow("modernbert", ""), slow("mpnet", "")],
)
def test_an_encoder_gives_the_references_values_from_graphs(family, head, request, trusted_graphs):
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("trusted_kernels")
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 12}
    folder, _ = random_pooler(family, head, **shape)
    requests = [
        Submission(0, TokenPrompt(tuple(range(5, 15))), Pooling(second_text=4)),
        Submission(1, TokenPrompt((9, 8)), Pooling()),
    ]
    options, gpu = {"max_num_seqs": 2, "max_num_batched_tokens": 4}, InterpretedGpu()
    with as_the_card(gpu), started_engine(folder, device="cuda", **options) as engine:
        outcomes = run(engine, requests)
    with started_engine(folder, kernel_backend="reference") as engine:
        expected = run(engine, requests)
    assert gpu.replays
    for pair in zip(outcomes, expected, strict=True):
        np.testing.assert_allclose(*(np.frombuffer(o.pooled, "<f4") for o in pair), atol=1e-3)
