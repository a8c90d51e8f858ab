"""Reads a config's `quantization_config`. No torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lockstep.workers.architectures.minifloats import (
    MinifloatFormat,
    read_float_groups,
    read_fp8,
    read_modelopt,
    read_mxfp4,
)
from lockstep.workers.architectures.settings import Settings

Layout = Literal["awq", "gptq", "gptq_v2", "pack-quantized", "int-quantized"]

# Where these tools kept their settings, before config.json did.
SETTINGS_FILES = {
    "awq": "quant_config.json",
    "gptq": "quantize_config.json",
    "modelopt": "hf_quant_config.json",
}
_FLOAT_LAYOUTS = (
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
_FIRST_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


@dataclass(frozen=True)
class IntegerFormat:
    """How a checkpoint stores the matrices that it has quantized."""

    method: str  # as `--quantization` names it
    layout: Layout
    bits: Literal[4, 8]
    group_size: int | None  # None is one group for each output
    symmetric: bool  # every zero point is the middle level
    act_order: bool = False  # groups are scattered over the inputs, so each matrix needs a map
    file_stem: str | None = None  # a name that its tool gives the weights, other than the usual


class StoredFormats(NamedTuple):
    """Neither is set for a checkpoint of plain floats. compressed-tensors may mix the two."""

    integers: IntegerFormat | None = None
    minifloats: MinifloatFormat | None = None


def read_stored_formats(config: Settings) -> StoredFormats:
    """A model that nests its language model may have the settings at either level."""
    for level in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):  # compressed-tensors' first name
            if level.values.get(key):
                settings = level.section(key)
                if "quant_algo" in settings or "quantization" in settings:
                    settings = settings.with_defaults(quant_method="modelopt")
                return settings.choice("quant_method", _METHODS)(settings)
    return StoredFormats()


def plain_method(name: str) -> str:
    """The method that one of vLLM's names for it, or for its kernels, stands for."""
    return "modelopt" if name.startswith("modelopt_") else name.removesuffix("_marlin")


def as_quantization_config(method: str, file: Mapping[str, object]) -> dict[str, object]:
    """What config.json would say, from the contents of one of the `SETTINGS_FILES`."""
    return {"quant_method": method} | {_FIRST_AWQ_KEYS.get(key, key): file[key] for key in file}


def _awq(settings: Settings) -> IntegerFormat:
    if settings.count("bits", 4) != 4:
        settings.refuse("bits", "is not supported: AWQ must have 4")
    for key in ("version", "format"):
        if key in settings and str(settings.values[key]).lower() != "gemm":
            settings.refuse(key, "is not supported: AWQ must be packed for gemm")
    if not settings.flag("zero_point", True):
        settings.refuse("zero_point", "is not supported")
    return IntegerFormat("awq", "awq", 4, _group_size(settings), symmetric=False)


def _gptq(settings: Settings) -> IntegerFormat:
    settings.forbid("is_marlin_format", "rotation", "adapter")
    _check_one_scheme(settings)
    layouts: dict[str, Layout] = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    bits, group_size = _bits(settings, "bits"), _group_size(settings)
    return IntegerFormat(
        "gptq",
        settings.choice(key, layouts, "gptq"),
        bits,
        group_size,
        symmetric=settings.flag("sym", True),
        act_order=settings.flag("desc_act", False) and not settings.flag("static_groups", False),
        file_stem=f"gptq_model-{bits}bit-{group_size or -1}g",
    )


def _check_one_scheme(settings: Settings) -> None:
    """GPTQ's `dynamic` may leave modules as floats, with "-:", since their tensors show that."""
    rules = settings.section("dynamic")
    for modules in (pattern for pattern in rules.values if not pattern.startswith("-:")):
        own = rules.section(modules).values
        if any(value != settings.values.get(key) for key, value in own.items()):
            rules.refuse(modules, "is not supported: all quantized modules must have one scheme")


def _compressed_tensors(settings: Settings) -> StoredFormats:
    settings.forbid("transform_config")
    if settings.section("sparsity_config").values.get("format", "dense") != "dense":
        settings.refuse("sparsity_config", "is not supported")
    layouts: dict[str, Layout] = {name: name for name in ("pack-quantized", "int-quantized")}
    settings.choice("format", dict.fromkeys([*layouts, *_FLOAT_LAYOUTS, "mixed-precision"]))
    groups, integers, floats = settings.section("config_groups"), set(), []
    for group in map(groups.section, groups.values):
        if "weights" not in group:  # It quantizes only activations.
            continue
        weights, owner = group.section("weights"), group if "format" in group else settings
        if weights.choice("type", {"int": False, "float": True}, "int"):
            owner.choice("format", dict.fromkeys([*_FLOAT_LAYOUTS, "mixed-precision"]))
            floats.append(group)
        else:
            integers.add(_scheme(weights, owner.choice("format", layouts)))
    if len(integers) > 1 or not (integers or floats):
        settings.refuse("config_groups", "must quantize weights, and all its integers in one way")
    return StoredFormats(next(iter(integers), None), read_float_groups(settings, floats))


def _modelopt(settings: Settings) -> StoredFormats:
    return StoredFormats(minifloats=read_modelopt(settings))


def _scheme(weights: Settings, layout: Layout) -> IntegerFormat:
    grouped = weights.choice("strategy", {"group": True, "channel": False})
    group_size = _group_size(weights) if grouped else None
    return IntegerFormat(
        "compressed-tensors",
        layout,
        _bits(weights, "num_bits"),
        group_size,
        symmetric=weights.flag("symmetric", True),
        act_order=weights.values.get("actorder") in (True, "group", "dynamic"),
    )


def _bits(settings: Settings, key: str) -> Literal[4, 8]:
    if settings.count(key) not in (4, 8):
        settings.refuse(key, "is not supported: weights must have 4 or 8 bits")
    return 4 if settings.count(key) == 4 else 8


def _group_size(settings: Settings) -> int | None:
    size = settings.count("group_size", 128, least=-1)
    if size != -1 and (size == 0 or size % 32):
        settings.refuse("group_size", "is not supported: it must be a multiple of 32, or -1")
    return None if size == -1 else size


_METHODS: dict[str, Callable[[Settings], StoredFormats]] = {
    "awq": lambda settings: StoredFormats(_awq(settings)),
    "gptq": lambda settings: StoredFormats(_gptq(settings)),
    "compressed-tensors": _compressed_tensors,
    "fp8": lambda settings: StoredFormats(minifloats=read_fp8(settings)),
    "fbgemm_fp8": lambda settings: StoredFormats(minifloats=read_fp8(settings)),
    "mxfp4": lambda settings: StoredFormats(minifloats=read_mxfp4(settings)),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), _modelopt),
}
