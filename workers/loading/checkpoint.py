"""A model's tensors by name, checked as they are read."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.arithmetic import power
from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.loading.formats import Part, WeightFile, open_weight_file, transient_copy
from lockstep.workers.loading.weight_files import fetch_weight_files, own_name

Shape = tuple[int, ...]

_SIGNED_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Checkpoint(Protocol):
    """Where a rank's weights come from."""

    def read(self, name: str, shape: Shape, part: Part, dtype: torch.dtype) -> Tensor:
        """Part of a tensor that must have `shape`. It may map a file: copy it, and let it go."""

    def bound(self, name: str, widest: float) -> float:
        """A tensor of one value, which may be infinite. Random weights have the `widest`."""

    def stores(self, name: str) -> bool:
        """Whether the files hold this tensor."""

    def shape_of(self, name: str) -> Shape:
        """The shape of a tensor that it `stores`."""

    def dtype_of(self, name: str) -> torch.dtype:
        """The type of a tensor that it `stores`."""

    def unread(self, pattern: str) -> list[str]:
        """The tensors that have not been read, and whose names match."""

    def check_all_read(self, ignored: str) -> None:
        """Refuse tensors that were never read, unless their names match the pattern."""

    def error(self, name: str, fault: str) -> ModelError:
        """An error that names the model and one of its tensors."""


def open_checkpoint(config: ModelConfig, architecture: Architecture) -> Checkpoint:
    """The weights of a resolved model, under their names less the family's prefixes."""
    if config.load_format == "dummy":
        return DummyCheckpoint()
    names, pooling = architecture.names, architecture.pooling
    files = map(open_weight_file, fetch_weight_files(config, architecture))
    folders = pooling.pooler.folders if pooling else ()
    return FileCheckpoint(config.model, files, names.prefixes, names.renamed, folders)


class FileCheckpoint:
    """Tensors in one or more files. The last lie in `folders`, which begin their tensors' names."""

    def __init__(
        self,
        model: str,
        files: Iterable[WeightFile],
        prefixes: Sequence[str],
        renamed: Sequence[tuple[str, str]] = (),
        folders: Sequence[str] = (),
    ) -> None:
        self._model = model
        self._homes: dict[str, tuple[WeightFile, str]] = {}
        files = list(files)
        places = [""] * (len(files) - len(folders)) + [f"{folder}/" for folder in folders]
        for file, place in zip(files, places, strict=True):
            for stored_name in file.shapes:
                name = own_name(stored_name, prefixes, renamed, place)
                if name in self._homes:
                    raise self.error(stored_name, "is stored twice")
                self._homes[name] = (file, stored_name)
        self._unread = set(self._homes)

    def read(self, name: str, shape: Shape, part: Part, dtype: torch.dtype) -> Tensor:
        if name not in self._homes:
            raise self.error(name, "is missing")
        self._unread.discard(name)
        file, name = self._homes[name]
        if file.shapes[name] != shape:
            found = list(file.shapes[name])
            raise self.error(name, f"has shape {found}, but config.json implies {list(shape)}")
        stored = file.view(name, part)
        # FP8 is never converted, since it means nothing without its scales.
        converts = all(t.is_floating_point and t.itemsize > 1 for t in (stored.dtype, dtype))
        if stored.dtype != dtype and not converts:
            raise self.error(name, f"has the unsupported type {stored.dtype}")
        tensor = stored if stored.dtype == dtype else transient_copy(stored, dtype)
        if dtype.is_floating_point and not _is_finite(tensor):
            fault = f"overflows {dtype}" if _is_finite(stored) else "holds NaN or infinity"
            raise self.error(name, fault)
        return tensor

    def bound(self, name: str, widest: float) -> float:
        if name not in self._homes or self.shape_of(name) != ():
            raise self.error(name, "is missing, or is not a single value")
        self._unread.discard(name)
        file, name = self._homes[name]
        return float(file.view(name, ()))

    def stores(self, name: str) -> bool:
        return name in self._homes

    def shape_of(self, name: str) -> Shape:
        file, name = self._homes[name]
        return file.shapes[name]

    def dtype_of(self, name: str) -> torch.dtype:
        file, name = self._homes[name]
        return file.dtype_of(name)

    def unread(self, pattern: str) -> list[str]:
        return sorted(filter(re.compile(pattern).fullmatch, self._unread))

    def check_all_read(self, ignored: str) -> None:
        left = sorted(name for name in self._unread if not re.fullmatch(ignored, name))
        if left:
            others = f", nor have {len(left) - 1} more" if len(left) > 1 else ""
            fault = f"has no place in the model that config.json describes{others}"
            raise self.error(self._homes[left[0]][1], fault)

    def error(self, name: str, fault: str) -> ModelError:
        return ModelError(f"{self._model}: tensor {name} {fault}")


def _is_finite(tensor: Tensor) -> bool:
    # As integers, infinity and NaN come after the finite values of their sign. A signed maximum
    # finds the positive ones and an unsigned one the negative, with no temporary.
    signed, unsigned = _SIGNED_BY_SIZE[tensor.itemsize], f"u{tensor.itemsize}"
    largest = torch.finfo(tensor.dtype).max
    limits = torch.tensor([largest, -largest], dtype=tensor.dtype).view(signed).numpy()
    bits = tensor.view(signed).numpy()
    return bool(bits.max() <= limits[0] and bits.view(unsigned).max() <= limits.view(unsigned)[1])


class DummyCheckpoint:
    """Small random weights, the same on every host and for every division among ranks."""

    _POOL = 1 << 16  # A draw of 16 bits says where a window starts.

    def read(self, name: str, shape: Shape, part: Part, dtype: torch.dtype) -> Tensor:
        if len(shape) > 2:  # the filters of a convolution
            flat = self.read(name, (shape[0], math.prod(shape[1:])), (slice(None),) * 2, dtype)
            return flat.reshape(shape)[part]
        # Drawing billions of values would take minutes, so rows are windows on a short sequence.
        size = self._POOL + shape[-1]
        draws = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * (size + shape[0])), "<u2")
        starts = torch.from_numpy(draws[size:].astype(np.int64))
        if dtype == torch.uint8:
            random: Tensor = torch.from_numpy(draws[:size].astype(np.uint8)).unfold(0, shape[1], 1)
            return random[:, part[1]][starts[part[0]]]
        pool = torch.from_numpy(draws[:size].astype(np.float32)) / 2**16 - 0.5
        if len(shape) == 1:
            centre = 1.0 if name.endswith(".weight") else 0.0
            return (centre + 0.1 * pool[: shape[0]])[part].to(dtype)
        windows: Tensor = (pool * power(shape[1], -0.5)).to(dtype).unfold(0, shape[1], 1)
        return windows[:, part[1]][starts[part[0]]]

    def bound(self, name: str, widest: float) -> float:
        return widest

    def stores(self, name: str) -> bool:
        return False

    def shape_of(self, name: str) -> Shape:
        raise self.error(name, "is missing")

    def dtype_of(self, name: str) -> torch.dtype:
        raise self.error(name, "is missing")

    def unread(self, pattern: str) -> list[str]:
        return []

    def check_all_read(self, ignored: str) -> None:
        pass

    def error(self, name: str, fault: str) -> ModelError:
        return ModelError(f"tensor {name} {fault}")
