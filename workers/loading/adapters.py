"""Finds and checks a PEFT LoRA adapter. No torch."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from safetensors import SafetensorError, safe_open

from lockstep.protos.errors import ModelError
from lockstep.protos.model import Adapter, ResolvedModel
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.matrices.layers import layer_matrices
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.loading.source import ModelSource, one_line, open_source

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
# PEFT gains ways to start an adapter with each release, and most of them alter the base model.
_LEAVE_THE_BASE = ("true", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class AdaptedModule:
    """The names of one module's two tensors, and what their product is multiplied by."""

    down: str
    up: str
    scale: float


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter that fits the model."""

    adapter: Adapter
    weights: Path
    modules: Mapping[str, AdaptedModule]  # by `Projection.name`


class NoAdapterError(ModelError):
    """The place has no adapter's config, which is not the same as having a broken adapter."""


def find_adapter(name: str, model: ResolvedModel, revision: str | None = None) -> AdapterFiles:
    """The adapter in a folder or on the hub, or a `ModelError` that says why it cannot be used."""
    assert model.config.lora
    try:
        source = open_source(name, revision, model.config.download_dir, (CONFIG,))
        config = source.require(CONFIG)
    except ModelError as error:
        raise NoAdapterError(str(error)) from error
    files = (config, source.require(WEIGHTS))
    try:
        digest = _sha256_of(*files)
        with safe_open(files[1], "numpy") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read the adapter {name}: {one_line(error)}") from error
    modules = _modules(source, shapes, describe(model.hf_config), model.config.lora.max_rank)
    return AdapterFiles(Adapter(source.location, source.revision, digest), files[1], modules)


def reopen_adapter(adapter: Adapter, model: ResolvedModel) -> AdapterFiles:
    """The very files that were found before, perhaps on another host."""
    files = find_adapter(adapter.location, model, adapter.revision)
    if files.adapter.digest != adapter.digest:
        raise ModelError(f"the adapter {adapter.location} has changed since it was first read")
    return files


def _modules(
    source: ModelSource, shapes: Mapping[str, tuple[int, ...]], arch: Architecture, max_rank: int
) -> dict[str, AdaptedModule]:
    config = Settings(source.read_json(CONFIG), f"{source.location}: {CONFIG}")
    config.choice("peft_type", {"LORA": None})
    config.forbid(*_UNSUPPORTED)
    if str(config.values.get("init_lora_weights") or True).lower() not in _LEAVE_THE_BASE:
        config.refuse("init_lora_weights", "may alter the base model: save it as a plain LoRA")
    targets, modules = layer_matrices(arch), {}
    for tensor in shapes:
        match = _TENSOR.fullmatch(tensor)
        module = reduce(str.removeprefix, arch.names.prefixes, match[1] if match else "")
        if re.fullmatch(arch.names.ignored, module):
            continue  # a vision tower, whose modules have the names that people ask PEFT for
        target = targets.get(module)
        if match and module.endswith(".kv_b_proj"):
            raise ModelError(
                f"{source.location}: {match[1]:.200} cannot be adapted, because latent attention "
                "never computes its output. Merge the adapter into the model, or train one "
                "without kv_b_proj in target_modules."
            )
        if not (match and target):
            raise ModelError(
                f"{source.location}: tensor {tensor:.200} is not LoRA on the attention or a dense "
                "MLP of this model, and nothing else can be adapted"
            )
        down, up = (f"{tensor.rpartition('.lora_')[0]}.lora_{side}.weight" for side in "AB")
        rank = (shapes.get(down) or (0,))[0]
        found, fitting = (
            [shapes.get(down), shapes.get(up)],
            [(rank, target.inputs), (target.outputs, rank)],
        )
        if not rank or found != fitting:
            raise ModelError(
                f"{source.location}: {match[1]} has lora_A and lora_B of shapes {found}, "
                f"but the model implies {fitting}"
            )
        if rank > max_rank:
            raise ModelError(f"{source.location} has rank {rank}, above max_lora_rank={max_rank}")
        divisor = math.sqrt(rank) if config.flag("use_rslora", False) else rank
        modules[target.name] = AdaptedModule(down, up, _alpha(config, match[1]) / divisor)
    if not modules:
        raise ModelError(f"{source.location}: {WEIGHTS} holds no tensor for the text model")
    return modules


def _alpha(config: Settings, module: str) -> float:
    patterns = config.section("alpha_pattern")
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.real(pattern)
        except re.error:
            config.refuse("alpha_pattern", "has a key that is not a regular expression")
    return config.real("lora_alpha", 8)


def _sha256_of(*paths: Path) -> str:
    """Of these files, one after the other. They are not mapped, since training may rewrite them."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(32 * 2**20):  # each read has to wait for the GIL
                digest.update(block)
    return digest.hexdigest()
