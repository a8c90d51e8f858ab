"""Writes a float checkpoint again in each quantized layout.

`scripts/check/quantized` holds the loader to the formats' own tools, which are too heavy for CI.
"""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

_LINEARS = r".*layers\..*(_proj|w[123])"


def _compressed(layout, bits, group_size, symmetric, actorder=None):
    strategy = "group" if group_size else "channel"
    weights = {"num_bits": bits, "group_size": group_size, "strategy": strategy}
    weights |= {"type": "int", "symmetric": symmetric, "actorder": actorder}
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    "gptq4": GPTQ | {"group_size": 128},  # the last group is short
    "gptq4-act-order": GPTQ | {"desc_act": True},
    "gptq8-act-order": GPTQ | {"bits": 8, "desc_act": True, "sym": True},
    "gptq-v2-ungrouped": GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"},
    "w4a16": _compressed("pack-quantized", 4, 64, symmetric=True),
    "w4a16-asymmetric": _compressed("pack-quantized", 4, 32, symmetric=False),
    "w8a16-act-order": _compressed("pack-quantized", 8, 64, symmetric=True, actorder="group"),
    "w8a8": _compressed("int-quantized", 8, None, symmetric=True),
}


def quantize_checkpoint(model, name, root, modules=_LINEARS):
    """Two folders: in the layout `CONFIGS[name]`, and as floats of exactly the same values."""
    packed, plain = (shutil.copytree(model, root / kind) for kind in ("packed", "plain"))
    tensors = load_file(model / "model.safetensors")
    floats = dict(tensors)
    for key in filter(re.compile(rf"({modules})\.weight").fullmatch, floats):
        floats[key], stored = _quantize(tensors.pop(key), CONFIGS[name])
        for suffix, tensor in stored.items():
            tensors.setdefault(key.removesuffix("weight") + suffix, tensor.contiguous())
    save_file(tensors, packed / "model.safetensors")
    save_file(floats, plain / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIGS[name]}))
    return packed, plain


def _quantize(weight, config):
    scheme = config["config_groups"]["group_0"]["weights"] if "format" in config else config
    bits, (outputs, inputs) = scheme.get("bits") or scheme["num_bits"], weight.shape
    half, random = 1 << bits - 1, torch.Generator().manual_seed(inputs)
    groups = torch.arange(inputs) // (max(scheme["group_size"] or 0, 0) or inputs)
    if scheme.get("desc_act") or scheme.get("actorder"):
        groups = groups[torch.randperm(inputs, generator=random)]
    shape = (outputs, int(groups.max()) + 1)
    scales = ((1 + torch.rand(shape, generator=random)) * 2 * weight.std() / half).half()
    zeros = torch.full(shape, half)
    if not (scheme.get("symmetric") or scheme.get("sym")):
        zeros += torch.randint(-2, 3, shape, generator=random)
        zeros[0, 0] = 0  # for which GPTQ's first layout borrows from the next output
    levels = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2 * half - 1).long()
    values = scales[:, groups].float() * (levels - zeros[:, groups])
    return values, stored_tensors(config, bits, levels, scales, zeros, groups.int())


def stored_tensors(config, bits, levels, scales, zeros, groups):
    """A module's tensors by suffix, as the format of `config` stores them."""
    if config["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        qweight, qzeros = (_words(t.T, 4, order) for t in (levels, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}
    if config["quant_method"] == "gptq":
        qzeros = _words(zeros.T - int("checkpoint_format" not in config), bits)
        stored = {"qweight": _words(levels, bits).T, "qzeros": qzeros, "scales": scales.T}
        return stored | {"g_idx": groups, "bias": torch.zeros(len(levels))}
    if config["format"] == "int-quantized":
        signed = (levels - 128).to(torch.int8)
        return {"weight": signed, "weight_scale": scales, "input_scale": torch.ones(1)}
    stored = {"weight_packed": _words(levels, bits), "weight_scale": scales}
    if zeros.unique().numel() > 1:
        stored["weight_zero_point"] = _words(zeros.T, bits).T
    if config["config_groups"]["group_0"]["weights"]["actorder"]:
        stored["weight_g_idx"] = groups
    return stored | {"weight_shape": torch.tensor(levels.shape)}


def _words(values, bits, order=slice(None)):
    """Each row's values, from the low end of 32-bit words."""
    grouped = values.numpy().reshape(len(values), -1, 32 // bits)[..., order]
    return torch.from_numpy((grouped << np.arange(0, 32, bits)).sum(-1).astype(np.int32))
