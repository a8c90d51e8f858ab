"""Parquet and Arrow files, a few rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.cluster.batch.readers.files import InputFile
from lockstep.cluster.batch.readers.rows import CELL_BYTES, Row
from lockstep.cluster.batch.readers.skipped import SkippedLines
from lockstep.protos.errors import ConfigError

MAX_ROW_BYTES = 256 * 2**20  # the mean over a row group or a record batch

_BATCH_ROWS = 256
_BATCH_BYTES = 8 * 2**20
_BUFFER_BYTES = 2**20  # without a buffer, a row group's column is read whole


class ColumnarReader(ABC):
    """Gives rows, or the same rows as Arrow data, which keeps every type."""

    format: str
    encoding = None

    def __init__(self, file: InputFile, *, must_seek: bool) -> None:
        self._file = file
        self.skipped = SkippedLines(file)  # which stays empty
        if must_seek and file.codec:
            raise ConfigError(f"{file} is {self.format}, which compresses itself; unpack it first")
        with file.open() as content, self._clear_errors():
            self.schema = self._schema(content)
            self.columns = tuple(self.schema.names)
        if len(set(self.columns)) < len(self.columns):
            twice = next(name for name in self.columns if self.columns.count(name) > 1)
            raise ConfigError(f"{file} has two columns named {twice!r:.200}")

    def __iter__(self) -> Iterator[Row]:
        number = 0
        for batch in self.batches():
            with self._clear_errors(f", from row {number + 1}"):
                rows = batch.to_pylist()
            size = batch.nbytes // max(1, len(rows)) + CELL_BYTES * len(self.columns)
            for values in rows:
                yield Row(number, number + 1, size, values)
                number += 1

    def batches(self) -> Iterator[Any]:
        with self._file.open() as content, self._clear_errors():
            yield from self._batches(content)

    @abstractmethod
    def _schema(self, content: IO[bytes]) -> Any: ...

    @abstractmethod
    def _batches(self, content: IO[bytes]) -> Iterator[Any]: ...

    def _rows_at_a_time(self, rows: int, size: int) -> int:
        if rows and size > rows * MAX_ROW_BYTES:
            raise ValueError(f"a row is over the limit of {MAX_ROW_BYTES} bytes")
        return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(1, size)))

    @contextmanager
    def _clear_errors(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
            problem = f"cannot be read as {self.format}{where}: {error}"
            raise ConfigError(f"{self._file} {problem}") from None


class ParquetReader(ColumnarReader):
    """Reads part of a row group at a time."""

    format = "Parquet"

    def __init__(self, file: InputFile) -> None:
        super().__init__(file, must_seek=True)

    def _schema(self, content: IO[bytes]) -> Any:
        return pq.ParquetFile(content).schema_arrow

    def _batches(self, content: IO[bytes]) -> Iterator[Any]:
        with pq.ParquetFile(content, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                count = self._rows_at_a_time(group.num_rows, group.total_byte_size)
                yield from file.iter_batches(count, row_groups=[index], use_threads=False)


class ArrowReader(ColumnarReader):
    """Reads Arrow's file format, which is also Feather's, or the streams that `datasets` saves."""

    format = "Arrow"

    def __init__(self, file: InputFile, *, is_stream: bool) -> None:
        self._is_stream = is_stream
        super().__init__(file, must_seek=not is_stream)

    def _schema(self, content: IO[bytes]) -> Any:
        return self._open(content).schema

    def _batches(self, content: IO[bytes]) -> Iterator[Any]:
        file = self._open(content)
        for batch in (
            file if self._is_stream else map(file.get_batch, range(file.num_record_batches))
        ):
            batch.validate(full=True)  # Arrow trusts a file's offsets, and a wrong one would crash
            count = self._rows_at_a_time(len(batch), batch.nbytes)
            yield from (batch.slice(start, count) for start in range(0, len(batch), count))

    def _open(self, content: IO[bytes]) -> Any:
        open_it = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        return open_it(content, options=pa.ipc.IpcReadOptions(use_threads=False))
