"""Writes tensors to safetensors files as their bytes arrive, so that none is held in memory."""

import json
import math
import shutil
from pathlib import Path
from typing import BinaryIO

from lockstep.protos.errors import ModelError
from lockstep.protos.training import MAX_NAME_CHARS, TensorPiece
from lockstep.workers.loading.weight_files import StoredTensor

MAX_TENSORS = 2**20
MAX_AXES = 8
# A file's header is written last, into this much room. The format lets spaces fill the rest.
_HEADER_BYTES = 2**17 - 8
_SHARD_BYTES = 2**27  # Files are hashed side by side, so even a small model gets a few.
_BLOCK_BYTES = 16 * 2**20
# torch's names for types, each with safetensors' name and its size.
_TYPES = {
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "int32": ("I32", 4),
    "int64": ("I64", 8),
    "bool": ("BOOL", 1),
}


class ShardWriter:
    """After a `ModelError` or an `OSError`, its files are of no use."""

    def __init__(self, folder: Path) -> None:
        self.names: dict[str, None] = {}  # of the tensors begun so far
        self._folder = folder
        self._file: BinaryIO | None = None
        self._shards = 0
        self._entries: list[str] = []
        self._header_bytes = self._data_bytes = 0
        self._next: TensorPiece | None = None  # what the rest of an unfinished tensor must be like

    def add(self, piece: TensorPiece) -> None:
        """Take the next piece of a tensor that a trainer sends."""
        name, expected = piece.name, self._next
        if not 0 < len(name) <= MAX_NAME_CHARS:
            raise ModelError(f"a tensor's name must have 1 to {MAX_NAME_CHARS} characters")
        if piece.dtype not in _TYPES:
            raise ModelError(f"tensor {name} has the unsupported type {piece.dtype:.80}")
        if len(piece.shape) > MAX_AXES:
            raise ModelError(f"tensor {name} has more than {MAX_AXES} axes")
        stored_type, item_bytes = _TYPES[piece.dtype]
        size, end = math.prod(piece.shape) * item_bytes, piece.offset + len(piece.data)
        if (
            expected is not None
            and TensorPiece(name, piece.dtype, piece.shape, piece.offset) != expected
        ):
            raise self._cut_short(expected)
        if end > size or (expected is None and piece.offset):
            raise ModelError(f"tensor {name} has {size} bytes, and got {piece.offset} to {end}")
        if expected is None:
            self._begin(name, stored_type, piece.shape, size)
        assert self._file
        self._file.write(piece.data)
        self._next = TensorPiece(name, piece.dtype, piece.shape, end) if end < size else None

    def carry_over(self, path: Path, name: str, stored: StoredTensor) -> None:
        """Take a tensor from another safetensors file, as it is."""
        self._begin(name, stored.dtype, stored.shape, stored.stop - stored.start)
        assert self._file
        with path.open("rb") as source:
            source.seek(stored.start)
            for start in range(stored.start, stored.stop, _BLOCK_BYTES):
                self._file.write(source.read(min(_BLOCK_BYTES, stored.stop - start)))

    def finish(self) -> None:
        """Complete the file that is being written. More tensors may follow, in another."""
        if self._next is not None:
            raise self._cut_short(self._next)
        if self._file is not None:
            header = f"{{{','.join(self._entries)}}}".encode().ljust(_HEADER_BYTES)
            self._file.seek(0)
            self._file.write(_HEADER_BYTES.to_bytes(8, "little") + header)
        self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _begin(self, name: str, stored_type: str, shape: tuple[int, ...], size: int) -> None:
        if name in self.names:
            raise ModelError(f"tensor {name} was sent twice")
        if len(self.names) >= MAX_TENSORS:
            raise ModelError(f"an update may have {MAX_TENSORS} tensors")
        if size > (free := shutil.disk_usage(self._folder).free):
            raise ModelError(
                f"tensor {name} has {size} bytes, and {self._folder.parent} has room for {free}: "
                "start the server with a larger TMPDIR"
            )
        self.names[name] = None

        def entry() -> str:
            offsets = [self._data_bytes, self._data_bytes + size]
            fields = {"dtype": stored_type, "shape": shape, "data_offsets": offsets}
            return json.dumps({name: fields})[1:-1]

        is_full = self._header_bytes + len(entry()) + 2 > _HEADER_BYTES
        if self._file is None or is_full or self._data_bytes >= _SHARD_BYTES:
            self.finish()
            self._shards += 1
            self._file = (self._folder / f"update-{self._shards:06}.safetensors").open("wb")
            self._file.seek(8 + _HEADER_BYTES)
            self._entries, self._header_bytes, self._data_bytes = [], 0, 0
        self._entries.append(entry())
        self._header_bytes += len(self._entries[-1]) + 1
        self._data_bytes += size

    @staticmethod
    def _cut_short(expected: TensorPiece) -> ModelError:
        return ModelError(f"tensor {expected.name} was cut short after {expected.offset} bytes")
