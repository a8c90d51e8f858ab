"""Quantized checkpoints, against the same values as floats."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ConfigError, ModelError, StartupError
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.models.families import describe
from tests.support.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.decoding import Driver, decoder_logits, random_tokens
from tests.support.quantized import CONFIGS, GPTQ, quantize_checkpoint

TOKENS = random_tokens(24, VOCAB_SIZE)
MODELS = {"qwen2": {}, "phi3": {}, "mixtral": {"sliding_window": 20, "num_local_experts": 4}}
CASES = [
    *(("qwen2", name) for name in CONFIGS),
    ("phi3", "awq"),
    ("mixtral", "awq"),
    ("mixtral", "gptq4-act-order"),
]
DOWN, K = "model.layers.1.mlp.down_proj", "model.layers.1.self_attn.k_proj"


def native():
    return CpuKernels(1)


def logits_of(folder, kernels, ranks=1):
    return decoder_logits(resolve_model(ModelConfig(str(folder))), kernels, TOKENS, ranks)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_every_layout_is_read_exactly(family, name, tmp_path):
    packed, plain = quantize_checkpoint(tiny_checkpoint(family, **MODELS[family]), name, tmp_path)
    expected = logits_of(plain, ReferenceKernels)
    torch.testing.assert_close(logits_of(packed, ReferenceKernels), expected, atol=2e-4, rtol=0)
    split = logits_of(packed, lambda: ReferenceKernels(fixed_order=False), ranks=3)
    torch.testing.assert_close(split, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_native_kernels_keep_it_packed_and_its_bits_on_any_ranks(family, name, tmp_path):
    packed, plain = quantize_checkpoint(tiny_checkpoint(family, **MODELS[family]), name, tmp_path)
    logits, expected = logits_of(packed, native), logits_of(plain, native)
    # Activations are rounded to 8 bits, which now and then picks another expert.
    assert (logits - expected).abs().median() < 0.05 * expected.std()
    assert torch.equal(logits_of(packed, native, ranks=4), logits)
    held = Driver(resolve_model(ModelConfig(str(packed))), native(), length=8).decoder.weight_bytes
    assert held < 1.3 * (packed / "model.safetensors").stat().st_size


def spoil(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("name", "tensor", "change", "fault"),
    [
        ("awq", f"{DOWN}.scales", lambda t: spoil(t, torch.nan), "scales holds NaN"),
        ("gptq4", f"{DOWN}.scales", lambda t: spoil(t, torch.inf), "scales holds NaN or infinity"),
        ("w8a8", f"{DOWN}.weight_scale", lambda t: spoil(t, torch.nan), "weight_scale holds NaN"),
        ("awq", f"{DOWN}.scales", torch.zeros_like, "down_proj has scales that are all zero"),
        ("awq", f"{DOWN}.qzeros", None, "qzeros is missing"),
        ("awq", f"{K}.qweight", None, "k_proj.qweight is missing"),
        ("awq", f"{DOWN}.qweight", lambda t: t[1:], "qweight has shape"),
        ("awq", f"{DOWN}.qweight", lambda t: t.float(), "qweight has the unsupported type"),
        ("gptq4", f"{DOWN}.g_idx", lambda t: spoil(t, 99), "g_idx does not put 128 inputs"),
        ("gptq4-act-order", f"{K}.g_idx", lambda t: t.flip(0), "k_proj has a g_idx unlike"),
        ("gptq4", f"{DOWN}.bias", torch.ones_like, "bias is not zero"),
    ],
)
def test_a_broken_tensor_is_named(name, tensor, change, fault, tmp_path):
    packed, _ = quantize_checkpoint(tiny_checkpoint(), name, tmp_path)
    tensors = load_file(packed / "model.safetensors")
    stored = tensors.pop(tensor)
    save_file(tensors | ({tensor: change(stored)} if change else {}), packed / "model.safetensors")
    with pytest.raises(ModelError, match=rf"layers\.1\..*{fault}"):
        logits_of(packed, ReferenceKernels)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPTQ | {"bits": 3}, "bits=3"),
        (GPTQ | {"group_size": 16}, "group_size=16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"dynamic": {"-:.*down_proj": {}}}, "dynamic"),
        (CONFIGS["awq"] | {"bits": 8}, "bits=8"),
        (CONFIGS["awq"] | {"version": "gemv"}, "version='gemv'"),
        (CONFIGS["w8a8"] | {"format": "float-quantized"}, "format='float-quantized'"),
        (CONFIGS["w8a8"] | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (CONFIGS["w8a8"] | {"config_groups": {}}, "config_groups"),
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
    ],
)
def test_other_schemes_are_refused_by_name(config, named):
    plain = json.loads((tiny_checkpoint() / "config.json").read_text())
    with pytest.raises(ModelError, match=named):
        describe(plain | {"quantization_config": config})


def test_the_quantization_option_must_agree_with_the_checkpoint(tmp_path):
    packed, _ = quantize_checkpoint(tiny_checkpoint(), "awq", tmp_path)
    for agreeing in ("awq", "awq_marlin"):
        assert resolve_model(ModelConfig(str(packed), quantization=agreeing)).quantization is None
    for other in ({"quantization": "gptq"}, {"quantization": "int8"}, {"load_format": "dummy"}):
        with pytest.raises(ConfigError, match="awq"):
            resolve_model(ModelConfig(str(packed), **other))


def test_a_back_end_without_the_kernels_is_refused(tmp_path):
    class Plain(ReferenceKernels):
        pack_integers = None

    with pytest.raises(StartupError, match="quantized with awq cannot run on this back end"):
        logits_of(quantize_checkpoint(tiny_checkpoint(), "awq", tmp_path)[0], Plain)
