"""What a soak serves: each model's options, its requests, and their plain answers."""

import json
import random
from dataclasses import dataclass

from tests.support.tenants import key_of
from tests.support.together import models
from tests.support.together.asks import draw_asks, plain_answers
from tests.support.together.draws import plain_options
from tests.support.together.play import EVERYONE

CHAT, EMBED, RARE = "chat", "embed", "rare"
ADAPTERS = ("adapter0", "adapter1")
_ROUNDS = 8  # of requests, each of which has one for every API
# Pools and tiers that fill at once, so that a growing cache is not taken for a leak.
_POOL = {"num_gpu_blocks_override": 128}
_TIERS = {"kv_offloading_size": 0.002, "kv_cache_dir_size": 0.004}


@dataclass
class Dish:
    """A model. It has one edition for each of `weights`, and `answers` of each."""

    options: dict
    weights: list  # folders, or a name on the hub
    asks: list
    answers: list

    @classmethod
    def of(cls, family, editions, **options):
        """`editions` are the options that decide the bits of each."""
        rng, adapters = random.Random(0), ADAPTERS * ("lora_modules" in editions[0])
        asks = [ask for _ in range(_ROUNDS) for ask in draw_asks(rng, family, adapters)]
        answers = [plain_answers(plain, asks) for plain in editions]
        served = editions[0] | _POOL | {"enable_prefix_caching": True} | options
        return cls(served, [plain["model"] for plain in editions], asks, answers)


def _random(family, weights, seeds=1, adapters=False):
    draw = {"family": family, "weights": weights, "pages": "auto", "adapters": adapters}
    return [plain_options(draw | {"system prompt": False}, seed) for seed in range(seeds)]


def one_model(model):
    """Two groups of two ranks, of this model or else of a random one."""
    editions = [{"model": model, "device": "cpu"}] if model else _random("llama", "float32")
    return {CHAT: Dish.of("llama", editions, tensor_parallel_size=2, replicas=2)}


def everything(pages):
    """A hybrid that sees, an embedder, and a pipeline that is parked while it is idle."""
    moving = {"prefill_replicas": 1, "prefill_tensor_parallel_size": 1, "prefill_min_tokens": 64}
    moving |= _TIERS | {"kv_cache_dir": str(pages)}
    return {
        CHAT: Dish.of(
            "qwen3_5",
            _random("qwen3_5", "ct-nvfp4", seeds=2, adapters=True),
            tensor_parallel_size=2,
            replicas=2,
            speculative_config={"method": "mtp"},
            max_loras=1,
            audit_fraction=0.2,
            **moving,
        ),
        EMBED: Dish.of("bert", _random("bert", "int8"), replicas=2, audit_fraction=0.2),
        RARE: Dish.of(
            "gemma3",
            _random("gemma3", "bfloat16"),
            pipeline_parallel_size=2,
            speculative_config={"model": str(models.checkpoint("mistral"))},
            replicas=0,
            min_replicas=0,
            idle_timeout_s=5,
        ),
    }


def write_config(path, menu, doors):
    entries = [dish.options | {"served_model_name": name} for name, dish in menu.items()]
    common = {"api_server_count": doors, "public_metrics": True, "enable_training_routes": True}
    common |= {"tenants": "tenants.yaml", "response_store_mib": 1}
    path.write_text(json.dumps(common | {"models": entries}))


def write_tenants(folder, rng):
    """They get new weights each time, and limits that they never reach."""
    limits = {"max-concurrent-requests": 1000, "tokens-per-minute": 10**9}
    tenants = [
        {"name": name, "key": key_of(name), "weight": rng.randint(1, 4), **limits}
        for name in EVERYONE
    ]
    (draft := folder / "tenants.new").write_text(json.dumps({"tenants": tenants}))
    draft.replace(folder / "tenants.yaml")
