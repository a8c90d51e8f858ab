"""Reads a config's `quantization_config`. No torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lockstep.workers.models.settings import Settings

Layout = Literal["awq", "gptq", "gptq_v2", "pack-quantized", "int-quantized"]


@dataclass(frozen=True)
class IntegerFormat:
    """How a checkpoint stores the matrices that it has quantized."""

    method: str  # as `--quantization` names it
    layout: Layout
    bits: Literal[4, 8]
    group_size: int | None  # None is one group for each output


def read_integer_format(config: Settings) -> IntegerFormat | None:
    """None for a checkpoint of floats."""
    if not config.values.get("quantization_config"):
        return None
    settings = config.section("quantization_config")
    return settings.choice("quant_method", _METHODS)(settings)


def _awq(settings: Settings) -> IntegerFormat:
    if settings.count("bits", 4) != 4:
        settings.refuse("bits", "is not supported: AWQ must have 4")
    for key in ("version", "format"):
        if key in settings and str(settings.values[key]).lower() != "gemm":
            settings.refuse(key, "is not supported: AWQ must be packed for gemm")
    if not settings.flag("zero_point", True):
        settings.refuse("zero_point", "is not supported")
    return IntegerFormat("awq", "awq", 4, _group_size(settings))


def _gptq(settings: Settings) -> IntegerFormat:
    settings.forbid("dynamic", "is_marlin_format", "rotation", "adapter")
    layouts: dict[str, Layout] = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    layout = settings.choice(key, layouts, "gptq")
    return IntegerFormat("gptq", layout, _bits(settings, "bits"), _group_size(settings))


def _compressed_tensors(settings: Settings) -> IntegerFormat:
    settings.forbid("kv_cache_scheme", "transform_config")
    if settings.section("sparsity_config").values.get("format", "dense") != "dense":
        settings.refuse("sparsity_config", "is not supported")
    layouts: dict[str, Layout] = {name: name for name in ("pack-quantized", "int-quantized")}
    layout, groups = settings.choice("format", layouts), settings.section("config_groups")
    schemes = {_scheme(groups.section(name).section("weights"), layout) for name in groups.values}
    if len(schemes) != 1:
        settings.refuse("config_groups", "must quantize all weights in one way")
    return schemes.pop()


def _scheme(weights: Settings, layout: Layout) -> IntegerFormat:
    weights.choice("type", {"int": None}, "int")
    grouped = weights.choice("strategy", {"group": True, "channel": False})
    group_size = _group_size(weights) if grouped else None
    return IntegerFormat("compressed-tensors", layout, _bits(weights, "num_bits"), group_size)


def _bits(settings: Settings, key: str) -> Literal[4, 8]:
    if settings.count(key) not in (4, 8):
        settings.refuse(key, "is not supported: weights must have 4 or 8 bits")
    return 4 if settings.count(key) == 4 else 8


def _group_size(settings: Settings) -> int | None:
    size = settings.count("group_size", 128, least=-1)
    if size != -1 and (size == 0 or size % 32):
        settings.refuse("group_size", "is not supported: it must be a multiple of 32, or -1")
    return None if size == -1 else size


_METHODS: dict[str, Callable[[Settings], IntegerFormat]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
}
