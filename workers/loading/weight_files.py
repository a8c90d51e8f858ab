"""Which files hold a model's weights, and which tensors they hold. No torch."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.loading.source import ModelSource, one_line, open_source

_SUFFIXES_BY_FORMAT = {
    "auto": (".safetensors", ".bin"),
    "safetensors": (".safetensors",),
    "pt": (".bin",),
}
_USUAL_STEMS = {".safetensors": "model", ".bin": "pytorch_model"}
_PARALLEL_DOWNLOADS = 8
# The first BERT checkpoints still have TensorFlow's names.
_OLD_NORM_NAMES = (("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias"))
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file."""

    dtype: str  # as the format names it
    shape: tuple[int, ...]
    start: int  # where its bytes are in the file
    stop: int


def fetch_weight_files(
    config: ModelConfig, architecture: Architecture, source: ModelSource | None = None
) -> list[Path]:
    """Local paths to one format's weights, whole or sharded. No other file is downloaded."""
    load_format, integers, pooling = config.load_format, architecture.integers, architecture.pooling
    if config.weights_dir is not None:
        return sorted(Path(config.weights_dir).iterdir())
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


def own_name(
    stored_name: str, prefixes: Sequence[str], renamed: Sequence[tuple[str, str]], place: str = ""
) -> str:
    """A tensor's name as its family's `TensorNames` has it. `place` is its file's subfolder."""
    name = place + reduce(str.removeprefix, prefixes, stored_name)
    for old, new in _OLD_NORM_NAMES:
        name = name.replace(old, new)
    for old, new in renamed:
        name = new + name.removeprefix(old) if name.startswith(old) else name
    return name


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file, all of which are known to end within it."""
    size = path.stat().st_size
    try:
        tensors = _parse_header(path, size)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ModelError(f"{path} is not a safetensors file: {one_line(error)}") from error
    if cut := [(tensor.start, name) for name, tensor in tensors.items() if tensor.stop > size]:
        raise ModelError(f"{path} is truncated: it ends before tensor {min(cut)[1]} does")
    return tensors


def _parse_header(path: Path, size: int) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(_MAX_HEADER_BYTES, size - 8):
            raise ValueError("it has no whole header (is it truncated, or a Git LFS pointer?)")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors, data = {}, 8 + length
    for name, entry in header.items():
        start, stop = map(int, entry["data_offsets"])
        if not 0 <= start <= stop:
            raise ValueError(f"tensor {name} has the offsets {start} and {stop}")
        shape = tuple(map(int, entry["shape"]))
        tensors[name] = StoredTensor(str(entry["dtype"]), shape, data + start, data + stop)
    return tensors


def _shard_names(source: ModelSource, index: str) -> list[str]:
    weight_map = source.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} of {source.location} has no weight_map")
    for name in weight_map.values():
        path = PurePosixPath(str(name))
        if not isinstance(name, str) or path.is_absolute() or ".." in path.parts:
            raise ModelError(f"{index} of {source.location} names {name!r}, which is outside it")
    return sorted(set(weight_map.values()))
