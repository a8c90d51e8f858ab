"""Which files hold a model's weights. No torch."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.loading.source import ModelSource, open_source

_SUFFIXES_BY_FORMAT = {
    "auto": (".safetensors", ".bin"),
    "safetensors": (".safetensors",),
    "pt": (".bin",),
}
_USUAL_STEMS = {".safetensors": "model", ".bin": "pytorch_model"}
_PARALLEL_DOWNLOADS = 8


def fetch_weight_files(
    config: ModelConfig, architecture: Architecture, source: ModelSource | None = None
) -> list[Path]:
    """Local paths to one format's weights, whole or sharded. No other file is downloaded."""
    load_format, integers, pooling = config.load_format, architecture.integers, architecture.pooling
    if load_format == "dummy":
        return []
    source = source or open_source(config.model, config.revision, config.download_dir)
    suffixes = _SUFFIXES_BY_FORMAT[load_format]
    usual = [_USUAL_STEMS[suffix] + suffix for suffix in suffixes]
    stem = integers and integers.file_stem
    files = _first_of(source, usual + [stem + suffix for suffix in suffixes] if stem else usual)
    for folder in pooling.pooler.folders if pooling else ():
        files += _first_of(source, [f"{folder}/{filename}" for filename in usual])[:1]
    return files


def _first_of(source: ModelSource, filenames: list[str]) -> list[Path]:
    for filename in filenames:
        if whole := source.find(filename):
            return [whole]
        if source.find(index := f"{filename}.index.json"):
            with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                return list(pool.map(source.require, _shard_names(source, index)))
    raise source.lacks(f"{' or '.join(filenames)}, whole or sharded")


def _shard_names(source: ModelSource, index: str) -> list[str]:
    weight_map = source.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} of {source.location} has no weight_map")
    for name in weight_map.values():
        path = PurePosixPath(str(name))
        if not isinstance(name, str) or path.is_absolute() or ".." in path.parts:
            raise ModelError(f"{index} of {source.location} names {name!r}, which is outside it")
    return sorted(set(weight_map.values()))
