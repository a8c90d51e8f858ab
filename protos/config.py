"""Small frozen configs, one per part. `lockstep.EngineArgs` validates flags and makes them."""

from dataclasses import dataclass, field
from typing import Literal

from lockstep.protos.tenants import TenantSource, TenantTable

DType = Literal["float32", "bfloat16", "float16"]
KVDType = Literal[DType, "fp8_e4m3", "fp8_e5m2"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
Device = Literal["cpu", "cuda"]
# A prefill group computes long prompts, and hands each on after its first token.
Role = Literal["decode", "prefill"]
Quantization = Literal["int8", "int4"]
Runner = Literal["auto", "generate", "pooling"]
DraftHeadKind = Literal["mtp", "eagle3"]
SpeculationMethod = Literal["ngram", "draft_model", DraftHeadKind]
# These only state what a checkpoint is. vLLM's names for its Marlin kernels mean the same.
StoredQuantization = Literal[
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "compressed-tensors",
    "fp8",
    "fbgemm_fp8",
    "mxfp4",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mxfp8",
    "modelopt_mixed",
]


# How long a group that stops may go on writing pages to `kv_cache_dir`.
FLUSH_TIMEOUT_S = 20.0


@dataclass(frozen=True)
class LoraConfig:
    """Room for LoRA adapters, and those that are served by name."""

    max_loras: int = 4  # in one batch
    max_rank: int = 16
    modules: tuple[tuple[str, str], ...] = ()  # each a name, and a folder or a name on the hub


@dataclass(frozen=True)
class ModelConfig:
    """Which model to load, as the user named it."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    download_dir: str | None = None
    dtype: DType | Literal["auto"] = "auto"
    quantization: Quantization | StoredQuantization | None = None
    max_model_len: int | None = None
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = "auto"
    trust_remote_code: bool = False
    # Replaces keys of the checkpoint's config.json, `rope_scaling` among them.
    hf_overrides: dict[str, object] = field(default_factory=dict)
    lora: LoraConfig | None = None
    # "vllm" leaves out the sampling defaults of generation_config.json; overrides replace keys.
    generation_config: Literal["auto", "vllm"] = "auto"
    override_generation_config: dict[str, object] | None = None
    runner: Runner = "auto"
    pooler_config: dict[str, object] | None = None  # replaces what the checkpoint says
    max_pictures: int = 256  # in one prompt; with 0, a vision tower is not loaded
    # After an update, every file in this folder holds weights, and those of `model` are not read.
    weights_dir: str | None = None
    mm_processor_kwargs: dict[str, object] | None = None  # replaces the image processor's settings


@dataclass(frozen=True)
class DeviceConfig:
    """Where and how kernels run."""

    device: Device = "cpu"
    kernel_backend: Literal["auto", "reference"] = "auto"
    # Per rank. None divides the CPUs that the process may use among the ranks of its host.
    num_threads: int | None = None
    pack_weights: bool = True
    attention_backend: str | None = None
    deterministic: bool = False
    enforce_eager: bool = False
    disable_custom_all_reduce: bool = False
    cpu_offload_gb: float = 0.0


@dataclass(frozen=True)
class CacheConfig:
    """The pool of KV pages."""

    block_size: int = 16
    kv_cache_dtype: KVDType | Literal["auto"] = "auto"
    num_gpu_blocks_override: int | None = None
    gpu_memory_utilization: float = 0.92
    enable_prefix_caching: bool = True
    kv_offloading_size: float = 0.0  # GiB of host memory for each group
    kv_cache_dir: str | None = None  # an absolute path
    kv_cache_dir_size: float = 32.0  # GiB, for all that share the folder

    @property
    def has_tiers(self) -> bool:
        """Whether pages are kept outside the pool too."""
        return bool(self.kv_offloading_size or self.kv_cache_dir)

    def dtype_on(self, device: Device, model_dtype: DType) -> KVDType:
        """The type of cached K and V."""
        if self.kv_cache_dtype != "auto":
            return self.kv_cache_dtype
        # CPU activations are f32, of which float16 keeps three more bits than bfloat16.
        return "float16" if device == "cpu" and model_dtype != "float32" else model_dtype


@dataclass(frozen=True)
class SchedulerConfig:
    """The size of one step."""

    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512


@dataclass(frozen=True)
class SpeculativeConfig:
    """Drafting by n-gram lookup, by `model`, or by a head, which for MTP is the served model's."""

    method: SpeculationMethod = "ngram"
    model: str | None = None
    num_speculative_tokens: int = 4
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4


@dataclass(frozen=True)
class GroupConfig:
    """All that one group needs besides its model."""

    tensor_parallel_size: int = 1
    device: DeviceConfig = DeviceConfig()
    cache: CacheConfig = CacheConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    speculative: SpeculativeConfig | None = None
    pipeline_parallel_size: int = 1
    audit_fraction: float = 0.0  # of the replies; above 0, a group makes room for audits

    @property
    def ranks(self) -> int:
        """Each stage of the pipeline has `tensor_parallel_size` of them."""
        return self.tensor_parallel_size * self.pipeline_parallel_size


@dataclass(frozen=True)
class RequestConfig:
    """The request layer: names, templates, parsers, seeds, and what it tells of requests."""

    # The first is the name in replies and metrics. Empty means the model's own name.
    served_model_names: tuple[str, ...] = ()
    seed: int | None = None
    chat_template: str | None = None  # the template's text
    max_logprobs: int = 20
    logprobs_mode: LogprobsMode = "raw_logprobs"
    tool_call_parser: str | None = None
    enable_auto_tool_choice: bool = False
    reasoning_parser: str | None = None
    sys_prompt: str | None = None
    sys_schema: str | None = None
    enable_relay_attention: bool = False
    # Requests may bring a template or an adapter's path. Only for the process that started it.
    trusted_clients: bool = False
    enable_log_requests: bool = False
    max_log_len: int = 1000
    otlp_traces_endpoint: str | None = None
    allowed_media_domains: tuple[str, ...] = ()  # hosts, each perhaps with a port
    allowed_local_media_path: str | None = None  # absolute
    max_picture_memory_mib: float = 1024.0  # for the resized pictures of the requests in flight
    tiktoken_encoding: str | None = None  # the token ids that come to be pooled are this one's

    def names_of(self, model: str) -> tuple[str, ...]:
        """The names that a model is served under, given its own."""
        return self.served_model_names or (model,)


@dataclass(frozen=True)
class DoorConfig:
    """The public gRPC and HTTP listeners. Port 0 takes a free port."""

    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 50051
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    tenants: TenantTable | None = None  # those in force
    tenant_source: TenantSource | None = None
    api_server_count: int = (
        1  # above 1, each door is a process of its own, and they share the ports
    )
    spread_api_servers: bool = False  # over the nodes of the Ray
    public_metrics: bool = False
    enable_training_routes: bool = False
    strict_fields: bool = False
    enable_force_include_usage: bool = False
    return_tokens_as_token_ids: bool = False
    enable_per_request_metrics: bool = False
    response_store_mib: float = 256.0
    response_store_ttl_s: float = 86_400.0
    root_path: str = ""
    allowed_origins: tuple[str, ...] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None  # when set, clients must present a certificate


@dataclass(frozen=True)
class RouterConfig:
    """Admission, routing and failover."""

    max_queued_requests: int = 16_384
    max_queued_tokens: int = 16_777_216
    routing_policy: Literal["cache_aware", "least_loaded", "round_robin"] = "cache_aware"
    # A prompt with so many tokens to compute goes to a prefill group. None is half a step.
    prefill_min_tokens: int | None = None
    heartbeat_timeout_s: float = 10.0
    step_timeout_s: float = 120.0
    # How long admitted requests wait for a rebuild while no group can serve.
    failover_timeout_s: float = 300.0

    @property
    def service_silence_s(self) -> float:
        """How long the router, a door or the stats actor may be silent before it is replaced.

        Killing one can fail its clients' requests, so a busy one gets longer than a rank does.
        """
        return 3 * self.heartbeat_timeout_s


@dataclass(frozen=True)
class StatsConfig:
    """Metrics and the periodic log line."""

    metrics_prefix: str = "lockstep"
    disable_log_stats: bool = False


@dataclass(frozen=True)
class DeploymentConfig:
    """Where the cluster runs, and how many groups it has."""

    name: str = "default"
    address: str | None = None  # a running Ray; None starts a local one
    detach: bool = False
    replicas: int = 1
    prefill_replicas: int = 0  # besides `replicas`
    prefill_tensor_parallel_size: int | None = None  # None is that of the others
    min_replicas: int | None = None
    max_replicas: int | None = None
    shutdown_timeout_s: float = 30.0  # how long running requests get to finish at a stop
    dashboard_port: int | None = None  # of the local Ray; None starts no dashboard
    placement_timeout_s: float = 3600.0  # how long a group waits for Ray's resources
    idle_timeout_s: float = 300.0  # with `min_replicas` 0, the groups go after this long unused
    drain_timeout_s: float = 600.0  # for the requests on an edition that is replaced or removed


# These fields of `DeploymentConfig` are the same for every model of a cluster, as are all of
# `DoorConfig` and `StatsConfig`.
CLUSTER_WIDE_DEPLOYMENT = ("name", "address", "detach", "shutdown_timeout_s", "dashboard_port")


@dataclass(frozen=True)
class ClusterConfig:
    """One model, and the cluster that serves it. The supervisor hands each actor its own part."""

    model: ModelConfig
    group: GroupConfig = GroupConfig()
    requests: RequestConfig = RequestConfig()
    doors: DoorConfig = DoorConfig()
    router: RouterConfig = RouterConfig()
    stats: StatsConfig = StatsConfig()
    deployment: DeploymentConfig = DeploymentConfig()

    @property
    def model_name(self) -> str:
        """The model as clients, metrics and Ray's dashboard name it."""
        return self.requests.names_of(self.model.model)[0]
