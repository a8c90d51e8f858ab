"""What a checkpoint says about generating: where to stop, and how to sample by default."""

from collections.abc import Mapping
from typing import Any

from lockstep.protos.errors import InvalidRequestError, ModelError
from lockstep.protos.sampling import SamplingParams
from lockstep.workers.models.settings import Settings

_FILE = "generation_config.json"
# The keys that vLLM honours, and their `SamplingParams` names.
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def default_sampling(generation: Mapping[str, Any]) -> dict[str, float]:
    """The sampling settings that the checkpoint states. As in vLLM, `do_sample` is not one."""
    settings = Settings(generation, _FILE)
    defaults = {name: generation[key] for key, name in _SAMPLING_KEYS.items() if key in settings}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        # Otherwise every request that leaves the field unset would be blamed for it.
        raise ModelError(f"{_FILE}: {error}") from None
    return defaults


def eos_token_ids(
    hf_config: Mapping[str, object], generation: Mapping[str, object], vocab_size: int
) -> tuple[int, ...]:
    """Every id that either file ends a reply with, less any that the model cannot produce."""
    config = Settings(hf_config)
    found: list[int] = []
    for settings in (Settings(generation, _FILE), config, config.section("text_config")):
        value = settings.values.get("eos_token_id")
        ids: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(token_id, int) for token_id in ids):
            settings.refuse("eos_token_id", "must be a token id or a list of them")
        found += (token_id for token_id in ids if 0 <= token_id < vocab_size)
    return tuple(dict.fromkeys(found))
