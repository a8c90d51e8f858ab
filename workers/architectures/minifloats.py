"""What a `quantization_config` says of weights in FP8 and FP4. No torch."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import translate
from typing import Literal

from lockstep.workers.architectures.settings import Settings

# The inputs that share a scale are a multiple of this many, or else all.
SMALLEST_BLOCK = 16


@dataclass(frozen=True)
class Scheme:
    """One way to store a matrix."""

    bits: Literal[4, 8]  # E2M1 or E4M3
    # The outputs and inputs that share a scale. None is a scale for each output, or one for all.
    block: tuple[int, int] | None = None


FP8 = Scheme(8)
BLOCK_FP8 = Scheme(8, (128, 128))
MXFP8 = Scheme(8, (1, 32))
NVFP4 = Scheme(4, (1, 16))
MXFP4 = Scheme(4, (1, 32))

# ModelOpt names an algorithm for its activations too, and those do not change how weights lie.
_ALGORITHMS = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": BLOCK_FP8,
    "FP8_PB_REAL": BLOCK_FP8,
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "W4A8_NVFP4_FP8": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
}


@dataclass(frozen=True)
class Modules:
    """A config's list of modules. Naming a module takes in all those below it."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    def holds(self, module: str) -> bool:
        parts = module.split(".")
        above = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        endings = (".".join(parts[start:]) for start in range(1, len(parts)))
        named = not self.names.isdisjoint([*above, *endings])
        return named or any(pattern.match(module) for pattern in self.patterns)


_EVERY_MODULE = Modules(patterns=(re.compile(""),))


@dataclass(frozen=True)
class MinifloatFormat:
    """The schemes of a checkpoint.

    Its tensors tell which module has which. The lists of modules serve dummy weights alone.
    """

    method: str  # as `--quantization` names it
    schemes: tuple[tuple[Scheme, Modules], ...]
    ignored: Modules = Modules()

    def scheme_for(self, spellings: Sequence[str]) -> Scheme | None:
        """The scheme that the config gives to a module with one of these names."""
        if any(map(self.ignored.holds, spellings)):
            return None
        fitting = [pair for pair in self.schemes if any(map(pair[1].holds, spellings))]
        fitting.sort(key=lambda pair: pair[1] == _EVERY_MODULE)
        return fitting[0][0] if fitting else None


def read_modules(settings: Settings, *keys: str) -> Modules:
    """The union of the lists under these keys."""
    names, patterns = set(), []
    for key in filter(settings.__contains__, keys):
        entries = settings.values[key]
        if not isinstance(entries, list) or not all(isinstance(e, str) for e in entries):
            settings.refuse(key, "must be a list of names")
        for entry in entries:
            if entry == "Linear":
                return _EVERY_MODULE
            if entry.startswith("re:"):
                try:
                    patterns.append(re.compile(entry.removeprefix("re:")))
                except re.error as error:
                    settings.refuse(key, f"has the faulty pattern {entry!r:.80}: {error}")
            elif "*" in entry:
                patterns += (re.compile(translate(glob)) for glob in (entry, f"{entry}.*"))
            else:
                names.add(entry)
    return Modules(frozenset(names), tuple(patterns))


def read_fp8(settings: Settings) -> MinifloatFormat:
    """DeepSeek's and Qwen's blocks, and the whole rows or tensors of Mistral, Meta and AutoFP8."""
    settings.choice("fmt", {"e4m3": None}, "e4m3")
    settings.choice("expert_dtype", {"fp8": None}, "fp8")
    key = "weight_block_size"
    scheme = Scheme(8, _block(settings, key)) if key in settings else FP8
    ignored = read_modules(settings, "modules_to_not_convert", "ignored_layers")
    return MinifloatFormat(str(settings.values["quant_method"]), _everywhere(scheme), ignored)


def read_mxfp4(settings: Settings) -> MinifloatFormat:
    """gpt-oss's, which quantizes the experts alone."""
    experts = Modules(patterns=(re.compile(r".*\.experts\."),))
    ignored = read_modules(settings, "modules_to_not_convert")
    return MinifloatFormat("mxfp4", ((MXFP4, experts),), ignored)


def read_modelopt(settings: Settings) -> MinifloatFormat:
    """Either what ModelOpt puts in config.json, or the contents of its hf_quant_config.json."""
    if "quantization" in settings:
        settings = settings.section("quantization")
    ignored = read_modules(settings, "exclude_modules", "ignore")
    if settings.values.get("quant_algo") != "MIXED_PRECISION":
        return MinifloatFormat("modelopt", _everywhere(_algorithm(settings)), ignored)
    layers, names = settings.section("quantized_layers"), defaultdict(list)
    for name in layers.values:
        names[_algorithm(layers.section(name))].append(name)
    if not names:
        settings.refuse("quantized_layers", "must say which modules are quantized")
    schemes = tuple((scheme, Modules(frozenset(own))) for scheme, own in names.items())
    return MinifloatFormat("modelopt", schemes, ignored)


def read_float_groups(settings: Settings, groups: Iterable[Settings]) -> MinifloatFormat | None:
    """Those of compressed-tensors' `config_groups` whose weights are floats."""
    schemes = tuple(
        (
            _group_scheme(group.section("weights")),
            read_modules(group.with_defaults(targets=["Linear"]), "targets"),
        )
        for group in groups
    )
    if not schemes:
        return None
    return MinifloatFormat("compressed-tensors", schemes, read_modules(settings, "ignore"))


def _group_scheme(weights: Settings) -> Scheme:
    if not weights.flag("symmetric", True):
        weights.refuse("symmetric", "is not supported for floats")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        weights.refuse("actorder", "is not supported for floats")
    if weights.count("num_bits") == 4:
        weights.choice("strategy", {"tensor_group": None, "group": None})
        if weights.count("group_size") not in (16, 32):
            weights.refuse("group_size", "is not supported: FP4 must have 16 or 32")
        return Scheme(4, (1, weights.count("group_size")))
    if weights.count("num_bits") != 8:
        weights.refuse("num_bits", "is not supported: weights must have 4 or 8 bits")
    strategies = {name: name for name in ("tensor", "channel", "group", "block")}
    strategy = weights.choice("strategy", strategies, "tensor")
    if strategy == "group":
        if weights.count("group_size") % SMALLEST_BLOCK:
            weights.refuse("group_size", f"must be a multiple of {SMALLEST_BLOCK}")
        return Scheme(8, (1, weights.count("group_size")))
    return Scheme(8, _block(weights, "block_structure")) if strategy == "block" else FP8


def _algorithm(settings: Settings) -> Scheme:
    if isinstance(name := settings.values.get("quant_algo"), str):
        settings = settings.with_values(quant_algo=name.upper())
    scheme = settings.choice("quant_algo", _ALGORITHMS)
    if scheme.bits == 4 and scheme.block:
        size = settings.count("group_size", scheme.block[1])
        if size not in (16, 32):
            settings.refuse("group_size", "is not supported: FP4 must have 16 or 32")
        return Scheme(4, (1, size))
    if scheme == BLOCK_FP8 and "group_size" in settings:
        if (side := settings.count("group_size")) % SMALLEST_BLOCK:
            settings.refuse("group_size", f"must be a multiple of {SMALLEST_BLOCK}")
        return Scheme(8, (side, side))
    return scheme


def _block(settings: Settings, key: str) -> tuple[int, int]:
    rows, columns = settings.reals(key, 2)
    if rows % 1 or columns % SMALLEST_BLOCK:
        reason = f"must be whole outputs, and a multiple of {SMALLEST_BLOCK} inputs"
        settings.refuse(key, reason)
    return int(rows), int(columns)


def _everywhere(scheme: Scheme) -> tuple[tuple[Scheme, Modules], ...]:
    return ((scheme, _EVERY_MODULE),)
