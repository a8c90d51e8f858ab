"""Every option either is part of the fingerprint or is known to leave a reply's bits alone."""

import dataclasses
import json
import shutil
from functools import cache
from unittest import mock

import pytest

from lockstep.kernels import arithmetic
from lockstep.options.args import ServerArgs
from lockstep.options.configure import cluster_config
from lockstep.protos.fingerprints import is_repeatable, shared_by, with_adapter
from lockstep.workers.loading.resolve import resolve_bundle
from lockstep.workers.loading.version import fingerprint_of
from lockstep.workers.rank import backends
from tests.support.models.checkpoints import tiny_checkpoint

CUDA = {"device": "cuda", "address": "auto"}  # with an address, no card is looked for here
SYSTEM = {"sys_prompt": "Be brief.", "sys_schema": "{__SYS_PROMPT} {__USR_PROMPT}"}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}

# Each option's new value, and the options beside which it is tried.
MATTERS = {
    "load_format": ("dummy", {}),
    "dtype": ("float16", {}),
    "quantization": ("int8", {}),
    "hf_overrides": ({"rms_norm_eps": 0.5}, {}),
    "rope_scaling": ({"rope_type": "linear", "factor": 2.0}, {}),
    "kv_cache_dtype": ("bfloat16", {}),
    "device": ("cuda", {"address": "auto"}),
    "kernel_backend": ("reference", {}),
    "logprobs_mode": ("processed_logprobs", {}),
    "override_generation_config": ({"temperature": 0.5}, {}),
    "chat_template": ("{{ messages[0].content }}", {}),
    "sys_prompt": ("Be kind.", SYSTEM),
    "sys_schema": ("{__SYS_PROMPT}: {__USR_PROMPT}", SYSTEM),
    "tool_call_parser": ("hermes", {}),
    "enable_auto_tool_choice": (True, {"tool_call_parser": "hermes"}),
    "reasoning_parser": ("qwen3", {}),
    "runner": ("pooling", {}),
    "pooler_config": ({"pooling_type": "MEAN"}, {"runner": "pooling"}),
    "tiktoken_encoding": ("cl100k_base", {"runner": "pooling"}),
}
MATTERS_ON_CUDA = {"deterministic": True, "attention_backend": "torch", "enable_lora": True}
# These choose files or parts of them, whose content counts. The tests below cover them.
BY_CONTENT = {
    *("model", "revision", "tokenizer", "tokenizer_revision", "generation_config"),
    *("sys_prompt_file", "sys_schema_file", "max_model_len"),
    "mm_processor_kwargs",  # it counts with the processor's files, for a model that has a tower
    "lora_modules",  # each adapter has a fingerprint of its own, and this implies `enable_lora`
}
DOES_NOT_MATTER = {
    "download_dir": "elsewhere",
    "trust_remote_code": True,
    "tensor_parallel_size": 2,
    "pipeline_parallel_size": 2,
    "replicas": 2,
    "address": "127.0.0.1:1",
    "num_threads": 3,
    "pack_weights": False,
    "enforce_eager": True,
    "disable_custom_all_reduce": True,
    "cpu_offload_gb": 1.0,
    "block_size": 32,
    "num_gpu_blocks_override": 9,
    "gpu_memory_utilization": 0.5,
    "enable_prefix_caching": False,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 64,
    "speculative_config": {"method": "ngram"},
    "max_loras": 2,
    "max_lora_rank": 8,
    "seed": 1,  # it stands in for a request's own
    "served_model_name": "another",
    "max_logprobs": 5,
    "enable_relay_attention": True,
    "limit_mm_per_prompt": {"image": 2},
    "language_model_only": True,
    "allowed_media_domains": "localhost",
    "allowed_local_media_path": ".",
    "max_picture_memory_mib": 64,
}
# These are of the doors, the router, the supervisor and the logs. None reaches a prompt or a step.
AROUND_THE_MODEL = {
    *("disable_log_stats", "enable_log_requests", "max_log_len", "otlp_traces_endpoint"),
    *("host", "port", "grpc_port", "api_key", "public_metrics", "strict_fields", "root_path"),
    *("admin_key", "tenants", "api_server_count", "spread_api_servers"),
    *("response_store_mib", "response_store_ttl_s", "enable_training_routes"),
    *("enable_force_include_usage", "return_tokens_as_token_ids", "enable_per_request_metrics"),
    *("allowed_origins", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "metrics_prefix"),
    *("name", "detach", "dashboard_port", "min_replicas", "max_replicas", "shutdown_timeout_s"),
    *("max_queued_requests", "max_queued_tokens", "routing_policy"),
    *("heartbeat_timeout_s", "step_timeout_s", "failover_timeout_s"),
    *("audit_fraction", "placement_timeout_s"),
    *("models", "idle_timeout_s", "drain_timeout_s"),
    # These move pages, which keep their bits.
    *("kv_offloading_size", "kv_cache_dir", "kv_cache_dir_size"),
    *("prefill_replicas", "prefill_tensor_parallel_size", "prefill_min_tokens"),
}


def fingerprint(model=None, card="A100", **options):
    config = cluster_config(ServerArgs(model or tiny_checkpoint(), **{"device": "cpu", **options}))
    bundle = resolve_bundle(config.model, config.group.speculative)
    return fingerprint_of(bundle, config.group, config.requests, card)


@cache
def usual():
    return fingerprint()


def test_every_option_is_classed():
    classed = {*MATTERS, *MATTERS_ON_CUDA, *BY_CONTENT, *DOES_NOT_MATTER, *AROUND_THE_MODEL}
    unclassed = {field.name for field in dataclasses.fields(ServerArgs)} - classed
    assert not unclassed, "class each here, and put it in `fingerprint_of` if it can change a bit"


@pytest.mark.parametrize("name", MATTERS)
def test_an_option_that_matters_changes_it(name):
    value, beside = MATTERS[name]
    assert fingerprint(**beside | {name: value}) != fingerprint(**beside)


@pytest.mark.parametrize("name", MATTERS_ON_CUDA)
def test_a_mode_of_cuda_changes_it_only_there(name):
    option = {name: MATTERS_ON_CUDA[name]}
    assert fingerprint(**CUDA, **option) != fingerprint(**CUDA)
    assert fingerprint(**option) == usual()


@pytest.mark.parametrize("device", [{}, CUDA], ids=["cpu", "cuda"])
def test_no_other_option_changes_it(device):
    assert fingerprint(**device | DOES_NOT_MATTER) == fingerprint(**device)


def test_a_default_that_is_spelled_out_does_not_change_it():
    assert (
        fingerprint(dtype="float32", kv_cache_dtype="float32", load_format="safetensors") == usual()
    )
    fixed = {**CUDA, "deterministic": True}
    assert fingerprint(**fixed, attention_backend="triton_attn") == fingerprint(**fixed)


def test_files_count_by_their_content(tmp_path):
    copy = shutil.copytree(tiny_checkpoint(), tmp_path / "copy")
    assert fingerprint(copy) == fingerprint(tokenizer=str(copy)) == usual()
    assert fingerprint(tiny_checkpoint(seed=1)) != usual()
    for name, text in SYSTEM.items():
        (tmp_path / name).write_text(text)
    assert fingerprint(**{f"{n}_file": str(tmp_path / n) for n in SYSTEM}) == fingerprint(**SYSTEM)

    generation = copy / "generation_config.json"
    generation.write_text(json.dumps({"top_k": 3}))
    assert fingerprint(copy) != fingerprint(copy, generation_config="vllm") == usual()
    generation.write_text(json.dumps({"eos_token_id": 77}))
    assert fingerprint(copy) != usual()
    spec = json.loads((copy / "tokenizer.json").read_text()) | {"normalizer": {"type": "Lowercase"}}
    (copy / "tokenizer.json").write_text(json.dumps(spec))
    assert fingerprint(tokenizer=str(copy)) != usual()


def test_the_context_counts_only_where_it_stretches_the_rotary_tables():
    assert fingerprint(max_model_len=32) == usual()
    options = {"rope_scaling": DYNAMIC, "hf_overrides": {"max_position_embeddings": 64}}
    short, trained, long, longer = (
        fingerprint(**options, max_model_len=length) for length in (32, 64, 100, 200)
    )
    assert short == trained and len({trained, long, longer}) == 3


def test_so_does_the_arithmetic(monkeypatch):
    before = usual()
    monkeypatch.setattr(arithmetic, "ARITHMETIC_VERSION", arithmetic.ARITHMETIC_VERSION + 1)
    assert fingerprint() != before


def test_the_card_counts_only_on_cuda(monkeypatch):
    assert fingerprint(card="H100") == usual()
    monkeypatch.setattr(backends.torch.cuda, "get_device_name", ["A100", "H100"].__getitem__)
    device, found = cluster_config(ServerArgs("m", **CUDA)).group.device, set()
    for index, compiler in [(0, "3.5"), (1, "3.5"), (1, "3.6")]:
        with mock.patch.dict("sys.modules", triton=mock.Mock(__version__=compiler)):
            card = backends.card_of(device, index)
        found.add(fingerprint(card=card, **CUDA))
    assert len(found) == 3


def test_it_says_whether_equal_requests_get_equal_bits():
    fixed, other = (fingerprint(card=c, **CUDA, deterministic=True) for c in ("A100", "H100"))
    loose = [
        fingerprint(**CUDA),
        fingerprint(kernel_backend="reference"),
        shared_by([fixed, other]),
    ]
    for each in (usual(), fixed, shared_by([fixed, fixed]), *loose):
        assert is_repeatable(each) == is_repeatable(with_adapter(each, "1")) == (each not in loose)


@pytest.mark.parametrize(
    ("device", "known"),
    [({"device": "cpu"}, "fp_8b94f32431a8ab0c"), (CUDA, "fp_9853ac0e20fadf12_varies")],
)
def test_a_new_part_leaves_it_alone_for_those_who_do_without(device, known, monkeypatch):
    """Saved jobs and folders of pages are filed under it, so a part is left out at its default."""
    monkeypatch.setattr(arithmetic, "ARITHMETIC_VERSION", 0)
    config = cluster_config(ServerArgs(tiny_checkpoint(), **device))
    bundle = dataclasses.replace(resolve_bundle(config.model), version="any")
    assert fingerprint_of(bundle, config.group, config.requests, "A100") == known
