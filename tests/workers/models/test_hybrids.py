"""Whole models with recurrent layers. test_families.py compares them with `transformers` too."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import LoraConfig, ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.families import describe
from lockstep.workers.loading.adapters import find_adapter
from lockstep.workers.loading.resolve import resolve_bundle, resolve_model
from tests.support.engine.exchange import run_ranks
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import VOCAB_SIZE
from tests.support.models.decoding import (
    Driver,
    decoder_logits,
    load_oracle,
    oracle_logits,
    random_tokens,
)
from tests.support.models.hybrids import HYBRIDS, hybrid_checkpoint
from tests.support.models.minifloats import minifloat_checkpoint
from tests.support.models.quantized import quantize_checkpoint
from tests.workers.architectures.test_families import read_config, with_config
from tests.workers.engine.test_same_tokens import each_alone, make_submissions

TOKENS = random_tokens(24, VOCAB_SIZE)
# Between them these have each rule, and each way to store the projections.
UNLIKE = ["qwen3.5", "qwen3-next", "nemotron-h-one-group-latent-biased"]
PACKED = r".*\.(in_proj|in_proj_qkvz?|in_proj_z|out_proj)"


def resolved(folder, **config):
    return resolve_model(ModelConfig(str(folder), max_model_len=len(TOKENS), **config))


def logits_of(folder, ranks=1, kernels=lambda: CpuKernels(1), **config):
    return decoder_logits(resolved(folder, **config), kernels, TOKENS, ranks)


def with_decays(name, copy, log_rates, step_biases):
    """Each layer's heads are spread over these two ranges."""
    weights = shutil.copytree(hybrid_checkpoint(name), copy / "model") / "model.safetensors"
    tensors, ranges = load_file(weights), {"A_log": log_rates, "dt_bias": step_biases}
    for key, tensor in tensors.items():
        if ends := ranges.get(key.rpartition(".")[2]):
            tensor.copy_(torch.linspace(*ends, len(tensor)))
    save_file(tensors, weights, {"format": "pt"})
    return weights.parent


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "nemotron-h"])
def test_heads_that_remember_for_hundreds_of_tokens_match_transformers(name, tmp_path):
    """Trained heads do. As `transformers` initializes a delta net, most forget within a token."""
    folder, tokens = with_decays(name, tmp_path, (-5, -1), (-3, -1)), random_tokens(200, VOCAB_SIZE)
    model = resolve_model(ModelConfig(str(folder), max_model_len=len(tokens)))
    logits = decoder_logits(model, lambda: CpuKernels(1), tokens)
    expected = oracle_logits(load_oracle(folder), tokens)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
@pytest.mark.parametrize("decays", [((0, 2.5), (1, 1)), ((-12, 6), (25, -25))])
@torch.inference_mode()
def test_large_decays_and_steps_match_the_token_by_token_form(name, decays, tmp_path):
    folder = with_decays(name, tmp_path, *decays)
    oracle, cache, expected = load_oracle(folder), None, []
    for token in TOKENS:
        result = oracle(torch.tensor([[token]]), cache=cache, use_cache=True)
        cache = result.cache
        expected.append(result.logits[0, 0])
    torch.testing.assert_close(logits_of(folder), torch.stack(expected), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, {}) for name in HYBRIDS),
        ("qwen3.5", {"quantization": "int4"}),
        ("qwen3-next", {"load_format": "dummy"}),
        ("nemotron-h-moe", {"load_format": "dummy", "quantization": "int8"}),
    ],
)
def test_decoding_on_one_rank_has_the_bits_of_a_prompt_on_several(name, config):
    folder = hybrid_checkpoint(name)
    driver = Driver(resolved(folder, **config), CpuKernels(2), length=len(TOKENS))
    singly = torch.cat([driver.feed([token]) for token in TOKENS])
    assert singly.isfinite().all() and singly.std() > 0.1
    for ranks in (3, 5):  # Five outnumber the groups.
        assert torch.equal(logits_of(folder, ranks, **config), singly), f"{ranks} ranks"


@pytest.mark.parametrize("name", UNLIKE)
def test_ranks_that_sum_their_shares_give_the_same_values(name):
    folder = hybrid_checkpoint(name)
    summed = logits_of(folder, 4, lambda: ReferenceKernels(fixed_order=False))
    torch.testing.assert_close(summed, logits_of(folder), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "ranks", "stages"), [("nemotron-h-moe", 1, 5), ("qwen3-next", 2, 2)]
)
def test_a_pipeline_keeps_the_bits_whatever_its_stages_hold(name, ranks, stages):
    """In five stages, the last of Nemotron-H has no mixer, and only one has pages."""
    folder, submissions = hybrid_checkpoint(name), make_submissions(count=5, longest_prompt=50)
    with started_engine(folder, ranks, stages=stages, max_num_batched_tokens=23) as engine:
        assert run(engine, submissions) == each_alone(folder, submissions)


@pytest.mark.parametrize("name", UNLIKE)
def test_an_adapter_matches_peft_on_one_rank_and_four(name, tmp_path):
    folder = hybrid_checkpoint(name)
    targets = r".*\.(in_proj\w*|linear_attn\.out_proj|[qo]_proj)"
    theirs, model = (
        make_adapter(folder, tmp_path, target_modules=targets),
        resolved(folder, lora=LoraConfig()),
    )

    def work(exchange):
        driver = Driver(model, CpuKernels(1), exchange, length=len(TOKENS))
        driver.decoder.load_adapter(0, find_adapter(str(tmp_path), model).adapter)
        return driver.feed(TOKENS, logit_rows=[3, 23], adapter_slot=0)

    alone = work(None)
    torch.testing.assert_close(alone, oracle_logits(theirs, TOKENS)[[3, 23]], atol=1e-3, rtol=0)
    assert torch.equal(run_ranks(4, work)[0], alone)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("qwen3.5", partial(quantize_checkpoint, name="awq", modules=PACKED)),
        ("qwen3-next", partial(minifloat_checkpoint, layouts={PACKED: "fp8-block"})),
        ("nemotron-h", partial(minifloat_checkpoint, layouts={PACKED: "modelopt-nvfp4"})),
    ],
)
def test_a_quantized_checkpoint_that_keeps_its_gates_as_floats_runs(name, pack, tmp_path):
    wide = {"mamba_head_dim": 32} if "nemotron" in name else {"linear_value_head_dim": 32}
    packed, plain = pack(hybrid_checkpoint(name, **wide), root=tmp_path)
    assert (
        load_file(packed / "model.safetensors").keys()
        - load_file(plain / "model.safetensors").keys()
    )
    logits = logits_of(packed, 2, ReferenceKernels)
    torch.testing.assert_close(logits, logits_of(plain), atol=1e-3, rtol=0)
    assert torch.equal(logits_of(packed, 3), logits_of(packed))


def test_slot_bytes_add_up_to_the_states_and_ranks_divide_them():
    def work(exchange):
        model = resolved(hybrid_checkpoint("qwen3.5"))
        decoder = Driver(model, ReferenceKernels(), exchange, length=8).decoder
        *states, pages = decoder.new_caches(2, torch.float16, state_slots=5)
        held_bytes = sum(layer.tails.nbytes + layer.matrices.nbytes for layer in states)
        assert held_bytes == 5 * decoder.state_slot_bytes
        assert pages.keys.nbytes == decoder.kv_page_bytes(torch.float16)
        return held_bytes

    assert run_ranks(3, work) == [work(None) // 3] * 3


@pytest.mark.parametrize(
    ("name", "model_type"), [("qwen3.5", "qwen3_5"), ("qwen3.5-moe", "qwen3_5_moe")]
)
def test_qwen3_5_runs_its_text_model_as_the_multimodal_class_does(name, model_type, tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = hybrid_checkpoint(name)
    rope = {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    inner = read_config(text)
    inner["rope_parameters"] |= rope
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = AutoConfig.for_model(model_type, text_config=inner, vision_config=vision)
    whole, source = AutoModelForImageTextToText.from_config(config).eval(), load_oracle(text)
    whole.model.language_model.load_state_dict(source.model.state_dict())
    whole.lm_head.load_state_dict(source.lm_head.state_dict())
    # The published checkpoints hold these names, with the experts stacked, and a head for drafts.
    weights = with_config(text, tmp_path, config.to_dict()) / "model.safetensors"
    save_file(whole.state_dict() | {"mtp.fc.weight": torch.ones(2)}, weights)
    assert any(key.startswith("model.visual.") for key in load_file(weights))
    logits = logits_of(tmp_path)
    torch.testing.assert_close(logits, oracle_logits(whole, TOKENS), atol=1e-3, rtol=0)
    assert torch.equal(logits, logits_of(text))


def test_nemotron_reads_the_older_spelling_of_its_config(tmp_path):
    folder = hybrid_checkpoint("nemotron-h")
    config = read_config(folder)
    older = {"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv"}
    old = {
        older.get(key, key): value for key, value in config.items() if key != "layers_block_type"
    }
    old |= {"hybrid_override_pattern": "M-M*-", "time_step_limit": [0.0, math.inf]}
    assert describe(old) == describe(config) and "Infinity]" in json.dumps(old)
    assert resolve_bundle(ModelConfig(str(with_config(folder, tmp_path, old)))).version
    kinds = ["mamba", "mlp", "mamba", "attention", "mlp"]
    assert describe(config | {"layers_block_type": kinds}) == describe(config)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3.5", {"linear_num_key_heads": 4}),
        ("qwen3.5", {"linear_conv_kernel_dim": 17}),
        ("qwen3.5", {"linear_key_head_dim": 10**9}),
        ("qwen3.5", {"layer_types": ["linear_attention"]}),
        ("qwen3.5", {"layer_types": ["sliding_attention"] * 4}),
        ("qwen3.5", {"layer_types": [[]] * 4}),
        ("qwen3.5", {"attn_output_gate": False}),
        ("qwen3.5", {"hidden_act": "gelu"}),
        ("qwen3.5", {"output_gate_type": "sigmoid"}),
        ("nemotron-h", {"n_groups": 2}),
        ("nemotron-h", {"time_step_limit": [1, 0]}),
        ("nemotron-h", {"time_step_limit": "none"}),
        ("nemotron-h", {"layers_block_type": []}),
        ("nemotron-h", {"hybrid_override_pattern": "MX", "layers_block_type": None}),
        ("nemotron-h", {"sliding_window": 64}),
        ("nemotron-h", {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
    ],
)
def test_an_unsupported_config_is_refused_by_name(name, change):
    with pytest.raises(ModelError, match=f"{next(iter(change))}="):
        describe(read_config(hybrid_checkpoint(name)) | change)
