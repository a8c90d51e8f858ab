"""Finds out whether a checkpoint takes pictures, and which. No torch."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from pickletools import genops
from zipfile import BadZipFile, ZipFile

from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ConfigError, ModelError
from lockstep.protos.model import ResolvedModel
from lockstep.protos.pictures import VisionSpec
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.architectures.towers import describe_tower, has_tower
from lockstep.workers.architectures.towers.layout import TowerLayout, token_products
from lockstep.workers.architectures.towers.tower import Patches, Tower
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.loading.weight_files import fetch_weight_files, read_header

logger = logging.getLogger(__name__)

MOST_PICTURE_TOKENS = 16_384  # the most that a published processor allows
TEXT_ALONE = "--language-model-only serves the model without its tower"
_SETTINGS = "the image processor's settings"


def find_vision(
    config: ModelConfig,
    hf_config: Mapping[str, object],
    architecture: Architecture,
    source: ModelSource,
    max_model_len: int,
) -> VisionSpec | None:
    """None unless the checkpoint has a tower and an image processor, and may be sent pictures."""
    if not config.max_pictures:
        return None
    if not has_tower(hf_config) or architecture.pooling:
        if config.mm_processor_kwargs:
            raise ConfigError(f"mm_processor_kwargs is set, but {config.model} takes no pictures")
        return None
    try:
        settings = _processor_settings(source) | (config.mm_processor_kwargs or {})
        tower = describe_tower(hf_config, architecture)
        pixel_scaling(settings, tower.patches)
        tokens = _most_tokens(Settings(settings, _SETTINGS), tower)
    except ModelError as error:
        go_without_tower(config, config.model, str(error))
        return None
    if tower.side is None:
        tokens = min(tokens, max_model_len, MOST_PICTURE_TOKENS)
    size = tower.patches.size
    return VisionSpec(tower.family, tower.token_id, size, tower.merge, tower.side, tokens, settings)


def stores_tower(model: ResolvedModel, source: ModelSource) -> bool:
    """False for a checkpoint whose tower or projector was stripped."""
    decoder = describe(model.hf_config)
    files = fetch_weight_files(model.config, decoder, source)
    try:
        names = [name for path in files for name in _names_in(path)]
    except (ModelError, OSError, ValueError, BadZipFile):
        return True  # The load says what is wrong with a file, if anything is.
    for module in describe_tower(model.hf_config, decoder).modules if files else ():
        if not any(map(re.compile(rf"(model\.)?{module}\..*weight").match, names)):
            go_without_tower(model.config, model.name, f"{model.name} has no weights for {module}")
            return False
    return True


def _processor_settings(source: ModelSource) -> dict[str, object]:
    nested = Settings(source.read_json("processor_config.json"), "processor_config.json")
    settings = source.read_json("preprocessor_config.json")
    settings |= nested.section("image_processor").values
    if not settings:
        raise source.lacks("preprocessor_config.json")
    return settings


def asks_for_pictures(config: ModelConfig) -> bool:
    """Whether an option is set that only a model with a tower can honour."""
    return bool(config.mm_processor_kwargs) or config.max_pictures != ModelConfig.max_pictures


def go_without_tower(config: ModelConfig, name: str, fault: str) -> None:
    """Text needs no tower, so a fault in it stops only a start that has asked for pictures."""
    if asks_for_pictures(config):
        raise ModelError(f"{fault}; {TEXT_ALONE}") from None
    logger.warning("%s takes only text: %s", name, fault)


def _names_in(path: Path) -> Iterable[str]:
    """A file's tensors. For a pickle, which is not run here, these are all of its strings."""
    if path.suffix == ".safetensors":
        return read_header(path)
    with ZipFile(path) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
    return [arg for data in pickles for _, arg, _ in genops(data) if isinstance(arg, str)]


def tower_layout(model: ResolvedModel, step_tokens: int) -> TowerLayout | None:
    """The layout of the model's tower, if it is served with one."""
    if model.vision is None:
        return None
    decoder = describe(model.hf_config)
    products = token_products(decoder, len(decoder.layers))
    tower = describe_tower(model.hf_config, decoder)
    return TowerLayout(tower, model.vision.max_tokens, step_tokens, products)


def pixel_scaling(values: Mapping[str, object], patches: Patches) -> list[tuple[float, float]]:
    """For each colour, the gain and the offset that make the tower's input of an 8-bit value."""
    settings = Settings(values, _SETTINGS)
    factor = settings.real("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1
    means, stds = [0.0] * 3, [1.0] * 3
    if settings.flag("do_normalize", patches.mean is not None):
        means = _by_colour(settings, "image_mean", patches.mean or means)
        stds = _by_colour(settings, "image_std", patches.std or stds)
        if min(stds) <= 0:
            settings.refuse("image_std", "must be positive")
    scaling = [(factor / std, -mean / std) for mean, std in zip(means, stds, strict=True)]
    return [(2 * gain, 2 * offset - 1) for gain, offset in scaling] if patches.doubled else scaling


def _by_colour(settings: Settings, key: str, default: Sequence[float]) -> list[float]:
    value = settings.values[key] if key in settings else default
    values = list(value) if isinstance(value, list | tuple) else [value] * 3
    numbers = [float(x) for x in values if isinstance(x, int | float) and abs(x) <= 1e6]
    if not len(values) == len(numbers) == 3:
        settings.refuse(key, "must be a number, or one for each of three colours")
    return numbers


def _most_tokens(settings: Settings, tower: Tower) -> int:
    if tower.side is not None:
        rows, columns = tower.grid(tower.side, tower.side)
        return rows * columns
    if tower.family == "gemma4":
        return settings.count("max_soft_tokens", 280)
    usual = settings.section("size").count("longest_edge", 1280 * 28 * 28)
    side = tower.patches.size * tower.merge
    return max(settings.count("max_pixels", usual) // (side * side), 1)
