"""The supported vision towers. Each turns a config.json into a `Tower`. No torch."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.architectures.towers import gemma4, qwen, siglip
from lockstep.workers.architectures.towers.tower import Tower

# By `model_type`. Each is made from the description of its decoder.
TOWERS: dict[str, Callable[[Settings, Architecture], Tower]] = {
    "gemma3": siglip.gemma3,
    "gemma4": gemma4.gemma4,
    "idefics3": siglip.smolvlm,
    "qwen2_5_vl": qwen.qwen2_5_vl,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl,
    "smolvlm": siglip.smolvlm,
}


def has_tower(hf_config: Mapping[str, object]) -> bool:
    """Whether a config describes a tower that can be served."""
    return hf_config.get("model_type") in TOWERS and "vision_config" in Settings(hf_config)


def describe_tower(hf_config: Mapping[str, object], model: Architecture) -> Tower:
    """The tower beside a decoder, or a `ModelError` that says what is unsupported."""
    config = Settings(hf_config)
    tower = config.choice("model_type", TOWERS)(config, model)
    if tower.token_id >= model.vocab_size:
        raise ModelError(
            f"config.json: the picture's token {tower.token_id} is not among the model's "
            f"{model.vocab_size}"
        )
    blocks = replace(tower.blocks, integers=model.integers, minifloats=model.minifloats)
    return replace(tower, blocks=blocks)
