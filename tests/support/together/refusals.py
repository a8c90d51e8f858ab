"""The rows of the table in docs/combinations.md, each with a start that it must refuse."""

from collections.abc import Callable
from typing import NamedTuple

from tests.support.together.models import architecture_of, has_mtp


class Refusal(NamedTuple):
    """A start with these options, of a model of this family that is `stored` in this layout."""

    options: dict
    family: str = "llama"
    stored: str | None = None
    # Whether it holds for a draw, which may lack some features as yet.
    applies: Callable = lambda draw: False


def _with_family(feature, asks, is_unfit):
    def applies(draw):
        is_known = feature in draw and "family" in draw
        return is_known and asks(draw[feature]) and is_unfit(draw["family"])

    return applies


def _pools(family):
    return architecture_of(family).pooling is not None


def _has_stages(ranks):
    return ranks[1] > 1


def _has_tiers(cache):
    return "memory" in cache or "folder" in cache


def _head_in_stages(draw):
    return draw.get("speculation") in ("mtp", "eagle3") and _has_stages(draw.get("ranks", (1, 1)))


def _prefills_without_cache(draw):
    return "prefill" in draw.get("groups", "") and draw.get("cache") == "no prefix caching"


_POOLS, _UNCACHED = "A model that pools", "`--no-enable-prefix-caching`"
_WHOLE = "An encoder, or a decoder that pools more than its last token"
_REFERENCE = "`--kernel-backend reference`"
_BY_REFERENCE = {"kernel_backend": "reference"}
_NO_CACHE = {"enable_prefix_caching": False}
_ON_A_GPU = {"device": "cuda", "address": "auto", "max_num_batched_tokens": 512}
_SYSTEM_PROMPT = {"sys_prompt": "Be brief.", "sys_schema": "{__SYS_PROMPT} {__USR_PROMPT}"}

# By the first two cells of its row.
REFUSALS = {
    ("`--speculative-config`", _POOLS): Refusal(
        {"speculative_config": {"method": "ngram"}},
        "bert",
        applies=_with_family("speculation", bool, _pools),
    ),
    ("`--enable-lora`", _POOLS): Refusal(
        {"enable_lora": True}, "bert", applies=_with_family("adapters", bool, _pools)
    ),
    ("`--sys-prompt`", _POOLS): Refusal(
        _SYSTEM_PROMPT, "bert", applies=_with_family("system prompt", bool, _pools)
    ),
    ("`--runner generate`", "An encoder or a classifier"): Refusal({"runner": "generate"}, "bert"),
    ("`--pooler-config`", "A model that generates"): Refusal(
        {"pooler_config": {"pooling_type": "MEAN"}}
    ),
    ("`--tiktoken-encoding`", "A model that generates"): Refusal({"tiktoken_encoding": "gpt2"}),
    ("`--mm-processor-kwargs`", "A model that takes no pictures"): Refusal(
        {"mm_processor_kwargs": {"max_pixels": 4096}}
    ),
    ("`--quantization`", "A checkpoint that is quantized in another way"): Refusal(
        {"quantization": "int8"}, stored="awq"
    ),
    ("`--load-format dummy`", "A checkpoint of stored integers"): Refusal(
        {"load_format": "dummy"}, stored="awq"
    ),
    ("`--speculative-config` with `mtp`", "A family that has no MTP head"): Refusal(
        {"speculative_config": {"method": "mtp"}},
        applies=_with_family(
            "speculation", lambda x: x == "mtp", lambda family: not has_mtp(family)
        ),
    ),
    ("`--speculative-config` with `mtp` or `eagle3`", "`--pipeline-parallel-size`"): Refusal(
        {"speculative_config": {"method": "mtp"}, "pipeline_parallel_size": 2},
        "glm4_moe",
        applies=_head_in_stages,
    ),
    ("`--tensor-parallel-size`", "Fewer attention heads than ranks"): Refusal(
        {"tensor_parallel_size": 5}
    ),
    ("`--prefill-tensor-parallel-size`", "Fewer attention heads than ranks"): Refusal(
        {"prefill_replicas": 1, "prefill_tensor_parallel_size": 5}
    ),
    ("`--pipeline-parallel-size`", "Fewer layers than stages"): Refusal(
        {"pipeline_parallel_size": 3}
    ),
    ("`--pipeline-parallel-size`", "Shared caches or per-layer embeddings"): Refusal(
        {"pipeline_parallel_size": 2},
        "gemma4_text",
        applies=_with_family("ranks", _has_stages, lambda x: architecture_of(x).layer_inputs),
    ),
    ("`--kv-offloading-size`", _WHOLE): Refusal(
        {"kv_offloading_size": 1},
        "bert",
        applies=_with_family("cache", _has_tiers, lambda x: architecture_of(x).takes_whole_prompts),
    ),
    ("`--kv-cache-dir`", _WHOLE): Refusal({"kv_cache_dir": "pages"}, "mistral by its mean"),
    ("`--kv-offloading-size`", _UNCACHED): Refusal(_NO_CACHE | {"kv_offloading_size": 1}),
    ("`--kv-cache-dir`", _UNCACHED): Refusal(_NO_CACHE | {"kv_cache_dir": "pages"}),
    ("`--prefill-replicas`", _UNCACHED): Refusal(
        _NO_CACHE | {"prefill_replicas": 1}, applies=_prefills_without_cache
    ),
    ("`--enable-auto-tool-choice`", "`--tool-call-parser none`"): Refusal(
        {"enable_auto_tool_choice": True, "tool_call_parser": "none"}
    ),
    ("`--audit-fraction`", _REFERENCE): Refusal(_BY_REFERENCE | {"audit_fraction": 0.1}),
    ("`--deterministic`", _REFERENCE): Refusal(_BY_REFERENCE | {"deterministic": True}),
    ("`--cpu-offload-gb`", _REFERENCE): Refusal(_BY_REFERENCE | {"cpu_offload_gb": 1}),
    ("`--attention-backend`", _REFERENCE): Refusal(_BY_REFERENCE | {"attention_backend": "torch"}),
    ("`--audit-fraction`", "CUDA without `--deterministic`"): Refusal(
        _ON_A_GPU | {"audit_fraction": 0.1}
    ),
}


def is_refused(draw):
    return any(refusal.applies(draw) for refusal in REFUSALS.values())
