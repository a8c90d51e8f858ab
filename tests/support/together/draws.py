"""Combinations of features, drawn so that every two kinds of them meet at least once."""

import itertools
import random

from tests.support.models.minifloats import LAYOUTS
from tests.support.models.quantized import CONFIGS
from tests.support.together import models
from tests.support.together.refusals import is_refused


def _each_its_own(*values):
    return {value: (value,) for value in values}


# Each feature's kinds, and the values that a seed chooses among for each kind.
FEATURES = {
    "family": {
        "dense": (
            *("llama", "gpt2", "opt", "phi3", "glm", "glm4"),
            *("granite", "ministral3", "olmo", "olmo2", "smollm3"),
        ),
        "windowed": (
            *("mistral", "ministral", "qwen2", "qwen3", "olmo3"),
            *("gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"),
        ),
        "experts": ("mixtral", "qwen3_moe", "gpt_oss", "glm4_moe", "deepseek_v3", "glm4_moe_lite"),
        "recurrent": ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h"),
        "seeing": ("smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5"),
        "seeing whole": ("gemma3", "gemma4", "gemma4 with shared caches"),
        "pooling": (
            *("bert", "mpnet", "xlm-roberta reranker", "modernbert", "mistral by its mean"),
            *("qwen3 by its last token", "qwen3_5 by its last token"),
        ),
    },
    "weights": {
        "floats": ("float32", "bfloat16", "float16"),
        "quantized at load": ("int8", "int4"),
        "integers": tuple(CONFIGS),
        "minifloats": tuple(LAYOUTS),
    },
    "pages": {"wide": ("auto", "bfloat16"), "fp8": ("fp8_e4m3", "fp8_e5m2")},
    # Tensor-parallel ranks, and stages.
    "ranks": {"one": ((1, 1),), "tensor": ((2, 1), (3, 1)), "stages": ((1, 2), (1, 2), (2, 2))},
    "speculation": _each_its_own(None, "ngram", "draft_model", "eagle3", "mtp"),
    "adapters": _each_its_own(False, True),
    "system prompt": _each_its_own(False, True),
    "cache": {
        **_each_its_own("no prefix caching", "pool", "memory"),
        "folder": ("folder", "folder and memory", "damaged folder"),
    },
    "room": _each_its_own("ample", "tight"),
    "groups": {**_each_its_own("one", "two"), "prefill": ("prefill", "prefill of other ranks")},
    "doors": _each_its_own(1, 2),
    "audits": _each_its_own(False, True),
    "rollout": _each_its_own(None, "new options", "new weights"),
    "fault": _each_its_own(None, "kill", "drain", "cancel"),
}
_COSTLY = ("ranks", "speculation", "groups", "audits", "rollout", "fault")  # but their first kinds
_CANDIDATES = 8  # for each draw, of which the one that meets most new pairs is kept


def all_pairs(seed, is_frugal=False):
    """Draws, each a value for every feature, among which is every pair that is not refused.

    Frugal ones have a costly feature only where it makes a new pair, and at most two ranks.
    """
    rng, draws = random.Random(seed), []
    kinds = [(feature, kind) for feature in FEATURES for kind in FEATURES[feature]]
    unmet = {pair: None for pair in itertools.combinations(kinds, 2) if pair[0][0] != pair[1][0]}
    while unmet:
        wanted = next(iter(unmet))
        if not (starts := _allowed({}, wanted)):
            del unmet[wanted]
            continue
        candidates = [
            _grown(rng.choice(starts), wanted, unmet, rng, is_frugal) for _ in range(_CANDIDATES)
        ]
        draw, met = max(candidates, key=lambda candidate: len(candidate[1]))
        unmet = {pair: None for pair in unmet if pair not in met}
        if is_frugal:
            draw["ranks"] = {(3, 1): (2, 1), (2, 2): (1, 2)}.get(draw["ranks"], draw["ranks"])
        draws.append({feature: draw[feature] for feature in FEATURES} | {"seed": rng.random()})
    return draws


def _allowed(draw, kinds):
    """Every way to add values of these kinds to a draw."""
    features = [feature for feature, _ in kinds]
    values = itertools.product(*(FEATURES[feature][kind] for feature, kind in kinds))
    grown = (draw | dict(zip(features, each, strict=True)) for each in values)
    return [each for each in grown if not is_refused(each)]


def _grown(draw, kinds, unmet, rng, is_frugal):
    """A whole draw, and the pairs that it is the first to meet."""

    def new_pairs(kind):
        return {pair for own in kinds for pair in ((own, kind), (kind, own)) if pair in unmet}

    met, kinds = {kinds}, list(kinds)
    # The family comes first, since any value of another feature leaves it some kind.
    for feature in sorted(FEATURES, key=lambda name: (name != "family", rng.random())):
        if feature not in draw:
            choices = [(feature, kind) for kind in FEATURES[feature]]
            if not (is_frugal and feature in _COSTLY):
                rng.shuffle(choices)
            choices.sort(key=lambda kind: -len(new_pairs(kind)))
            kind = next(kind for kind in choices if _allowed(draw, [kind]))
            draw = rng.choice(_allowed(draw, [kind]))
            met |= new_pairs(kind)
            kinds.append(kind)
    return draw, met


def name_of(draw):
    """What a draw has, for a test's id."""
    has = {feature: value for feature, value in draw.items() if value and feature != "seed"}
    return ", ".join(f"{k}" if v is True else f"{k} {v}" for k, v in has.items())


def plain_options(draw, seed=0):
    """Those that decide a reply's bits. `seed` picks the weights."""
    family, weights = draw["family"], draw["weights"]
    stored = weights if weights in CONFIGS or weights in LAYOUTS else None
    options = {
        "model": str(models.checkpoint(family, stored, seed)),
        "tokenizer": str(models.tokenizer(family)),
        "dtype": weights if weights in FEATURES["weights"]["floats"] else "float16",
        "quantization": weights if weights in FEATURES["weights"]["quantized at load"] else None,
        "kv_cache_dtype": draw["pages"],
        "max_model_len": models.CONTEXT,
        "num_gpu_blocks_override": 128,
        "enable_prefix_caching": False,
        "device": "cpu",
    }
    if draw["adapters"]:
        options["lora_modules"] = [f"adapter{n}={models.adapter(family, n)}" for n in range(2)]
    if draw["system prompt"]:
        options["sys_prompt"] = "Answer in one short sentence, and then stop."
        options["sys_schema"] = "{__SYS_PROMPT}\n{__USR_PROMPT}"
    return options


def options_of(draw, folder, longest):
    """All of a draw's options. Its pages may go to `folder`. A tight pool has `longest` tokens."""
    rng, (ranks, stages), cache = random.Random(draw["seed"]), draw["ranks"], draw["cache"]
    page, is_tight = rng.choice([8, 16]), draw["room"] == "tight"
    options = plain_options(draw) | {
        "tensor_parallel_size": ranks,
        "pipeline_parallel_size": stages,
        "speculative_config": _speculation(draw, rng),
        "block_size": page,
        "num_gpu_blocks_override": 1 + longest * (1 if is_tight else 16) // page,
        "max_num_batched_tokens": 53 if is_tight else 256,
        "max_num_seqs": 3 if is_tight else 16,
        "enable_prefix_caching": cache != "no prefix caching",
        "enable_relay_attention": draw["system prompt"] and cache != "no prefix caching",
        "kv_offloading_size": 0.01 * ("memory" in cache),
        "kv_cache_dir": str(folder) if "folder" in cache else None,
        "replicas": 2 if draw["groups"] == "two" else 1,
        "routing_policy": rng.choice(["cache_aware", "round_robin"]),
        "audit_fraction": float(draw["audits"]),
    }
    if draw["adapters"] and is_tight:
        options["max_loras"] = 1
    if "prefill" in draw["groups"]:
        options |= {"prefill_replicas": 1, "prefill_min_tokens": 32}
    if draw["groups"] == "prefill of other ranks":
        options["prefill_tensor_parallel_size"] = 2 if ranks == 1 else 1
    return options


def _speculation(draw, rng):
    family, method = draw["family"], draw["speculation"]
    if method == "draft_model":  # The model itself guesses well, and the others have other caches.
        draft = models.checkpoint(rng.choice([family, family, "mistral", "nemotron_h"]))
        return {"model": str(draft), "num_speculative_tokens": 2}
    if method == "eagle3":
        return {"model": str(models.eagle3_head(family)), "num_speculative_tokens": 2}
    if method == "ngram":
        return {"method": method, "prompt_lookup_min": 1}
    return method and {"method": method, "num_speculative_tokens": 2}
