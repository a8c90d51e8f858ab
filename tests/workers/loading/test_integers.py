"""Quantized checkpoints, against the same values as floats."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ConfigError, ModelError, StartupError
from lockstep.workers.architectures.families import describe
from lockstep.workers.loading.checkpoint import open_checkpoint
from lockstep.workers.loading.integers import IntegerModule
from lockstep.workers.loading.resolve import resolve_model
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import Driver, decoder_logits, random_tokens
from tests.support.models.hybrids import hybrid_checkpoint
from tests.support.models.quantized import CONFIGS, GPTQ, quantize_checkpoint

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


def logits_of(folder, kernels, ranks=1, **config):
    return decoder_logits(resolve_model(ModelConfig(str(folder), **config)), kernels, TOKENS, ranks)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_every_layout_is_read_exactly(family, name, tmp_path):
    packed, plain = quantize_checkpoint(tiny_checkpoint(family, **MODELS[family]), name, tmp_path)
    expected = logits_of(plain, ReferenceKernels)
    torch.testing.assert_close(logits_of(packed, ReferenceKernels), expected, atol=2e-4, rtol=0)
    split = logits_of(packed, lambda: ReferenceKernels(fixed_order=False), ranks=3)
    torch.testing.assert_close(split, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_device_unpacks_what_the_host_does(name, tmp_path):
    packed, _ = quantize_checkpoint(tiny_checkpoint("qwen2"), name, tmp_path)
    model = resolve_model(ModelConfig(str(packed)))
    arch = describe(model.hf_config)
    checkpoint, module = open_checkpoint(model.config, arch), DOWN.removeprefix("model.")
    host = IntegerModule(checkpoint, arch.integers, module, arch.hidden_size, arch.mlp_size)
    for rows in (slice(0, arch.hidden_size), slice(5, 27), slice(16, 17)):
        expected, got = host.read(rows), replace(host, device=torch.device("cpu")).read(rows)
        torch.testing.assert_close(vars(got), vars(expected), rtol=0, atol=0)
        assert all(t.is_contiguous() for t in (got.levels, got.scales, got.zeros))


@pytest.mark.parametrize(("family", "name"), CASES)
def test_native_kernels_keep_it_packed_and_its_bits_on_any_ranks(family, name, tmp_path):
    packed, plain = quantize_checkpoint(tiny_checkpoint(family, **MODELS[family]), name, tmp_path)
    logits, expected = logits_of(packed, native), logits_of(plain, native)
    # Activations are rounded to 8 bits, which now and then picks another expert.
    assert (logits - expected).abs().median() < 0.05 * expected.std()
    assert torch.equal(logits_of(packed, native, ranks=4), logits)
    held = Driver(resolve_model(ModelConfig(str(packed))), native(), length=8).decoder.weight_bytes
    assert held < 1.3 * (packed / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("family", "modules", "config"),
    [
        ("mixtral", r".*(w[123]|moe\.gate)", {}),
        ("llama", r".*layers\.0\..*_proj|lm_head", {"tie_word_embeddings": True}),
    ],
)
def test_any_matmul_may_be_quantized_or_left(family, modules, config, tmp_path):
    model = tiny_checkpoint(family, **MODELS.get(family, {}))
    packed, plain = quantize_checkpoint(model, "w4a16", tmp_path, modules)
    expected = logits_of(plain, ReferenceKernels, hf_overrides=config)
    logits = logits_of(packed, native, ranks=2, hf_overrides=config)
    assert (logits - expected).abs().median() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("modules", "fault"),
    [
        (".*embed_tokens", "embed_tokens is quantized, which an embedding may not be"),
        (r".*experts\.[013]\.w[123]", r"experts\.2\.w1 is not quantized"),
        (r".*experts\.[013]\.w2", r"experts\.2\.w2 is not quantized"),
    ],
)
def test_what_the_kernels_cannot_hold_as_integers_is_refused(modules, fault, tmp_path):
    model = tiny_checkpoint("mixtral", **MODELS["mixtral"])
    with pytest.raises(ModelError, match=fault):
        logits_of(quantize_checkpoint(model, "w8a8", tmp_path, modules)[0], ReferenceKernels)


@pytest.mark.parametrize(
    ("name", "filename", "settings", "weights"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32}, "model"),
        ("gptq4", "quantize_config.json", {"bits": 4, "group_size": 128}, "gptq_model-4bit-128g"),
    ],
)
def test_early_checkpoints_keep_their_settings_apart(name, filename, settings, weights, tmp_path):
    packed, plain = quantize_checkpoint(tiny_checkpoint(), name, tmp_path)
    expected = logits_of(packed, native)
    shutil.copy(plain / "config.json", packed)
    (packed / filename).write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=r"q_proj is quantized, .* --quantization awq or gptq"):
        logits_of(packed, native)
    (packed / "model.safetensors").rename(packed / f"{weights}.safetensors")
    assert torch.equal(logits_of(packed, native, quantization=name.rstrip("4")), expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_as_qwen3_5_is_published(bits, tmp_path, monkeypatch):
    """Only its routed experts are quantized, and it does not name the layout of its zeros."""
    rules = {"lm_head": {}, "model.language_model.embed_tokens": {}, "+:.*experts": {"bits": bits}}
    rules |= {f"-:.*{name}.*": {} for name in ("attn", "shared_expert", "mtp", "visual")}
    published = GPTQ | {"bits": bits, "sym": True, "dynamic": rules}
    monkeypatch.setitem(CONFIGS, "stored", published | {"checkpoint_format": "gptq_v2"})
    model, experts = hybrid_checkpoint("qwen3.5-moe"), r".*\.experts\.\d+\.\w+"
    packed, plain = quantize_checkpoint(model, "stored", tmp_path, experts)
    assert any(name.endswith(".qzeros") for name in load_file(packed / "model.safetensors"))
    logits = logits_of(packed, ReferenceKernels, hf_overrides={"quantization_config": published})
    torch.testing.assert_close(logits, logits_of(plain, ReferenceKernels), atol=2e-4, rtol=0)


def test_compressed_tensors_may_use_its_first_key():
    plain = json.loads((tiny_checkpoint() / "config.json").read_text())
    first, now = (
        describe(plain | {key: CONFIGS["w8a8"]})
        for key in ("compression_config", "quantization_config")
    )
    assert first == now != describe(plain)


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
        ("gptq4-act-order", f"{DOWN}.g_idx", None, "g_idx is missing"),
        ("w8a16-act-order", f"{DOWN}.weight_g_idx", None, "weight_g_idx is missing"),
        ("w4a16-asymmetric", f"{DOWN}.weight_zero_point", None, "weight_zero_point is missing"),
        ("w4a16", f"{DOWN}.weight_scale", None, "weight_scale is missing"),
        ("gptq8-act-order", f"{DOWN}.qzeros", torch.zeros_like, "only the zero point 1,"),
        ("gptq8-act-order", f"{DOWN}.qzeros", lambda t: t - 0x01010101, "checkpoint_format"),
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
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "dynamic: .*down_proj=.*one scheme"),
        (GPTQ | {"dynamic": {"lm_head": {"sym": True}}}, "dynamic: lm_head=.*one scheme"),
        (GPTQ | {"dynamic": ["-:lm_head"]}, "dynamic=.*must be an object"),
        (CONFIGS["awq"] | {"bits": 8}, "bits=8"),
        (CONFIGS["awq"] | {"version": "gemv"}, "version='gemv'"),
        (CONFIGS["w8a8"] | {"format": "float-quantized"}, "format='float-quantized'"),
        (CONFIGS["w8a8"] | {"transform_config": {"config_groups": {}}}, "transform_config"),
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
