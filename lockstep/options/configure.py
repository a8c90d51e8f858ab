"""Turns flat arguments into each part's config, checking what no single option can."""

import dataclasses
import logging
import os
from typing import Annotated, Any, Literal, TypeVar, cast, get_args

import msgspec
from msgspec import Meta

from lockstep.cluster.requests.prompts.options import check_request_config
from lockstep.kernels.cuda.device.probe import choose_device, default_step_tokens
from lockstep.lora.request import place_of
from lockstep.options import pictures
from lockstep.options.args import (
    EngineArgs,
    ServerArgs,
    api_key_or_default,
    hints_in,
    validate,
    was_set,
)
from lockstep.options.kinds import convert, listed
from lockstep.options.text_files import TEXT_FILES, TEXTS, with_texts
from lockstep.protos import config
from lockstep.protos.errors import ConfigError

logger = logging.getLogger(__name__)

Part = TypeVar("Part")

_EVERY_ADDRESS = ("0.0.0.0", "::")
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "fp8": "fp8_e4m3"}
_NEEDS = {
    "kv_cache_dir_size": "kv_cache_dir",
    "prefill_tensor_parallel_size": "prefill_replicas",
    "prefill_min_tokens": "prefill_replicas",
}
_CUDA_ONLY = {
    "gpu_memory_utilization": "the KV pool is sized from the memory available",
    "enforce_eager": "there are no CUDA graphs to turn off",
    "disable_custom_all_reduce": "there is no one-shot all-reduce to turn off",
    "cpu_offload_gb": "the weights are in host memory already",
    "attention_backend": "the native kernels are used",
    "deterministic": "results are always deterministic",
}


# vLLM's older names for `mtp`, one for each family. They mean no more than it does.
_FamilyMtp = Literal[
    "deepseek_mtp",
    "glm4_moe_mtp",
    "glm4_moe_lite_mtp",
    "nemotron_h_mtp",
    "qwen3_5_mtp",
    "qwen3_next_mtp",
]


class _Speculation(msgspec.Struct, forbid_unknown_fields=True):
    method: Literal[config.SpeculationMethod, _FamilyMtp] | None = None
    model: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=32)] | None = None
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=64)] | None = None
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=64)] | None = None


def cluster_config(args: EngineArgs, *, log_hints: bool = True) -> config.ClusterConfig:
    """The configs for these arguments. Turn `log_hints` off for a look ahead of the start."""
    validate(args)
    if not args.model:
        raise ConfigError("model is required: a name on the Hugging Face hub, or a folder")
    if not args.replicas and getattr(args, "min_replicas", None) != 0:
        raise ConfigError("replicas=0 is for a server's model that also has min_replicas=0")
    device, lora = _device(args), _lora(args)
    _check_audits(args, device)
    for hint in _hints(args, device, lora) if log_hints else ():
        logger.info(hint)
    overrides = dict(args.hf_overrides or {})
    if args.rope_scaling is not None:
        overrides["rope_scaling"] = args.rope_scaling
    step_tokens = args.max_num_batched_tokens or _step_tokens(device)
    return config.ClusterConfig(
        model=_part(
            config.ModelConfig,
            args,
            dtype=_dtype(args.dtype),
            hf_overrides=overrides,
            lora=lora,
            max_pictures=pictures.max_pictures(args),
        ),
        group=_part(
            config.GroupConfig,
            args,
            device=_part(config.DeviceConfig, args, device=device),
            cache=_cache(args),
            scheduler=_part(config.SchedulerConfig, args, max_num_batched_tokens=step_tokens),
            speculative=_speculation(args.speculative_config),
        ),
        requests=_requests(args),
        doors=_doors(args) if isinstance(args, ServerArgs) else config.DoorConfig(),
        router=_part(config.RouterConfig, args),
        stats=_part(config.StatsConfig, args),
        deployment=_part(config.DeploymentConfig, args),
    )


def _part(kind: type[Part], args: EngineArgs, **values: Any) -> Part:
    """A config whose other fields take the arguments of the same name."""
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in values and hasattr(args, field.name):
            values[field.name] = getattr(args, field.name)
    return kind(**values)


def _cache(args: EngineArgs) -> config.CacheConfig:
    for name in ("kv_offloading_size", "kv_cache_dir", "prefill_replicas"):
        if getattr(args, name) and not args.enable_prefix_caching:
            raise ConfigError(f"{name} needs enable_prefix_caching, since it moves cached pages")
    for name, needed in _NEEDS.items():
        if getattr(args, name) != getattr(EngineArgs, name) and not getattr(args, needed):
            raise ConfigError(f"{name} needs {needed}")
    # The ranks' working directories are not ours.
    folder = args.kv_cache_dir and os.path.abspath(os.path.expanduser(args.kv_cache_dir))
    kv_dtype = _dtype(args.kv_cache_dtype)
    return _part(config.CacheConfig, args, kv_cache_dtype=kv_dtype, kv_cache_dir=folder)


def _dtype(name: str) -> str:
    return _DTYPE_ALIASES.get(name, name)


def _device(args: EngineArgs) -> config.Device:
    if args.device == "cuda" and (args.address or "RAY_ADDRESS" in os.environ):
        return "cuda"  # the GPUs may all be on other nodes; each rank checks its own
    try:
        return choose_device(args.device)
    except (RuntimeError, ValueError) as error:
        raise ConfigError(str(error)) from None


def _check_audits(args: EngineArgs, device: config.Device) -> None:
    """An audit compares bits from different batches, so any that vary would raise false alarms."""
    if args.audit_fraction and args.kernel_backend == "reference":
        raise ConfigError(
            "audit_fraction cannot be honoured with kernel_backend='reference', whose bits "
            "change with the batch"
        )
    if args.audit_fraction and device == "cuda" and not args.deterministic:
        raise ConfigError(
            "on CUDA, audit_fraction needs deterministic (--deterministic): without it a reply's "
            "bits change with the batch"
        )


def _step_tokens(device: config.Device) -> int:
    if device == "cuda":
        return default_step_tokens()
    return config.SchedulerConfig.max_num_batched_tokens


def _hints(args: EngineArgs, device: config.Device, lora: config.LoraConfig | None) -> list[str]:
    """A line for the log on each option that was given and has no effect."""
    hints = hints_in(args) + pictures.hints(args)
    if device == "cpu":
        hints += [
            f"{name} has no effect on a CPU: {reason}"
            for name, reason in _CUDA_ONLY.items()
            if getattr(args, name) and was_set(args, name)
        ]
    is_native_cpu = device == "cpu" and args.kernel_backend != "reference"
    if args.pack_weights and was_set(args, "pack_weights") and not is_native_cpu:
        hints.append("pack_weights has no effect: only the native CPU kernels pack weights")
    if isinstance(args, ServerArgs) and args.min_replicas != 0:
        is_set = args.idle_timeout_s != config.DeploymentConfig.idle_timeout_s
        hints += [f"idle_timeout_s has no effect on {args.model} without min_replicas=0"] * is_set
    room = config.LoraConfig(args.max_loras, args.max_lora_rank)
    if lora is None and room != config.LoraConfig():
        hints.append("max_loras and max_lora_rank have no effect without enable_lora")
    return hints


def _speculation(given: dict[str, Any] | None) -> config.SpeculativeConfig | None:
    if given is None:
        return None
    asked: _Speculation = convert("speculative_config", given, _Speculation)
    model = None if asked.model in ("ngram", "[ngram]") else asked.model
    named = asked.method or ("draft_model" if model else "ngram")
    method = "mtp" if named in get_args(_FamilyMtp) else cast(config.SpeculationMethod, named)
    if method != "mtp" and (method == "ngram") != (model is None):
        raise ConfigError(
            "speculative_config: eagle3 or draft_model needs a model, and ngram takes none"
        )
    if method != "ngram" and (asked.prompt_lookup_min or asked.prompt_lookup_max):
        raise ConfigError("speculative_config: prompt_lookup_min and _max are for ngram only")
    default = config.SpeculativeConfig()
    longest = asked.prompt_lookup_max or max(
        default.prompt_lookup_max, asked.prompt_lookup_min or 1
    )
    shortest = asked.prompt_lookup_min or min(default.prompt_lookup_min, longest)
    if shortest > longest:
        raise ConfigError(
            f"speculative_config: prompt_lookup_min={shortest} is above prompt_lookup_max={longest}"
        )
    count = asked.num_speculative_tokens or default.num_speculative_tokens
    return config.SpeculativeConfig(method, model, count, shortest, longest)


def _lora(args: EngineArgs) -> config.LoraConfig | None:
    taken, modules = {*(listed(args.served_model_name) or (args.model,))}, []
    for entry in listed(args.lora_modules):
        name, _, place = entry.partition("=")
        if not (name and place):
            raise ConfigError(f"lora_modules: expected NAME=PATH, got {entry!r:.200}")
        if name in taken:
            raise ConfigError(f"lora_modules: the name {name!r} is in use already")
        taken.add(name)
        modules.append((name, place_of(place)))
    if not (args.enable_lora or modules):
        return None
    return _part(config.LoraConfig, args, max_rank=args.max_lora_rank, modules=tuple(modules))


def _requests(args: EngineArgs) -> config.RequestConfig:
    part = _part(
        config.RequestConfig,
        args,
        served_model_names=tuple(listed(args.served_model_name)),
        allowed_media_domains=tuple(listed(args.allowed_media_domains)),
        allowed_local_media_path=pictures.media_folder(args),
        **with_texts({name: getattr(args, name) for name in (*TEXTS, *TEXT_FILES)}),
    )
    check_request_config(part)
    return part


def _doors(args: ServerArgs) -> config.DoorConfig:
    api_key = api_key_or_default(args.api_key)
    if api_key is None and args.tenants is None and os.environ.get("VLLM_API_KEY"):
        logger.warning("VLLM_API_KEY is not read, so the server is open. Set LOCKSTEP_API_KEY.")
    admin_key = args.admin_key or os.environ.get("LOCKSTEP_ADMIN_KEY") or None
    source = None
    if args.tenants is not None:
        from lockstep.options.tenants_file import TenantsFile  # imports YAML

        source = TenantsFile.beside(args.tenants, api_key, admin_key)
    if args.spread_api_servers and (args.api_server_count < 2 or args.host not in _EVERY_ADDRESS):
        raise ConfigError(
            "spread_api_servers needs an api_server_count above 1, and a host that every node "
            "has: 0.0.0.0 or ::"
        )
    # The router's working directory is not ours.
    files = {
        name: os.path.abspath(os.path.expanduser(path))
        for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
        if (path := getattr(args, name))
    }
    return _part(
        config.DoorConfig,
        args,
        api_key=api_key,
        admin_key=admin_key,
        tenants=source and source.read(),
        tenant_source=source,
        allowed_origins=tuple(listed(args.allowed_origins)),
        **files,
    )
