"""What a checkpoint says about generating: where to stop, and how to sample by default."""

import math
from collections.abc import Mapping

from lockstep.workers.models.settings import Settings

_FILE = "generation_config.json"
# The keys that vLLM honours, with the `SamplingParams` name and the range of each.
_SAMPLING_KEYS: dict[str, tuple[str, float, float]] = {
    "temperature": ("temperature", 0, math.inf),
    "top_k": ("top_k", -1, math.inf),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "repetition_penalty": ("repetition_penalty", 0, math.inf),
    "max_new_tokens": ("max_tokens", 1, math.inf),
}


def default_sampling(generation: Mapping[str, object]) -> dict[str, float]:
    """The sampling settings that the checkpoint states. As in vLLM, `do_sample` is not one."""
    settings = Settings(generation, _FILE)
    defaults = {}
    for key, (name, least, most) in _SAMPLING_KEYS.items():
        if key not in settings:
            continue
        value = generation[key]
        if not isinstance(value, int | float) or not least <= value <= most:
            settings.refuse(key, f"must be a number from {least} to {most}")
        defaults[name] = value
    return defaults


def eos_token_ids(
    hf_config: Mapping[str, object], generation: Mapping[str, object], vocab_size: int
) -> tuple[int, ...]:
    """Every id that either file ends a reply with, less any that the model cannot produce."""
    config = Settings(hf_config)
    found: list[int] = []
    for settings in (Settings(generation, _FILE), config, config.section("text_config")):
        value = settings.values.get("eos_token_id")
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(token_id, int) for token_id in ids):
            settings.refuse("eos_token_id", "must be a token id or a list of them")
        found += (token_id for token_id in ids if 0 <= token_id < vocab_size)
    return tuple(dict.fromkeys(found))
