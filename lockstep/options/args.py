"""Every option, once: the Python arguments, the flags and the keys of a config file.

A new option is a field here and a field of the same name in its part's config, in
`protos/config.py`. Its flag, its checks and its way to that config follow from the two.
"""

import dataclasses
import difflib
import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from msgspec import Meta

from lockstep.options import vllm_args
from lockstep.options.flags import add_script_flags, flags_of
from lockstep.options.kinds import SECRETS, convert, option_types
from lockstep.protos import config
from lockstep.protos.errors import ConfigError

T = TypeVar("T")

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Ranks = Annotated[int, Meta(ge=1, le=1024)]
Groups = Annotated[int, Meta(ge=1, le=256)]
GroupsOrNone = Annotated[int, Meta(ge=0, le=256)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
DTypeName = Literal["auto", "float32", "float", "bfloat16", "float16", "half"]


def option(default: T, text: str, *flags: str) -> T:
    """A field with its help text and any further flags."""
    return dataclasses.field(default=default, metadata={"help": text, "flags": flags})


@dataclass(init=False, repr=False)
class EngineArgs:
    """What to load and how to run it. Takes vLLM's arguments too, or refuses them by name."""

    model: str = option("", "a model on the Hugging Face hub, or a folder")
    tokenizer: str | None = option(None, "where the tokenizer is, if not with the model")
    revision: str | None = option(None, "a branch, tag or commit of the model")
    tokenizer_revision: str | None = option(None, "a branch, tag or commit of the tokenizer")
    download_dir: str | None = option(None, "where downloads are kept")
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = option(
        "auto", "the weight files to read; dummy makes random weights"
    )
    trust_remote_code: bool = option(False, "let the model's own tokenizer code run")
    dtype: DTypeName = option("auto", "the type of the weights; auto is the checkpoint's")
    quantization: Literal[config.Quantization, config.StoredQuantization] | None = option(
        None, "int8 or int4 quantizes at load; a quantized checkpoint is detected", "-q"
    )
    runner: config.Runner = option("auto", "to generate, or to pool; auto asks the checkpoint")
    pooler_config: dict[str, Any] | None = option(
        None, 'how to pool, as JSON: {"pooling_type": "CLS", "use_activation": true}'
    )
    tiktoken_encoding: str | None = option(
        None, "read token ids to embed as this encoding's; LangChain sends cl100k_base"
    )
    max_model_len: Count | None = option(None, "the longest prompt plus reply, in tokens")
    hf_overrides: dict[str, Any] | None = option(None, "keys to replace in config.json, as JSON")
    rope_scaling: dict[str, Any] | None = option(None, "replaces the model's RoPE scaling, as JSON")

    tensor_parallel_size: Ranks = option(1, "processes (ranks) that divide each layer", "-tp")
    pipeline_parallel_size: Ranks = option(1, "stages that divide the layers", "-pp")
    replicas: GroupsOrNone = option(1, "groups, each with a copy of the model", "-dp")
    prefill_replicas: Annotated[int, Meta(ge=0, le=256)] = option(
        0, "further groups that compute only long prompts, and hand on their pages"
    )
    prefill_tensor_parallel_size: Ranks | None = option(None, "their -tp; else that of the others")
    prefill_min_tokens: Count | None = option(
        None, "uncached tokens from which a prompt goes to them; unless set, half a step"
    )
    address: str | None = option(None, "a running Ray; else RAY_ADDRESS, else a local one")
    placement_timeout_s: Annotated[float, Meta(ge=1, le=365 * 86_400)] = option(
        config.DeploymentConfig.placement_timeout_s, "how long a group waits for Ray's resources"
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto is cuda where there is a GPU")
    num_threads: Ranks | None = option(None, "CPU threads per rank; else its share of the cores")
    pack_weights: bool = option(True, "on a CPU, hold 16-bit weights losslessly in about 12 bits")
    kernel_backend: Literal["auto", "reference"] = option(
        "auto", "reference runs plain PyTorch, to check a result"
    )
    attention_backend: str | None = option(
        None, "on CUDA, the attention kernels: auto, triton_attn, flash_attn or torch"
    )
    deterministic: bool = option(False, "on CUDA, the same tokens whatever the batch")
    enforce_eager: bool = option(False, "on CUDA, use no CUDA graphs")
    disable_custom_all_reduce: bool = option(False, "on CUDA, use NCCL for every all-reduce")
    cpu_offload_gb: Annotated[float, Meta(ge=0, le=1e6)] = option(
        0.0, "on CUDA, GiB of weights per rank to keep in host memory"
    )

    block_size: Annotated[int, Meta(ge=1, le=1024)] = option(
        config.CacheConfig.block_size, "tokens in a KV page"
    )
    kv_cache_dtype: Literal[DTypeName, "fp8", "fp8_e4m3", "fp8_e5m2"] = option(
        "auto", "the type of the KV cache; fp8 holds twice the tokens of 16 bits"
    )
    num_gpu_blocks_override: Count | None = option(None, "the number of KV pages, on any device")
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = option(
        config.CacheConfig.gpu_memory_utilization, "on CUDA, the share of GPU memory to use"
    )
    enable_prefix_caching: bool = option(True, "reuse the pages of prompts seen before")
    kv_offloading_size: Annotated[float, Meta(ge=0, le=1e6)] = option(
        0.0, "GiB of host memory in which each group keeps evicted KV pages"
    )
    kv_cache_dir: Annotated[str, Meta(min_length=1)] | None = option(
        None, "a folder that keeps KV pages through evictions and restarts"
    )
    kv_cache_dir_size: Annotated[float, Meta(gt=0, le=1e6)] = option(
        config.CacheConfig.kv_cache_dir_size, "GiB that the folder may hold, whoever shares it"
    )
    max_num_seqs: Annotated[int, Meta(ge=1, le=16_384)] = option(
        config.SchedulerConfig.max_num_seqs, "sequences in one step"
    )
    max_num_batched_tokens: Annotated[int, Meta(ge=1, le=1_048_576)] | None = option(
        None, "tokens in one step; unless set, 512 on a CPU, 2048 on a GPU and 8192 from an H100 up"
    )
    speculative_config: dict[str, Any] | None = option(
        None, 'speculation, as JSON: {"method": "ngram" or "mtp"}, or {"model": DRAFT or EAGLE3}'
    )
    audit_fraction: Annotated[float, Meta(ge=0, le=1)] = option(
        0.0, "the share of replies to compute again, on another group if any, and compare"
    )

    enable_lora: bool = option(False, "make room for LoRA adapters")
    lora_modules: list[str] | str | None = option(None, "adapters to serve, each as NAME=PATH")
    max_loras: Annotated[int, Meta(ge=1, le=256)] = option(
        config.LoraConfig.max_loras, "different adapters in one batch"
    )
    max_lora_rank: Annotated[int, Meta(ge=1, le=512)] = option(
        config.LoraConfig.max_rank, "the highest rank that an adapter may have"
    )

    limit_mm_per_prompt: dict[str, Any] | None = option(
        None,
        f'the most pictures in a prompt, as JSON: {{"image": {config.ModelConfig.max_pictures}}}',
    )
    language_model_only: bool = option(False, "take no pictures, and load no vision tower")
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, 'settings of the image processor to replace, as JSON: {"max_pixels": 1003520}'
    )
    allowed_media_domains: list[str] | str | None = option(
        None, "hosts, perhaps with ports, from which pictures' URLs may be fetched; else none"
    )
    allowed_local_media_path: str | None = option(
        None, "a folder under which pictures' file: URLs may be read; else none"
    )
    max_picture_memory_mib: Annotated[float, Meta(ge=1, le=2**20)] = option(
        config.RequestConfig.max_picture_memory_mib,
        "memory for the resized pictures of requests in flight; further requests wait",
    )

    seed: Annotated[int, Meta(ge=0)] | None = option(None, "seeds the requests that bring none")
    generation_config: Literal["auto", "vllm"] = option(
        "auto", "whose sampling defaults apply: the model's, or vLLM's"
    )
    override_generation_config: dict[str, Any] | None = option(
        None, 'sampling defaults to replace, as JSON: {"temperature": 0.5}'
    )
    served_model_name: list[str] | str | None = option(None, "the names that clients may use")
    chat_template: str | None = option(None, "a Jinja chat template, or a file that holds one")
    max_logprobs: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = option(
        config.RequestConfig.max_logprobs,
        "the most top logprobs that a request may ask for; -1 is all",
    )
    logprobs_mode: config.LogprobsMode = option(
        config.RequestConfig.logprobs_mode,
        "what logprobs hold; processed_logprobs are of the distribution that was sampled",
    )
    enable_auto_tool_choice: bool = option(
        False, "allow calls beside structured output on every family of models"
    )
    tool_call_parser: str | None = option(
        None, "the model's format for tool calls, such as hermes, or none (default: its template's)"
    )
    reasoning_parser: str | None = option(
        None, "split off the model's thinking: auto for its template's format, a name, or none"
    )
    enable_relay_attention: bool = option(False, "pin the system prompt in the cache")
    sys_prompt: str | None = option(None, "a system prompt to put before every text prompt")
    sys_schema: str | None = option(None, "a text with {__SYS_PROMPT} and then {__USR_PROMPT}")
    sys_prompt_file: str | None = option(None, "a file that holds sys_prompt")
    sys_schema_file: str | None = option(None, "a file that holds sys_schema")
    disable_log_stats: bool = option(False, "do not log throughput every 5 seconds")
    enable_log_requests: bool = option(False, "log each request, with its prompt")
    max_log_len: Annotated[int, Meta(ge=0, le=65_536)] = option(
        config.RequestConfig.max_log_len, "characters or token ids of a prompt to log"
    )
    otlp_traces_endpoint: str | None = option(
        None, "an OpenTelemetry collector for requests' spans"
    )

    def __init__(self, /, model: str | os.PathLike[str] = "", **options: Any) -> None:
        known = option_types(type(self))
        options, self._hints = vllm_args.translate({"model": model, **options}, known)
        self._given = frozenset(options)
        self._defaulted = frozenset(name for name, value in options.items() if value is None)
        for name, value in options.items():
            if name not in known:
                close = difflib.get_close_matches(name, [*known, *vllm_args.NAMES], n=1)
                advice = f"; did you mean {close[0]}?" if close else ""
                raise ConfigError(f"unknown option {name!r:.200}{advice}")
            if value is not None:  # vLLM's scripts pass None for "the default"
                setattr(self, name, value)
        validate(self)

    def __repr__(self) -> str:
        shown = (
            f"{f.name}={'...' if f.name in SECRETS else repr(getattr(self, f.name))}"
            for f in dataclasses.fields(self)
            if getattr(self, f.name) != f.default
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    @classmethod
    def add_cli_args(cls, parser: Any) -> Any:
        """Add a flag for every option to an `argparse` parser."""
        add_script_flags(parser, cls)
        return parser

    @classmethod
    def from_cli_args(cls, args: Any) -> Self:
        """The options in what that parser returned."""
        return cls(**flags_of(args, cls))


@dataclass(init=False, repr=False)
class AsyncEngineArgs(EngineArgs):
    """`EngineArgs`, under the name that vLLM's `AsyncLLMEngine` takes."""


@dataclass(init=False, repr=False)
class ServerArgs(EngineArgs):
    """`EngineArgs`, and the options of `lockstep serve`."""

    host: str = option(config.DoorConfig.host, "the server's address")
    port: Port = option(config.DoorConfig.port, "the HTTP port; 0 takes a free one")
    grpc_port: Port = option(config.DoorConfig.grpc_port, "the gRPC port; 0 takes a free one")
    api_key: Annotated[str, Meta(min_length=1)] | None = option(
        None, "the Bearer key that clients must send; else LOCKSTEP_API_KEY"
    )
    admin_key: Annotated[str, Meta(min_length=1)] | None = option(
        None, "the only key that may scale, deploy or stop; else LOCKSTEP_ADMIN_KEY"
    )
    tenants: Annotated[str, Meta(min_length=1)] | None = option(
        None, "a YAML file of tenants, with their keys and limits; read again when it changes"
    )
    api_server_count: Annotated[int, Meta(ge=1, le=256)] = option(
        1, "processes that share the ports, and the parsing, tokenizing and streaming", "-asc"
    )
    spread_api_servers: bool = option(False, "put those processes on the Ray's nodes in turn")
    public_metrics: bool = option(False, "serve /metrics without the key")
    enable_training_routes: bool = option(
        False, "serve the routes that change weights and adapters, and that pause and sleep"
    )
    strict_fields: bool = option(
        False, "refuse a field that would be ignored, such as an unknown one"
    )
    enable_force_include_usage: bool = option(False, "put usage in each event of a completion")
    return_tokens_as_token_ids: bool = option(False, "the default of the field of this name")
    enable_per_request_metrics: bool = option(False, "put its own timings in each completion")
    root_path: Annotated[str, Meta(pattern=r"^(/[A-Za-z0-9._~-]+)*/?\Z")] = option(
        "", "a prefix, such as /llm, under which every route is served as well"
    )
    allowed_origins: list[str] | str | None = option(None, "web origins that may call the API")
    ssl_certfile: str | None = option(None, "a PEM certificate chain: HTTP and gRPC then use TLS")
    ssl_keyfile: str | None = option(None, "its private key")
    ssl_ca_certs: str | None = option(
        None, "the authorities that sign the other side's certificates; a server then requires one"
    )

    name: str = option(
        config.DeploymentConfig.name, "tells this server from others on the same Ray"
    )
    detach: bool = option(False, "leave the server running on the Ray at --address")
    dashboard_port: Port | None = option(None, "start the local Ray's dashboard on this port")
    models: list[dict[str, Any]] | None = option(
        None, "several models in place of MODEL, as a JSON list of their options"
    )
    min_replicas: GroupsOrNone | None = option(
        None, "scale down no further than this; with 0, an idle model has no group"
    )
    max_replicas: Groups | None = option(None, "scale up under load, as far as this")
    idle_timeout_s: Seconds = option(
        config.DeploymentConfig.idle_timeout_s, "with --min-replicas 0, how long counts as idle"
    )
    drain_timeout_s: Seconds = option(
        config.DeploymentConfig.drain_timeout_s,
        "how long running requests get when their model is replaced or undeployed",
    )
    shutdown_timeout_s: Annotated[float, Meta(ge=0, le=86_400)] = option(
        config.DeploymentConfig.shutdown_timeout_s, "how long running requests get at a stop"
    )

    max_queued_requests: Count = option(
        config.RouterConfig.max_queued_requests, "requests that may wait; more are refused"
    )
    max_queued_tokens: Count = option(
        config.RouterConfig.max_queued_tokens, "prompt tokens that may wait; more are refused"
    )
    routing_policy: Literal["cache_aware", "least_loaded", "round_robin"] = option(
        config.RouterConfig.routing_policy, "how a request's group is chosen"
    )
    heartbeat_timeout_s: Annotated[float, Meta(ge=1, le=86_400)] = option(
        config.RouterConfig.heartbeat_timeout_s, "a group silent this long is rebuilt"
    )
    step_timeout_s: Seconds = option(
        config.RouterConfig.step_timeout_s, "a group whose step takes this long is rebuilt"
    )
    failover_timeout_s: Seconds = option(
        config.RouterConfig.failover_timeout_s, "how long requests wait while no group can serve"
    )
    metrics_prefix: Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,62}\Z")] = option(
        config.StatsConfig.metrics_prefix, "what metric names start with; vllm for its dashboards"
    )
    response_store_mib: Annotated[float, Meta(ge=0, le=2**20)] = option(
        config.DoorConfig.response_store_mib, "memory for the Responses API's store; 0 keeps none"
    )
    response_store_ttl_s: Annotated[float, Meta(gt=0, le=365 * 86_400)] = option(
        config.DoorConfig.response_store_ttl_s, "how long a stored response is kept"
    )


def validate(args: EngineArgs) -> None:
    """Check every option's type and range. Run again at start, since fields may be set."""
    for name, kind in option_types(type(args)).items():
        setattr(args, name, convert(name, getattr(args, name), kind))


def hints_in(args: EngineArgs) -> list[str]:
    """A line for the log on each of vLLM's hints that was given."""
    return list(args._hints)


def given_in(args: EngineArgs) -> dict[str, Any]:
    """The options that the caller gave, checked and under their own names."""
    given = {name: vars(args).get(name) for name in args._given - args._defaulted}
    return {name: value for name, value in given.items() if value or name != "model"}


def was_set(args: EngineArgs, name: str) -> bool:
    """Whether the caller gave this option, even at its default, or changed it later."""
    return name in args._given or getattr(args, name) != getattr(EngineArgs, name)


def picked_model(args: EngineArgs) -> str | None:
    """Which of a running cluster's models `served_model_name` asks for, if it is set."""
    names = args.served_model_name
    return names if isinstance(names, str) else next(iter(names or ()), None)


def api_key_or_default(given: str | None) -> str | None:
    """The key that was given, or else the environment's."""
    return given or os.environ.get("LOCKSTEP_API_KEY") or None
