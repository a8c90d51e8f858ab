"""What a checkpoint says about generating: where to stop, and how to sample by default."""

from collections.abc import Mapping
from typing import Any

from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ConfigError, InvalidRequestError, ModelError
from lockstep.protos.text.sampling import SamplingParams
from lockstep.workers.architectures.settings import Settings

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


def default_sampling(generation: Mapping[str, Any], config: ModelConfig) -> dict[str, float]:
    """The checkpoint's sampling settings, under the user's. As in vLLM, `do_sample` is not one."""
    overrides = config.override_generation_config or {}
    if unknown := sorted(overrides.keys() - _SAMPLING_KEYS.keys()):
        known = ", ".join(_SAMPLING_KEYS)
        raise ConfigError(f"override_generation_config: {unknown[0]!r} is not one of {known}")
    _checked(overrides, ConfigError, "override_generation_config")
    stated = generation if config.generation_config == "auto" else {}
    return _checked({**stated, **overrides}, ModelError, _FILE)


def _checked(values: Mapping[str, Any], kind: type[Exception], source: str) -> dict[str, float]:
    settings = Settings(values, source)
    defaults = {name: values[key] for key, name in _SAMPLING_KEYS.items() if key in settings}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        # Otherwise every request that leaves the field unset would be blamed for it.
        raise kind(f"{source}: {error}") from None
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
