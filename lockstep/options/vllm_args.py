"""vLLM's engine arguments that are not Lockstep's: each is renamed, explained or refused."""

import re
from collections.abc import Container
from decimal import Decimal
from typing import Any

import msgspec

from lockstep.protos.errors import ConfigError

RENAMED = {"data_parallel_size": "replicas"}

# vLLM's short forms for keys of `speculative_config`, and then those of its older releases.
_SPECULATIVE = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
}

_TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens")
_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}

_RAY = "one rank runs in this process, and more run on Ray"
_GRAPHS = "steps are always replayed, at any sequence length"
_OVERLAP = "output is always processed while the next step runs"

# Tuning for machinery that Lockstep does not have. No value changes a reply, so all are accepted.
HINTS = {
    "swap_space": "preempted sequences are recomputed, not swapped",
    "preemption_mode": "preempted sequences are recomputed",
    "distributed_executor_backend": _RAY,
    "worker_use_ray": _RAY,
    "engine_use_ray": _RAY,
    "max_seq_len_to_capture": _GRAPHS,
    "max_context_len_to_capture": _GRAPHS,
    "max_cudagraph_capture_size": "the sizes of CUDA graphs follow max_num_seqs",
    "compilation_config": "models are not compiled",
    "optimization_level": "models are not compiled",
    "data_parallel_backend": _RAY,
    "enable_expert_parallel": "every rank holds some columns of every expert",
    "safetensors_load_strategy": "tensors are mapped one at a time",
    "prefix_caching_hash_algo": "pages are keyed by SHA-256",
    "max_parallel_loading_workers": "each rank reads only its share of the weights",
    "max_cpu_loras": "an adapter that is not in a slot is read again from its files",
    "fully_sharded_loras": "adapters are divided as the matrices that they adapt are",
    "weight_transfer_config": "enable_training_routes serves every way of sending weights",
    "use_tqdm_on_load": "loading shows no progress bar",
    "use_v2_block_manager": "there is one page pool",
    "num_scheduler_steps": "every step is scheduled",
    "async_scheduling": _OVERLAP,
    "disable_async_output_proc": _OVERLAP,
    "disable_log_requests": "requests are logged only under enable_log_requests",
    "collect_detailed_traces": "every span has the model's forward and execute times",
    "disable_cascade_attn": "there is no cascade attention",
    "enable_reasoning": "reasoning_parser is enough",
    "enable_prompt_tokens_details": "usage always has them",
    "enable_request_id_headers": "every reply has X-Request-Id",
    "enable_server_load_tracking": "/load is always served",
    "enable_tokenizer_info_endpoint": "/tokenizer_info is always served",
    "disable_frontend_multiprocessing": "the doors are in the router's process",
    "disable_fastapi_docs": "no documentation is served",
    "uvicorn_log_level": "set LOCKSTEP_LOGGING_LEVEL",
    "disable_uvicorn_access_log": "there is no access log",
}

_POOLING = ("embed", "embedding", "classify", "score")
_SERVER_ONLY = "it is an option of `lockstep serve`"

# The values that describe what Lockstep does, and what to do instead of any other.
FIXED: dict[str, tuple[tuple[object, ...], str]] = {
    "tokenizer_mode": (("auto", "hf"), "leave it out: the model's fast tokenizer is used"),
    "reasoning_config": ((), "leave it out: a thought's markers are those of reasoning_parser"),
    "skip_tokenizer_init": ((False,), "pass token ids and SamplingParams(detokenize=False)"),
    "enable_chunked_prefill": ((True,), "raise max_num_batched_tokens to keep prompts whole"),
    "guided_decoding_backend": (("auto", "guidance"), "leave it out: llguidance is used"),
    "structured_outputs_config": (
        ({"backend": "auto"}, {"backend": "guidance"}),
        "llguidance is used; pass reasoning_parser by itself",
    ),
    "logits_processors": (
        ([],),
        "use logit_bias, allowed_token_ids, bad_words or structured_outputs in SamplingParams",
    ),
    "scheduling_policy": (("priority", "fcfs"), "give requests a priority, or none for fcfs"),
    "chat_template_content_format": (
        ("auto", "string"),
        "leave it out: a template that reads only parts gets them, and any other one string",
    ),
    "default_chat_template_kwargs": (({},), "send chat_template_kwargs with each request"),
    "shutdown_timeout": ((), "use shutdown_timeout_s"),
    "response_role": (("assistant",), "leave it out"),
    "model_impl": (("auto", "vllm"), "use a model of a supported family"),
    "root_path": (("",), _SERVER_ONLY),
    "enable_force_include_usage": ((False,), _SERVER_ONLY),
    "return_tokens_as_token_ids": ((False,), _SERVER_ONLY),
    "lora_dtype": (("auto",), "leave it out"),
    "enable_sleep_mode": ((False, True), "a model can always sleep"),
    "hf_token": ((), "set HF_TOKEN in the environment"),
    "code_revision": ((), "use revision or tokenizer_revision"),
    "config_format": (("auto", "hf"), "use a checkpoint with a config.json"),
    "kv_cache_memory_bytes": ((), "use num_gpu_blocks_override or gpu_memory_utilization"),
    "kv_offloading_backend": (("native",), "leave it out, and use kv_cache_dir for a disk"),
    "kv_transfer_config": ((), "use prefill_replicas, kv_offloading_size or kv_cache_dir"),
    "max_num_queued_reqs": ((), "use max_queued_requests, which counts only those that wait"),
    "max_num_queued_tokens": ((), "use max_queued_tokens, which counts only those that wait"),
    "task": (("auto", "generate", *_POOLING), "use runner"),
    "convert": (("auto", "none", *_POOLING), "use runner"),
}

NAMES = (*RENAMED, *_SPECULATIVE, *HINTS, *FIXED, "rope_theta")

# As flags these take no value, so the word after one is not theirs.
SWITCHES = frozenset(name for name in NAMES if name.startswith(("enable_", "disable_", "use_"))) | {
    "async_scheduling",
    "engine_use_ray",
    "fully_sharded_loras",
    "return_tokens_as_token_ids",
    "skip_tokenizer_init",
    "worker_use_ray",
}


def translate(given: dict[str, Any], own: Container[str]) -> tuple[dict[str, Any], list[str]]:
    """Lockstep's options from these, and a line for the log on each hint among them.

    The `own` names are left alone: a server has a few that are fixed choices for an engine.
    """
    options = {name: value for name, value in given.items() if name in own or name not in NAMES}
    options |= {name: _token_count(options[name]) for name in _TOKEN_COUNTS if name in options}
    if str(options.get("max_model_len")) in ("-1", "auto"):  # the most that fits, as by default
        del options["max_model_len"]
    if isinstance(modules := options.get("lora_modules"), str | list):
        is_one = isinstance(modules, str)
        options["lora_modules"] = _lora_module(modules) if is_one else [*map(_lora_module, modules)]
    hints = []
    for name, value in given.items():
        if value is None or name in own or name not in NAMES:
            continue
        if name in RENAMED:
            if options.get(RENAMED[name]) not in (None, value):
                raise ConfigError(f"{name} is another name for {RENAMED[name]}; give only one")
            options[RENAMED[name]] = value
        elif name in HINTS:
            hints.append(f"{name} has no effect: {HINTS[name]}")
        elif name in FIXED:
            accepted, advice = FIXED[name]
            if value not in accepted:
                shown = "" if name == "hf_token" else f"={value!r:.80}"
                raise ConfigError(f"{name}{shown} is not supported: {advice}")
            if name in ("task", "convert") and value in ("generate", *_POOLING):
                options.setdefault("runner", "generate" if value == "generate" else "pooling")
        else:
            parent = "speculative_config" if name in _SPECULATIVE else "hf_overrides"
            if isinstance(keys := options.get(parent) or {}, dict):  # or else it is refused later
                options[parent] = {**keys, _SPECULATIVE.get(name, name): value}
    return options, hints


class _LoraModule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # only a label, and here always the served model's


def _lora_module(entry: object) -> object:
    """NAME=PATH for an adapter that is given as a JSON object."""
    try:
        if isinstance(entry, str) and entry.lstrip().startswith("{"):
            entry = msgspec.json.decode(entry)
        if not isinstance(entry, dict):
            return entry
        module = msgspec.convert(entry, _LoraModule)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"lora_modules: {error!s:.200}") from None
    if "=" in module.name:
        raise ConfigError(f"lora_modules: the name {module.name!r:.200} must not hold a =")
    return f"{module.name}={module.path}"


def _token_count(value: object) -> object:
    """vLLM reads "32k" as 32,000 and "32K" as 32,768."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value)):
        return int(Decimal(match[1]) * _UNITS[match[2]])
    return value
