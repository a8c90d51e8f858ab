import gc
import logging
import shutil
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.protos.config import CacheConfig, DeviceConfig, SpeculativeConfig
from lockstep.protos.errors import StartupError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.rank.backends import kv_dtype_of
from lockstep.workers.rank.memory import cache_sizes
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import tiny_checkpoint

GOOD = Submission(0, TokenPrompt(tuple(range(3, 40))), TokenSampling(30, ignore_eos=True))


def untied_gpt2():
    return tiny_checkpoint("gpt2", tie_word_embeddings=False)


def overflowing_on(folder, token):
    """A model whose weights are finite, but whose layer norms give NaN from `token` on."""
    shutil.copytree(untied_gpt2(), folder)
    weights = load_file(folder / "model.safetensors")
    weights["transformer.wte.weight"][token] = 3e38
    save_file(weights, folder / "model.safetensors")
    return folder


def test_a_model_that_gives_nan_does_not_start(tmp_path):
    model = overflowing_on(tmp_path / "model", slice(None))
    with pytest.raises(StartupError, match="not finite"), started_engine(model):
        pass


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("layer", [0, 1])
def test_the_layer_that_overflows_is_named(layer, ranks, stages, tmp_path):
    model = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights[f"model.layers.{layer}.mlp.down_proj.weight"][-1] = 3e38
    weights["model.embed_tokens.weight"][[0, -1]] = 0  # untrained, as in published models
    save_file(weights, model / "model.safetensors")
    named = pytest.raises(StartupError, match=f"first in the MLP of layer {layer}")
    with named, started_engine(model, ranks, stages=stages):
        pass


@pytest.mark.parametrize("module", ["model.embed_tokens", "model.norm", "lm_head"])
def test_a_model_that_would_write_blanks_does_not_start(module, tmp_path):
    model = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights[f"{module}.weight"].zero_()
    save_file(weights, model / "model.safetensors")
    with pytest.raises(StartupError, match="the same logit"), started_engine(model):
        pass


def test_nan_in_one_sequence_reaches_neither_its_batch_nor_the_next_user_of_its_pages(tmp_path):
    with started_engine(untied_gpt2()) as engine:
        (expected,) = run(engine, [GOOD])
    token = max(set(range(300)) - {*GOOD.prompt.ids, *expected.token_ids})
    bad = Submission(1, TokenPrompt((token,) * 70), TokenSampling(5))
    model = overflowing_on(tmp_path / "model", token)
    with started_engine(model, num_gpu_blocks_override=8, enable_prefix_caching=False) as engine:
        failed, beside = run(engine, [bad, GOOD])
        assert "not finite" in str(failed.error)
        assert [beside] == run(engine, [GOOD]) == [expected]


def test_ranks_agree_on_the_smallest_pool_and_it_is_logged(monkeypatch, caplog):
    leader = threading.current_thread()
    monkeypatch.setattr(
        cache_sizes,
        "count_host_pages",
        lambda *_: 90 if threading.current_thread() is leader else 64,
    )
    with caplog.at_level(logging.INFO, "lockstep"), started_engine(tiny_checkpoint(), 2) as engine:
        assert (engine.capacity.num_pages, engine.capacity.max_sequence_tokens) == (64, 1024)
    assert "64 pages of 16 tokens in float32" in caplog.text and "0.5 sequences" in caplog.text


def test_the_reference_kernels_give_the_same_greedy_tokens():
    with started_engine(tiny_checkpoint()) as engine:
        expected = run(engine, [GOOD])
    with started_engine(tiny_checkpoint(), kernel_backend="reference") as engine:
        assert run(engine, [GOOD]) == expected


@pytest.mark.parametrize(
    "option", [{"deterministic": True}, {"cpu_offload_gb": 1.0}, {"attention_backend": "torch"}]
)
def test_the_reference_kernels_refuse_what_they_would_ignore(option):
    refused = pytest.raises(StartupError, match=next(iter(option)))
    with refused, started_engine(tiny_checkpoint(), kernel_backend="reference", **option):
        pass


def test_a_draft_model_that_is_too_large_to_help_is_warned_of(caplog):
    speculative = SpeculativeConfig("draft_model", str(tiny_checkpoint()))
    with started_engine(tiny_checkpoint(), speculative=speculative) as engine:
        run(engine, [GOOD])
        assert engine.load.draft_tokens == 0 and "100% of the served model" in caplog.text


def test_closing_lets_go_of_the_model():
    with started_engine(tiny_checkpoint()) as engine:
        decoder = weakref.ref(engine._executor.runner._decoder)
    gc.collect()
    assert decoder() is None


@pytest.mark.parametrize(
    ("asked", "device", "model", "expected"),
    [
        ("auto", "cpu", "bfloat16", torch.float16),
        ("auto", "cpu", "float32", torch.float32),
        ("auto", "cuda", "bfloat16", torch.bfloat16),
        ("float32", "cpu", "float16", torch.float32),
    ],
)
def test_the_type_of_the_cache(asked, device, model, expected):
    assert kv_dtype_of(CacheConfig(kv_cache_dtype=asked), DeviceConfig(device), model) == expected
