"""Modules in each tool's FP8 and FP4 layout, made from integers, with the values that they mean.

`scripts/check/quantized` holds the loader to the tools themselves, which are too heavy for CI.
"""

import hashlib
import json
import math
import re
import shutil
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.extensions import MinifloatMatrix

E4M3 = torch.float8_e4m3fn
E8M0 = getattr(torch, "float8_e8m0fnu", torch.uint8)  # torch 2.6 lacks the type.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LINEARS = r".*layers\..*(_proj|w[123])"


@dataclass(frozen=True)
class Layout:
    config: dict
    bits: int = 8
    block: tuple = (None, None)  # None is all the outputs, or all the inputs.
    scale_type: torch.dtype = torch.float32
    scale: str = "weight_scale"
    codes: str = "weight"
    whole_scale: str | None = None
    unused: str | None = None


def float_group(bits, strategy, targets=("Linear",), **more):
    weights = {"num_bits": bits, "type": "float", "strategy": strategy, "symmetric": True}
    return {"targets": list(targets), "weights": weights | more}


def compressed(layout, *groups):
    groups = {f"group_{i}": group for i, group in enumerate(groups)}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return config | {"ignore": ["lm_head"]}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]} | more


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
LAYOUTS = {
    # No usual width of the tests is a whole number of these blocks.
    "fp8-block": Layout(
        _FP8 | {"weight_block_size": [128, 128]}, block=(128, 128), scale="weight_scale_inv"
    ),
    "fp8-block-e8m0": Layout(
        _FP8 | {"weight_block_size": [24, 48], "scale_fmt": "ue8m0"},
        block=(24, 48),
        scale_type=E8M0,
        scale="weight_scale_inv",
    ),
    "fp8-tensor": Layout(
        _FP8 | {"activation_scheme": "static", "weight_block_size": None},
        scale_type=torch.bfloat16,
        scale="weight_scale_inv",
        unused="activation_scale",
    ),
    "ct-fp8-channel": Layout(
        compressed("float-quantized", float_group(8, "channel")),
        block=(1, None),
        scale_type=torch.bfloat16,
    ),
    "ct-mxfp8": Layout(
        compressed("mxfp8-quantized", float_group(8, "group", group_size=32)),
        block=(1, 32),
        scale_type=torch.uint8,
    ),
    "ct-nvfp4": Layout(
        compressed("nvfp4-pack-quantized", float_group(4, "tensor_group", group_size=16)),
        *(4, (1, 16), E4M3),
        codes="weight_packed",
        whole_scale="weight_global_scale",
        unused="input_global_scale",
    ),
    "ct-mxfp4": Layout(
        compressed("mxfp4-pack-quantized", float_group(4, "group", group_size=32)),
        *(4, (1, 32), torch.uint8),
        codes="weight_packed",
    ),
    "modelopt-fp8": Layout(modelopt("FP8"), unused="input_scale"),
    "modelopt-nvfp4": Layout(
        modelopt("NVFP4"), 4, (1, 16), E4M3, whole_scale="weight_scale_2", unused="input_scale"
    ),
}


def _draws(name, shape, below):
    stream = hashlib.shake_128(name.encode()).digest(2 * math.prod(shape))
    return torch.from_numpy(np.frombuffer(stream, "<u2").astype(np.int32) % below).view(shape)


def _codes(name, outputs, inputs, bits):
    """Every code but NaN, as it is stored and as a float."""
    codes = _draws(name, (outputs, inputs), 2**bits).to(torch.uint8)
    if bits == 4:
        return codes[:, ::2] | codes[:, 1::2] << 4, E2M1[codes.long()]
    codes[codes & 127 == 127] = 0
    return codes.view(E4M3), codes.view(E4M3).float()


def stored_module(name, shape, layout):
    """The matrix in f32, and its tensors by suffix. Every module has scales of its own."""
    (outputs, inputs), fp4 = shape, layout.bits == 4
    rows, columns = (size or side for size, side in zip(layout.block, shape, strict=True))
    grid = (-(-outputs // rows), -(-inputs // columns))
    codes, values = _codes(name, outputs, inputs, layout.bits)
    exponent = -(inputs.bit_length() // 2) - (3 if fp4 else 8)
    stored = {layout.unused: torch.ones(())} if layout.unused else {}
    if layout.scale_type == E4M3:
        scales = _draws(f"{name} scales", grid, 127).to(torch.uint8).view(E4M3)
        whole = (1024 + _draws(f"{name} whole", (1,), 1024)) * 2.0 ** (exponent - 16)
        divides = layout.whole_scale == "weight_global_scale"
        stored[layout.whole_scale] = 1 / whole if divides else whole[0]
        each = scales.float() * whole
    elif layout.scale_type.itemsize == 1:
        powers = _draws(f"{name} scales", grid, 3) + exponent
        scales = (powers + 127).to(torch.uint8).view(layout.scale_type)
        each = torch.from_numpy(np.ldexp(np.float32(1), powers.numpy()))
    else:
        each = (2**15 + _draws(f"{name} scales", grid, 2**16)) * 2.0 ** (exponent - 15)
        each = (scales := each.to(layout.scale_type)).float()
        scales = scales[0, 0] if layout.block == (None, None) else scales
    spread = each.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:outputs, :inputs]
    return values * spread, stored | {layout.codes: codes, layout.scale: scales}


def minifloat_checkpoint(model, root, layouts, config=None):
    """Two folders: quantized, and as floats of the same values.

    `layouts` is the name of one for every linear module, or gives one for each pattern of modules.
    """
    layouts = {LINEARS: layouts} if isinstance(layouts, str) else layouts
    packed, plain = (shutil.copytree(model, root / kind) for kind in ("packed", "plain"))
    tensors = load_file(model / "model.safetensors")
    floats = dict(tensors)
    for modules, name in layouts.items():
        for key in filter(re.compile(rf"({modules})\.weight").fullmatch, floats):
            floats[key], stored = stored_module(key, tensors.pop(key).shape, LAYOUTS[name])
            tensors |= {key.removesuffix("weight") + s: t.contiguous() for s, t in stored.items()}
    save_file(tensors, packed / "model.safetensors")
    save_file(floats, plain / "model.safetensors")
    settings = {"quantization_config": config or LAYOUTS[name].config}
    saved = json.loads((model / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(saved | settings))
    return packed, plain


def minifloat_matrix(seed, outputs, inputs, bits, group_size):
    """A matrix for the kernels, whose products with values near 1 are near 1."""
    codes = _codes(f"codes {seed}", outputs, inputs, bits)[0].view(torch.uint8).contiguous()
    steps = _draws(f"scales {seed}", (outputs, -(-inputs // group_size)), 2**16)
    scales = (steps % 32 + 216).to(torch.uint8) if bits == 4 else steps / 2**15 - 0.7
    factors = (1 + _draws(f"factors {seed}", (outputs,), 2**16) / 2**16) / math.isqrt(inputs)
    return MinifloatMatrix(codes, scales, factors / (2**17 if bits == 4 else 128), bits, group_size)
