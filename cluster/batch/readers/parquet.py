"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.cluster.batch.readers.rows import CELL_BYTES, Row
from lockstep.protos.errors import ConfigError

_BATCH_ROWS = 256
_BATCH_BYTES = 8 * 2**20
_BUFFER_BYTES = 2**20  # without a buffer, a row group's column is read whole


class ParquetReader:
    """Gives rows, or the same rows as Arrow data, which keeps every type."""

    format = "Parquet"
    encoding = None

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            self.schema = file.schema_arrow
        self.columns = tuple(self.schema.names)
        if len(set(self.columns)) < len(self.columns):
            raise ConfigError(f"{path} has two columns with one name")

    def __iter__(self) -> Iterator[Row]:
        number = 0
        for batch in self.batches():
            with self._clear_errors():
                rows = batch.to_pylist()
            for values in rows:
                size = batch.nbytes // len(rows) + CELL_BYTES * len(values)
                yield Row(number, number + 1, size, values)
                number += 1

    def batches(self) -> Iterator[Any]:
        with self._open() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                fitting = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                count = max(1, min(_BATCH_ROWS, fitting))
                yield from file.iter_batches(count, row_groups=[index], use_threads=False)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with (
            self._path.open("rb") as stream,
            self._clear_errors(),
            pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file,
        ):
            yield file

    @contextmanager
    def _clear_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise ConfigError(f"{self._path} cannot be read as Parquet: {error}") from None
