"""Checkpoints in FP8 and FP4, against the same values as floats."""

import itertools
import json
import logging
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.minifloats import unpacked
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import LoraConfig, ModelConfig
from lockstep.protos.errors import ConfigError, ModelError, StartupError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.projections import Piece, Projection
from lockstep.workers.loading.adapters import find_adapter
from lockstep.workers.loading.checkpoint import open_checkpoint
from lockstep.workers.loading.minifloats import find_minifloats
from lockstep.workers.loading.resolve import resolve_bundle, resolve_model
from lockstep.workers.models.blocks.packer import Packer
from tests.support.engine.groups import bundle_of, started_engine
from tests.support.engine.runs import run
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import Driver, decoder_logits, random_tokens
from tests.support.models.hybrids import hybrid_checkpoint
from tests.support.models.minifloats import (
    E2M1,
    E4M3,
    LAYOUTS,
    Layout,
    compressed,
    float_group,
    minifloat_checkpoint,
    modelopt,
    stored_module,
)
from tests.support.models.quantized import CONFIGS, quantize_checkpoint
from tests.support.models.shapes import DEEPSEEK

TOKENS = random_tokens(24, VOCAB_SIZE)
MODELS = {"qwen2": {}, "phi3": {}, "mixtral": {"sliding_window": 20, "num_local_experts": 4}}
CASES = [
    *(("qwen2", name) for name in LAYOUTS),
    ("phi3", "fp8-block"),
    ("mixtral", "fp8-block"),
    ("mixtral", "modelopt-nvfp4"),
]
DOWN = "model.layers.1.mlp.down_proj"


def native():
    return CpuKernels(1)


def summing():
    """Its ranks divide a matrix by its inputs, as GPUs do."""
    return ReferenceKernels(fixed_order=False)


def logits_of(folder, kernels, ranks=1, **config):
    return decoder_logits(resolve_model(ModelConfig(str(folder), **config)), kernels, TOKENS, ranks)


def bytes_held(folder, **config):
    model = resolve_model(ModelConfig(str(folder), **config))
    return Driver(model, native(), length=8).decoder.weight_bytes


def opened(folder):
    model = resolve_model(ModelConfig(str(folder)))
    architecture = describe(model.hf_config)
    return open_checkpoint(model.config, architecture), architecture


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "changed")
    (folder / "changed").rename(folder / "model.safetensors")


def assert_runs_as(packed, plain):
    expected = logits_of(plain, ReferenceKernels)
    torch.testing.assert_close(logits_of(packed, ReferenceKernels), expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(logits_of(packed, summing, ranks=3), expected, atol=2e-4, rtol=0)
    logits = logits_of(packed, native)
    if "fp4" in (packed / "config.json").read_text().lower():
        # Activations are rounded to 8 bits, which now and then picks another expert.
        assert (logits - expected).abs().median() < 0.05 * expected.std()
    else:
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    assert torch.equal(logits_of(packed, native, ranks=4), logits)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_every_layout_is_read_exactly_on_any_ranks_and_stays_packed(family, name, tmp_path):
    packed, plain = minifloat_checkpoint(tiny_checkpoint(family, **MODELS[family]), tmp_path, name)
    assert_runs_as(packed, plain)
    assert bytes_held(packed) < 1.12 * (packed / "model.safetensors").stat().st_size


def stacked_experts(key, shape, name):
    """The values, the codes and the scales of four experts."""
    each = [stored_module(f"{key} {expert}", shape, LAYOUTS[name]) for expert in range(4)]
    return map(torch.stack, zip(*((values, *own.values()) for values, own in each), strict=True))


def both_copies(model, root, floats, quantized, config):
    packed, plain = (shutil.copytree(model, root / kind) for kind in ("packed", "plain"))
    save_file(floats, plain / "model.safetensors")
    save_file(quantized, packed / "model.safetensors")
    saved = json.loads((model / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(saved | {"quantization_config": config}))
    return packed, plain


def test_experts_in_fp8_may_be_stacked_as_transformers_holds_them(tmp_path):
    model = tiny_checkpoint("mixtral", **MODELS["mixtral"])
    saved = load_file(model / "model.safetensors").items()
    floats = {k.replace("block_sparse_moe", "mlp"): t for k, t in saved if "experts" not in k}
    quantized, shapes = dict(floats), {"gate_up_proj": (640, 192), "down_proj": (192, 320)}
    for layer, (matrix, shape) in itertools.product(range(2), shapes.items()):
        key = f"model.layers.{layer}.mlp.experts.{matrix}"
        floats[key], codes, scales = stacked_experts(key, shape, "fp8-block")
        quantized |= {key: codes, f"{key}_scale_inv": scales}
    assert_runs_as(*both_copies(model, tmp_path, floats, quantized, LAYOUTS["fp8-block"].config))


def test_gpt_oss_has_its_experts_as_transformers_unpacks_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = tiny_checkpoint("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    floats, quantized = (load_file(model / "model.safetensors") for _ in range(2))
    for key in filter(re.compile(r".*experts\..*_proj").fullmatch, floats):
        _, codes, scales = stacked_experts(key, quantized.pop(key).shape[:0:-1], "ct-mxfp4")
        blocks = codes.unflatten(2, (-1, 16))
        floats[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        quantized |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    packed, plain = both_copies(model, tmp_path, floats, quantized, {"quant_method": "mxfp4"})
    assert_runs_as(packed, plain)
    assert bytes_held(packed, load_format="dummy") == bytes_held(packed) < bytes_held(plain) / 3


def test_a_hybrid_keeps_its_small_projections_in_floats_as_qwens_do(tmp_path):
    layouts = {r".*layers\..*(_proj|in_proj_qkv|in_proj_z)": "fp8-block"}
    assert_runs_as(*minifloat_checkpoint(hybrid_checkpoint("qwen3.5"), tmp_path, layouts))


def test_deepseek_has_every_matrix_but_its_routers_in_blocks(tmp_path):
    layouts = {r".*layers\..*_proj(_with_mqa)?": "fp8-block-e8m0"}
    model = tiny_checkpoint("deepseek_v3", **DEEPSEEK)
    assert_runs_as(*minifloat_checkpoint(model, tmp_path, layouts))


MIXED = {
    r".*layers\.0\.mlp\..*": "modelopt-nvfp4",
    r".*\.(q_proj|o_proj)|lm_head": "modelopt-fp8",
    r".*layers\.1\.self_attn\.v_proj": "modelopt-nvfp4",
}
MIXED_LAYERS = {
    "model.layers.0.mlp": {"quant_algo": "NVFP4", "group_size": 16},
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
}


@pytest.mark.parametrize("method", ["modelopt", "modelopt_mixed"])
def test_modelopt_may_mix_precisions_even_within_a_fused_projection(method, tmp_path):
    config = modelopt("MIXED_PRECISION", quantized_layers=MIXED_LAYERS, quant_method=method)
    model = tiny_checkpoint("qwen2")
    assert_runs_as(*minifloat_checkpoint(model, tmp_path, MIXED, config))


def test_compressed_tensors_may_mix_integers_and_floats(tmp_path):
    integers = CONFIGS["w4a16"]["config_groups"]["group_0"] | {"format": "pack-quantized"}
    config = compressed("mixed-precision", integers, float_group(8, "channel"))
    packed, plain = quantize_checkpoint(tiny_checkpoint(), "w4a16", tmp_path, r".*mlp\..*")
    packed, plain = (
        minifloat_checkpoint(folder, tmp_path / str(i), {".*attn.*": "ct-fp8-channel"}, config)[i]
        for i, folder in enumerate([packed, plain])
    )
    expected = logits_of(plain, ReferenceKernels)
    torch.testing.assert_close(logits_of(packed, summing, ranks=2), expected, atol=2e-4, rtol=0)


def test_modelopts_own_file_is_found_unasked_and_is_part_of_the_version(tmp_path):
    packed, plain = minifloat_checkpoint(tiny_checkpoint(), tmp_path, "modelopt-nvfp4")
    expected = logits_of(packed, native)
    shutil.copy(plain / "config.json", packed)
    with pytest.raises(ModelError, match=r"q_proj\.weight is in FP8 or FP4, but config\.json"):
        logits_of(packed, native)
    versions = set()
    for cache in (None, "FP8"):
        settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": cache, "group_size": 16}
        file = {"producer": {"name": "modelopt"}, "quantization": settings}
        (packed / "hf_quant_config.json").write_text(json.dumps(file))
        assert torch.equal(logits_of(packed, native), expected)
        versions.add(resolve_bundle(ModelConfig(str(packed), quantization="modelopt_fp4")).version)
    assert len(versions) == 2
    with pytest.raises(ConfigError, match="is quantized with modelopt"):
        resolve_model(ModelConfig(str(packed), quantization="fp8"))


def test_the_log_names_the_scales_that_are_not_used(tmp_path, caplog):
    packed, _ = minifloat_checkpoint(tiny_checkpoint(), tmp_path, "ct-nvfp4")
    rewrite(packed, lambda old: old | {"model.layers.1.self_attn.k_proj.k_scale": torch.ones(())})
    with caplog.at_level(logging.INFO, "lockstep"):
        logits_of(packed, ReferenceKernels, ranks=2)
    assert caplog.text.count("are not used (input_global_scale, k_scale)") == 1


def test_e8m0_scales_are_exact_until_they_are_too_small_to_matter(tmp_path):
    packed, _ = minifloat_checkpoint(tiny_checkpoint(), tmp_path, "ct-mxfp4")
    powers = (torch.arange(192)[:, None] * 240 // 191 - 5 * torch.arange(10)).clamp(min=0)
    rewrite(packed, lambda old: old | {f"{DOWN}.weight_scale": powers.to(torch.uint8)})
    codes = load_file(packed / "model.safetensors")[f"{DOWN}.weight_packed"].long()
    values = E2M1[torch.stack([codes & 15, codes >> 4], 2)].view(192, 10, 32).double()
    scales = 2.0 ** (powers.double() - 127) * (powers[:, :1] - powers < 30)
    module = find_minifloats(*opened(packed), Projection(DOWN.removeprefix("model."), 192, 320))
    assert unpacked(*module.read([slice(0, 192)])).equal(
        (values * scales[..., None]).flatten(1).float()
    )


@pytest.mark.parametrize("name", ["fp8-block", "ct-nvfp4", "awq"])
def test_some_rows_of_any_matrix_can_be_had_as_floats(name, tmp_path):
    if name in LAYOUTS:
        packed, plain = minifloat_checkpoint(tiny_checkpoint(), tmp_path, name)
    else:
        packed, plain = quantize_checkpoint(tiny_checkpoint(), name, tmp_path)
    checkpoint, architecture = opened(packed)
    packer = Packer(checkpoint, ReferenceKernels(), torch.float32, architecture)
    piece = Piece(Projection(DOWN.removeprefix("model."), 192, 320), range(100, 150))
    expected = load_file(plain / "model.safetensors")[f"{DOWN}.weight"][100:150]
    torch.testing.assert_close(packer.matrices.as_floats(piece), expected, atol=0, rtol=3e-7)


BY_ROW_OR_BLOCK = compressed(
    "float-quantized", float_group(8, "channel"), float_group(8, "block", block_structure=[32, 32])
)
SQUARES = modelopt("FP8_PB_WO", group_size=32)


@pytest.mark.parametrize(
    ("layout", "stored_shape"),
    [
        (Layout(BY_ROW_OR_BLOCK, block=(1, None)), (6, 1)),
        (Layout(BY_ROW_OR_BLOCK, block=(1, None)), (6,)),
        (Layout(BY_ROW_OR_BLOCK, block=(32, 32)), (1, 6)),
        (Layout(SQUARES, block=(32, 32)), (1, 1, 6, 1)),
        (Layout(modelopt("W4A16_MXFP4", group_size=32), 4, (1, 32), torch.uint8), (6, 6)),
    ],
)
def test_a_matrix_with_as_many_blocks_as_outputs(layout, stored_shape, tmp_path, monkeypatch):
    """A delta net's gates are such: in Qwen3.5-9B they have 32 outputs and 32 blocks of 128."""
    monkeypatch.setitem(LAYOUTS, "flat", layout)
    model = hybrid_checkpoint("qwen3.5")
    packed, plain = minifloat_checkpoint(model, tmp_path, {r".*in_proj_[ab]": "flat"})
    tensors = load_file(packed / "model.safetensors")
    scales = {k: t.view(stored_shape) for k, t in tensors.items() if k.endswith("weight_scale")}
    save_file(tensors | scales, packed / "model.safetensors")
    ours, expected = (logits_of(folder, ReferenceKernels) for folder in (packed, plain))
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


def test_an_adapter_works_on_top(tmp_path):
    model, lora = tiny_checkpoint("qwen2"), LoraConfig(1, 4)
    make_adapter(model, tmp_path / "lora", target_modules="all-linear")
    config, logprobs = modelopt("MIXED_PRECISION", quantized_layers=MIXED_LAYERS), []
    for folder in minifloat_checkpoint(model, tmp_path, MIXED, config):
        adapter = find_adapter(str(tmp_path / "lora"), bundle_of(folder, lora=lora).model).adapter
        requests = [
            Submission(i, TokenPrompt((9, 8, 7), adapter=used), TokenSampling(1, logprobs=0))
            for i, used in enumerate([adapter, None])
        ]
        with started_engine(folder, lora=lora, kernel_backend="reference") as engine:
            logprobs.append([outcome.logprobs[0].logprob for outcome in run(engine, requests)])
    assert logprobs[0] == pytest.approx(logprobs[1], abs=2e-3)
    assert logprobs[0][0] != pytest.approx(logprobs[0][1], abs=5e-2)


@pytest.mark.parametrize(
    ("config", "layouts"),
    [
        (LAYOUTS["ct-nvfp4"].config, {r".*layers\..*(_proj|w[123])": "ct-nvfp4"}),
        (
            LAYOUTS["fp8-block"].config | {"modules_to_not_convert": ["model.layers.*.self_attn"]},
            {".*w[123]": "fp8-block"},
        ),
        (
            compressed("mixed-precision", float_group(8, "channel"))
            | {"ignore": ["re:.*experts", "model.layers.1"]},
            {r".*layers\.0\..*_proj": "ct-fp8-channel"},
        ),
        (
            modelopt("MIXED_PRECISION", quantized_layers=MIXED_LAYERS),
            {r".*layers\.0\..*q_proj": "modelopt-fp8"},
        ),
    ],
)
def test_dummy_weights_follow_the_configs_lists(config, layouts, tmp_path):
    model = tiny_checkpoint("mixtral", **MODELS["mixtral"])
    packed, _ = minifloat_checkpoint(model, tmp_path, layouts, config)
    assert bytes_held(packed, load_format="dummy") == bytes_held(packed) < bytes_held(model)
    logits = logits_of(packed, native, load_format="dummy")
    assert 0.01 < logits.std() < 10
    assert torch.equal(logits_of(packed, native, ranks=2, load_format="dummy"), logits)


def last_byte(value):
    def spoil(tensor):
        spoilt = tensor.view(torch.uint8).clone()
        spoilt.view(-1)[-1] = value
        return spoilt.view(tensor.dtype)

    return spoil


@pytest.mark.parametrize(
    ("name", "tensor", "change", "fault"),
    [
        ("fp8-block", "weight", last_byte(0x7F), "weight holds NaN"),
        ("fp8-block", "weight", last_byte(0xFF), "weight holds NaN"),
        ("fp8-block", "weight", lambda t: t[1:], "weight has shape"),
        ("fp8-block", "weight", lambda t: t.view(torch.float8_e5m2), "weight in .* type F8_E5M2"),
        ("fp8-block", "weight", lambda t: t.float(), "weight_scale_inv has no place"),
        ("fp8-block", "weight", lambda t: t.view(torch.uint8), "weight is in FP4, which"),
        ("fp8-block", "weight_scale_inv", None, "weight_scale_inv is missing"),
        ("fp8-block", "weight_scale_inv", lambda t: t.T, r"inv has shape \[3, 2\], which no"),
        ("fp8-block", "weight_scale_inv", lambda t: t / 0, "inv holds NaN or infinity"),
        ("fp8-block", "weight_scale_inv", torch.zeros_like, "inv is all zero"),
        ("fp8-block", "weight_scale_inv", lambda t: (t + 1).to(E4M3), "inv has the unsupported"),
        ("ct-fp8-channel", "weight", lambda t: t.float(), "proj has scales, but no weight in FP8"),
        ("ct-fp8-channel", "weight_zero_point", lambda _: torch.ones(1), "point is not zero"),
        ("ct-mxfp4", "weight_scale", last_byte(255), "scale holds NaN"),
        ("ct-mxfp4", "weight_scale", lambda t: t.float(), "scale has the unsupported type"),
        ("ct-nvfp4", "weight_scale", last_byte(0x7F), "scale holds NaN"),
        ("ct-nvfp4", "weight_scale", last_byte(0x90), "scale holds a negative scale"),
        ("ct-nvfp4", "weight_global_scale", None, "global_scale is missing"),
        ("ct-nvfp4", "weight_global_scale", torch.zeros_like, "must hold one positive number"),
        ("modelopt-nvfp4", "weight_scale_2", lambda _: torch.ones(2), "must hold one positive"),
        (
            "modelopt-nvfp4",
            "pre_quant_scale",
            lambda _: torch.ones(320),
            "quant_scale has no place",
        ),
    ],
)
def test_a_broken_tensor_is_named(name, tensor, change, fault, tmp_path):
    def changed(tensors):
        stored = tensors.pop(f"{DOWN}.{tensor}", None)
        return tensors | ({f"{DOWN}.{tensor}": change(stored).contiguous()} if change else {})

    packed, _ = minifloat_checkpoint(tiny_checkpoint(), tmp_path, {DOWN: name})
    rewrite(packed, changed)
    with pytest.raises(ModelError, match=rf"layers\.1\.mlp\.down_.*{fault}"):
        logits_of(packed, ReferenceKernels)


@pytest.mark.parametrize(
    ("modules", "fault"),
    [
        (".*embed_tokens", "embed_tokens is quantized, which an embedding may not be"),
        (r".*experts\.[013]\.w2", r"experts\.2\.w2 is not quantized, but .* is in FP8"),
        (".*w1", r"w3 is not quantized, but .*w1 is in FP8 .* fused must be alike"),
    ],
)
def test_what_the_kernels_cannot_hold_is_refused(modules, fault, tmp_path):
    model = tiny_checkpoint("mixtral", **MODELS["mixtral"])
    packed, _ = minifloat_checkpoint(model, tmp_path, {modules: "fp8-block"})
    with pytest.raises(ModelError, match=fault):
        logits_of(packed, ReferenceKernels)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 24]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "ignored_layers": "lm_head"}, "ignored_layers"),
        ({"quant_method": "quark"}, "quant_method='quark'"),
        (modelopt("NVFP4_AWQ"), "quant_algo='NVFP4_AWQ'"),
        (modelopt("FP8_PB_WO", group_size=24), "group_size=24"),
        (modelopt("NVFP4", group_size=64), "group_size=64"),
        (modelopt("NVFP4", ignore=["re:("]), "faulty pattern"),
        (modelopt("MIXED_PRECISION"), "quantized_layers"),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"a.b": {"quant_algo": "W4A8_AWQ"}}),
            r"a\.b: quant_algo='W4A8_AWQ'",
        ),
        (compressed("dense", float_group(8, "tensor")), "format='dense'"),
        (compressed("float-quantized", float_group(6, "tensor")), "num_bits=6"),
        (compressed("float-quantized", float_group(8, "attn_head")), "strategy='attn_head'"),
        (compressed("float-quantized", float_group(8, "tensor", symmetric=False)), "symmetric"),
        (compressed("nvfp4-pack-quantized", float_group(4, "channel")), "strategy='channel'"),
    ],
)
def test_other_schemes_are_refused_by_name(config, named):
    plain = json.loads((tiny_checkpoint() / "config.json").read_text())
    with pytest.raises(ModelError, match=named):
        describe(plain | {"quantization_config": config})


def test_a_back_end_without_the_kernels_is_refused(tmp_path):
    class Plain(ReferenceKernels):
        pack_minifloats = None

    with pytest.raises(StartupError, match="FP8 or FP4 cannot run on this back end"):
        logits_of(minifloat_checkpoint(tiny_checkpoint(), tmp_path, "fp8-block")[0], Plain)
