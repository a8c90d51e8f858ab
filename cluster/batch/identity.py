"""What makes a model the same model, for a job that resumes."""

import hashlib
import json
from collections.abc import Set
from pathlib import Path

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.requests.prompts.options import NO_PARSER
from lockstep.protos.config import ClusterConfig, RequestConfig
from lockstep.protos.errors import ConfigError
from lockstep.protos.model import ModelBundle
from lockstep.protos.text.requests import ModelInfo

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")
# Stored jobs hold the digest of these, so a new field of `TokenizerSpec` must not join them.
_TOKENIZER_PARTS = ("tokenizer_json", "chat_templates", "special_tokens", "eos_token_id")
_SAMPLES, _SAMPLE_BYTES = 256, 2**14


def served_identity(info: ModelInfo) -> JsonObject:
    """All that a running cluster tells of its model."""
    # A server of an earlier release tells no digests.
    digests = {"adapters": dict(info.adapter_versions), "model_version": info.model_version}
    return {
        "model": info.names[0],
        "vocab_size": info.vocab_size,
        "max_model_len": info.max_model_len,
        "eos_token_ids": sorted(info.eos_token_ids),
        "default_sampling": {name: float(v) for name, v in info.default_sampling.items()},
        **(digests if info.model_version else {}),
    }


def loaded_identity(bundle: ModelBundle, config: ClusterConfig) -> JsonObject:
    """Every option that changes a reply. Sizes of groups, batches and caches do not."""
    model, requests = bundle.model, config.requests
    names = requests.names_of(model.name)
    info = ModelInfo(
        names, model.vocab_size, model.max_model_len, model.eos_token_ids, model.default_sampling
    )
    return {
        **served_identity(info),
        "weights": model.config.revision or _sample_weights(Path(model.config.model)),
        "dummy weights": model.config.load_format == "dummy",
        "config.json": _digest(model.hf_config),
        "tokenizer": _digest([getattr(bundle.tokenizer, name) for name in _TOKENIZER_PARTS]),
        "adapters": {name: adapter.digest for name, adapter in bundle.adapters.items()},
        "dtype": model.dtype,
        "quantization": model.config.quantization,
        "kv_cache_dtype": config.group.cache.kv_cache_dtype,
        "device": config.group.device.device,
        "kernel_backend": config.group.device.kernel_backend,
        "chat_template": requests.chat_template,
        "sys_prompt": requests.sys_prompt,
        "sys_schema": requests.sys_schema,
        **_stored_parsers(requests),
        "model_version": bundle.version,  # last, since those above name a change more closely
    }


def parsers_of(settings: JsonObject) -> JsonObject:
    """The options with which a job of these settings began. A job on a cluster stores none."""
    if "tool_call_parser" not in settings:
        return {}
    unnamed = None if settings.get("parsers_from_template") else NO_PARSER
    return {
        "tool_call_parser": settings["tool_call_parser"] or unnamed,
        "reasoning_parser": settings["reasoning_parser"] or unnamed,
        "enable_auto_tool_choice": settings.get("enable_auto_tool_choice", False),
    }


def fingerprints_of(info: ModelInfo) -> set[str]:
    """Every fingerprint that a reply of this model can have."""
    return {info.fingerprint, *info.adapter_fingerprints.values()}


def check_named_models(named: Set[str | None], info: ModelInfo) -> None:
    """Refuse requests that all name a model which is not served."""
    if named and None not in named and named.isdisjoint((*info.names, *info.adapters)):
        raise ConfigError(
            f"the rows ask for the model {min(map(str, named))!r:.200}, and {info.names[0]!r} "
            "is served; --served-model-name makes it answer to another name"
        )


def describe_change(name: str, before: object, now: object) -> str:
    """What users are told of a job's setting that differs from the one that it began with."""
    if name == "input":
        return "the input has changed"
    change = f"{name} has changed from {before!r:.200} to {now!r:.200}"
    if name == "model_version":
        return f"the model has other weights, or another config or tokenizer ({change})"
    return change


def _stored_parsers(requests: RequestConfig) -> JsonObject:
    """As in the first release, a null is no parser, unless `parsers_from_template` is set."""
    names = {
        "tool_call_parser": requests.tool_call_parser,
        "reasoning_parser": requests.reasoning_parser,
    }
    from_template = None in names.values()
    return {
        **{
            key: None if name == NO_PARSER and not from_template else name
            for key, name in names.items()
        },
        "enable_auto_tool_choice": requests.enable_auto_tool_choice,
        "parsers_from_template": from_template,
    }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _sample_weights(folder: Path) -> str:
    """A hash of pieces from all over each file: training changes them, and copying does not."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in _WEIGHT_SUFFIXES and path.is_file():
            size = path.stat().st_size
            digest.update(f"{path.name}:{size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
