"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.cluster.batch.rows import Row
from lockstep.protos.errors import ConfigError

_BATCH_ROWS = 256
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
                yield Row(number, number + 1, batch.nbytes // len(rows), values)
                number += 1

    def batches(self) -> Iterator[Any]:
        with self._open() as file:
            yield from file.iter_batches(_BATCH_ROWS, use_threads=False)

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
