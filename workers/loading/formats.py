"""Readers of weight files. They map a tensor only while it is in use, so no file stays resident."""

import math
import mmap
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lockstep.protos.errors import ModelError
from lockstep.workers.loading.weight_files import read_header

Part = tuple[slice, ...]

_TYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,  # Most tools store these powers of two as plain bytes too.
}


def _transient_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def transient_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy whose memory goes back to the system when it is dropped, as `malloc`'s may not."""
    if tensor.itemsize == 8 and dtype.itemsize == 2:
        # torch rounds f64 to 16 bits through f32 on some CPUs, and directly on others.
        tensor = transient_copy(tensor, torch.float32)
    pages = _transient_pages(tensor.numel() * dtype.itemsize)
    return torch.frombuffer(pages, dtype=dtype).view(tensor.shape).copy_(tensor)


class SafetensorsFile:
    """Read here since `safetensors` maps files whole, and names no tensor when one is cut short."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = read_header(path)
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}

    def dtype_of(self, name: str) -> torch.dtype:
        if (stored := self._entries[name].dtype) not in _TYPES:
            raise ModelError(f"tensor {name} in {self._path} has the unsupported type {stored}")
        return _TYPES[stored]

    def view(self, name: str, part: Part) -> Tensor:
        """Part of a tensor. The rest is not read."""
        entry, shape, dtype = self._entries[name], self.shapes[name], self.dtype_of(name)
        if entry.stop - entry.start != math.prod(shape) * dtype.itemsize:
            raise ModelError(f"tensor {name} in {self._path} has the wrong size for its shape")
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if len(part) == len(shape) == 2 and 0 < len(columns := range(shape[1])[part[1]]) < shape[1]:
            # Mapped, some columns of every row would bring the whole matrix into memory.
            starts = range(entry.start + columns.start * dtype.itemsize, entry.stop, row_bytes)
            values = self._read(starts[part[0]], len(columns) * dtype.itemsize, dtype)
            return values.view(-1, len(columns))
        if entry.start % dtype.itemsize:
            # Early writers did not pad the header, and kernels may assume aligned values.
            if not part:
                return self._read([entry.start], entry.stop - entry.start, dtype).view(shape)
            starts = range(entry.start, entry.stop, row_bytes)[part[0]]
            values = self._read(starts[:1], len(starts) * row_bytes, dtype)
            return values.view(-1, *shape[1:])[:, *part[1:]]
        skip = entry.start % mmap.ALLOCATIONGRANULARITY
        first = entry.start - skip
        with self._path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), entry.stop - first, access=mmap.ACCESS_COPY, offset=first
            )
        return torch.frombuffer(pages, dtype=dtype, offset=skip).view(shape)[part]

    def _read(self, starts: Sequence[int], span_bytes: int, dtype: torch.dtype) -> Tensor:
        """The file's `span_bytes` from each of `starts`, end to end."""
        pages = _transient_pages(len(starts) * span_bytes)
        with self._path.open("rb", buffering=0) as file, memoryview(pages) as memory:
            for i, start in enumerate(starts):
                rest = memory[i * span_bytes : (i + 1) * span_bytes]
                while rest:  # one call reads at most 2 GB
                    if not (count := os.preadv(file.fileno(), [rest], start)):
                        raise ModelError(f"{self._path} was truncated while it was being read")
                    rest, start = rest[count:], start + count
        return torch.frombuffer(pages, dtype=dtype)


class PickleFile:
    """A file from `torch.save`, loaded with `weights_only=True` so that it can run no code."""

    # torch maps the file whole. Mapping it afresh, this often in all, lets go of what was read.
    _REMAPS = 16

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mappable = zipfile.is_zipfile(path)  # files from before torch 1.6 are not
        self._tensors = self._load()
        self._viewed_bytes = 0
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def _load(self) -> dict[str, Tensor]:
        try:
            tensors = torch.load(self._path, "cpu", weights_only=True, mmap=self._mappable)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ModelError(
                f"{self._path} is truncated, damaged, or holds more than tensors"
                f" ({type(error).__name__})"
            ) from error
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise ModelError(f"{self._path} must hold a dict of tensors")
        return tensors

    def dtype_of(self, name: str) -> torch.dtype:
        if (stored := self._tensors[name].dtype) not in _TYPES.values():
            raise ModelError(f"tensor {name} in {self._path} has the unsupported type {stored}")
        return stored

    def view(self, name: str, part: Part) -> Tensor:
        self.dtype_of(name)
        tensor = self._tensors[name].detach()
        self._viewed_bytes += tensor.nbytes
        if self._mappable and self._viewed_bytes * self._REMAPS > self._path.stat().st_size:
            self._tensors, self._viewed_bytes = self._load(), 0
        return tensor[part]


WeightFile = SafetensorsFile | PickleFile


def open_weight_file(path: Path) -> WeightFile:
    try:
        return SafetensorsFile(path) if path.suffix == ".safetensors" else PickleFile(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from error
