"""Turns the model that a user names into plain data, once, without torch or `transformers`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from lockstep.protos.config import (
    DType,
    ModelConfig,
    Quantization,
    SpeculativeConfig,
    StoredQuantization,
)
from lockstep.protos.errors import ConfigError, ModelError
from lockstep.protos.model import ModelBundle, ResolvedModel, TokenizerSpec
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.quantization import (
    SETTINGS_FILES,
    as_quantization_config,
    plain_method,
    read_stored_formats,
)
from lockstep.workers.architectures.rope import LongRope, override_rope
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.loading.adapters import find_adapter
from lockstep.workers.loading.draft_heads import resolve_head
from lockstep.workers.loading.generation import default_sampling, eos_token_ids
from lockstep.workers.loading.pooling import pooling_beside
from lockstep.workers.loading.source import ModelSource, open_source
from lockstep.workers.loading.tokenizer.loader import VOCABULARY_FILES, load_tokenizer
from lockstep.workers.loading.version import digest_weights, model_version
from lockstep.workers.loading.vision import find_vision, stores_tower
from lockstep.workers.loading.weight_files import fetch_weight_files

_DTYPES: dict[str, DType] = {name: name for name in get_args(DType)}
# The keys that have an entry for each layer.
_BY_LAYER = {"layer_types", "mlp_layer_types", "layers_block_type", "hybrid_override_pattern"}
_MAX_CONTEXT = 1 << 24  # RoPE tables hold positions in f32, which counts no further


def resolve_bundle(
    config: ModelConfig,
    speculative: SpeculativeConfig | None = None,
    meanwhile: Callable[[ModelBundle], object] | None = None,
) -> ModelBundle:
    """The model, its tokenizer, and the draft model or head if there is one.

    Hashing a folder's weights takes seconds, in which this thread calls `meanwhile`. That gets the
    bundle without its version, which is enough to load it.
    """
    model, source = resolve_config(config)
    if (speculative or config.lora) and describe(model.hf_config).pooling:
        option = "speculative_config" if speculative else "enable_lora"
        raise ConfigError(f"{option} is for a model that generates, and {model.name} pools")
    tokenizer = _resolve_tokenizer(model, source)
    eos = tokenizer.eos_token_id
    if eos is not None and eos < model.vocab_size and eos not in model.eos_token_ids:
        model = replace(model, eos_token_ids=(*model.eos_token_ids, eos))
    draft_head, draft = (speculative and resolve_head(model, speculative)) or (None, None)
    if speculative and speculative.model and not draft_head:
        draft = _resolve_draft(model, speculative.model)
    modules = config.lora.modules if config.lora else ()
    adapters = {name: find_adapter(place, model).adapter for name, place in modules}
    # The rest is last, so that any mistake shows before the long download.
    if model.vision and not stores_tower(model, source):
        model = replace(model, vision=None)
    bundle = ModelBundle(model, tokenizer, "", (), draft, adapters, draft_head)
    weights = digest_weights(model, source, meanwhile and partial(meanwhile, bundle))
    return replace(bundle, version=model_version(model, tokenizer, weights), weights=weights)


def resolve_model(config: ModelConfig) -> ResolvedModel:
    """The model alone. With `load_format="dummy"`, config.json is the only file that it needs."""
    model, source = resolve_config(config)
    fetch_weight_files(model.config, describe(model.hf_config), source)
    return model


def resolve_config(config: ModelConfig) -> tuple[ResolvedModel, ModelSource]:
    """The model as its config describes it, and where its files are. No weights are fetched."""
    if config.download_dir is not None:
        config = replace(
            config, download_dir=str(Path(config.download_dir).expanduser().absolute())
        )
    source = open_source(config.model, config.revision, config.download_dir)
    source.require("config.json")
    saved, generation = map(source.read_json, ("config.json", "generation_config.json"))
    try:
        hf_config = _override(saved, config.hf_overrides)
        hf_config |= _quantization_beside(source, config, hf_config)
        hf_config |= pooling_beside(source, config, hf_config)
        architecture = describe(hf_config)
        _check_quantization(config, architecture)
        max_model_len = _max_model_len(config, architecture)
        model = ResolvedModel(
            config=replace(config, model=source.location, revision=source.revision),
            name=config.model,
            hf_config=hf_config,
            dtype=_dtype(config, hf_config, architecture),
            vocab_size=architecture.vocab_size,
            max_model_len=max_model_len,
            eos_token_ids=eos_token_ids(hf_config, generation, architecture.vocab_size),
            default_sampling=default_sampling(generation, config),
            vision=find_vision(config, hf_config, architecture, source, max_model_len),
        )
    except ModelError as error:
        raise ModelError(f"{config.model}: {error}") from None
    return model, source


def _quantization_beside(
    source: ModelSource, config: ModelConfig, hf_config: Mapping[str, object]
) -> dict[str, object]:
    """Settings in a file of their own. Each look slows a start, so only ModelOpt's is unasked."""
    method = plain_method(config.quantization or "")
    method = method if method in SETTINGS_FILES else "modelopt"
    if any(read_stored_formats(Settings(hf_config))):
        return {}
    values = source.read_json(SETTINGS_FILES[method])
    return {"quantization_config": as_quantization_config(method, values)} if values else {}


def _check_quantization(config: ModelConfig, architecture: Architecture) -> None:
    asked, stored = config.quantization, architecture.integers or architecture.minifloats
    if asked not in (None, *(known := get_args(Quantization) + get_args(StoredQuantization))):
        raise ConfigError(f"quantization={asked!r} is not one of {', '.join(known)}")
    if (integers := architecture.integers) and config.load_format == "dummy":
        raise ConfigError(
            f"load_format='dummy' cannot make {integers.method} weights: use the unquantized "
            f"model's config with quantization='int{integers.bits}'"
        )
    if stored and asked and plain_method(asked) != stored.method:
        raise ConfigError(
            f"quantization={asked!r}, but {config.model} is quantized with {stored.method}"
        )
    if not stored and asked in get_args(StoredQuantization):
        raise ConfigError(
            f"quantization={asked!r}, but {config.model} has no quantization_config; "
            "int8 and int4 quantize at load"
        )


def _override(hf_config: dict[str, object], overrides: Mapping[str, object]) -> dict[str, object]:
    """Replace keys. A model that nests its language model in `text_config` has them there."""
    config, given = Settings(hf_config), Settings(overrides, "hf_overrides")
    result = _overridden(config, given)
    if "text_config" in config:
        outer = {key: value for key, value in overrides.items() if key != "text_config"}
        inner = given.section("text_config").with_defaults(**outer)
        result["text_config"] = _overridden(config.section("text_config"), inner)
    return result


def _overridden(config: Settings, overrides: Settings) -> dict[str, object]:
    """A model that is given fewer layers keeps the kinds of its first ones."""
    result, count = override_rope(config, overrides), overrides.values.get("num_hidden_layers")
    for key in _BY_LAYER - overrides.values.keys():
        if isinstance(count, int) and isinstance(kinds := result.get(key), list | str):
            result[key] = kinds[:count]
    return result


def _dtype(
    config: ModelConfig, hf_config: Mapping[str, object], architecture: Architecture
) -> DType:
    if config.dtype != "auto":
        return config.dtype
    outer = Settings(hf_config)
    for settings in (outer, outer.section("text_config")):
        for key in ("dtype", "torch_dtype"):
            if key in settings:
                return settings.choice(key, _DTYPES)
    return architecture.unstated_dtype


def _max_model_len(config: ModelConfig, architecture: Architecture) -> int:
    limit = min(architecture.max_positions, _MAX_CONTEXT)
    if config.max_model_len is None:
        if architecture.pooling and architecture.pooling.max_length:
            return min(limit, architecture.pooling.max_length)
        if limit < architecture.max_positions:
            raise ConfigError(
                f"{config.model} claims a context of {architecture.max_positions} tokens: "
                f"set max_model_len to at most {limit}"
            )
        # LongRoPE's long factors make short prompts worse, so they have to be asked for.
        rope = next((layer.rope for layer in architecture.layers if layer and layer.rope), None)
        if rope and isinstance(rope.scaling, LongRope):
            return min(limit, rope.scaling.trained)
        return limit
    if not 1 <= config.max_model_len <= limit:
        raise ConfigError(
            f"max_model_len={config.max_model_len} must be from 1 to {limit},"
            f" the longest context of {config.model}"
        )
    return config.max_model_len


def _resolve_tokenizer(model: ResolvedModel, source: ModelSource) -> TokenizerSpec:
    config = model.config
    if config.tokenizer not in (None, model.name) or config.tokenizer_revision is not None:
        name = config.tokenizer or model.name
        anchors = ("tokenizer_config.json", *VOCABULARY_FILES)
        source = open_source(name, config.tokenizer_revision, config.download_dir, anchors)
    return load_tokenizer(source, config.download_dir, config.trust_remote_code)


def _resolve_draft(target: ResolvedModel, name: str) -> ResolvedModel:
    draft, source = resolve_config(
        ModelConfig(
            model=name,
            runner="generate",
            max_pictures=0,
            download_dir=target.config.download_dir,
            dtype=target.dtype,
            quantization=target.quantization,
            load_format="dummy" if target.config.load_format == "dummy" else "auto",
        )
    )
    if draft.vocab_size != target.vocab_size:
        raise ConfigError(
            f"speculative_config: {draft.name} has a vocabulary of {draft.vocab_size},"
            f" but {target.name} has one of {target.vocab_size}"
        )
    fetch_weight_files(draft.config, describe(draft.hf_config), source)
    return replace(draft, max_model_len=min(draft.max_model_len, target.max_model_len))
