"""Joins the input's columns and the saved results as Parquet."""

import base64
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.cluster.batch.readers.columnar import ColumnarReader
from lockstep.cluster.batch.readers.rows import as_text, chunks
from lockstep.cluster.batch.schema import Kind
from lockstep.cluster.batch.source import Source, WideInt
from lockstep.cluster.batch.writers.layout import Layout
from lockstep.cluster.batch.writers.records import OUTPUT_VERSION, Vector
from lockstep.protos.errors import ConfigError

_BATCH_ROWS = 256
_GROUP_BYTES = 4 * 2**20  # writing a row group takes several times its size
_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


class ParquetJoiner:
    """Writes ranges of rows. It keeps its place in the input, so the next range costs no search."""

    def __init__(self, source: Source, layout: Layout, vector_width: int | None) -> None:
        self._source = source
        self._kinds = {name: _common_type(source.columns[name]) for name in layout.kept}
        self._results = layout.results.kinds
        self._vector_width = vector_width
        readers = [reader for reader in source.readers if isinstance(reader, ColumnarReader)]
        self._readers = readers if len(readers) == len(source.readers) else []
        if self._readers:
            self._kept = _common_schema([reader.schema for reader in readers], self._kinds)
        else:
            self._kept = pa.schema([(name, _ARROW_TYPES[k]) for name, k in self._kinds.items()])
        added = [pa.field(name, _arrow_type(k, vector_width)) for name, k in self._results.items()]
        metadata = {**(self._kept.metadata or {}), b"lockstep.output_version": str(OUTPUT_VERSION)}
        self._schema = pa.schema([*self._kept, *added], metadata)
        self._position = -1  # the number of the first row of `_held`, or else of `_ahead`
        self._ahead: Iterator[tuple[int, list[Any]]] = iter(())
        self._held: tuple[int, list[Any]] | None = None  # a batch that the last range ended in

    def check_columns(self) -> None:
        """Refuse a column that Parquet has no type for, which a write would find after the work.

        Text files have no such column, but they are tried too. Arrow's first array imports pandas,
        if that is installed, and a short job's peak should show what a long one will take.
        """
        # A real row is tried, since pyarrow cannot make up an array of every type that it writes.
        _, columns = next(self._kept_from_file(0))
        samples = {f.type: (f, column) for f, column in zip(self._kept, columns, strict=True)}
        for field, column in samples.values():
            try:
                pq.write_table(pa.table([column.slice(0, 1)], ["a"]), pa.BufferOutputStream())
            except pa.ArrowException:
                raise ConfigError(
                    f"Parquet cannot hold the column {field.name!r:.200}, of the type "
                    f"{field.type!s:.200}; write JSONL instead"
                ) from None

    def write(self, file: IO[bytes], rows: range, records: Iterator[bytes]) -> None:
        """Write a row group at a time."""
        # The allocators keep what the last file and the rows since then have freed, and would
        # still take more for this one.
        for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
            pool.release_unused()
        group: list[Any] = []
        size = 0
        with pq.ParquetWriter(file, self._schema) as writer:
            for count, kept in self._kept_in(rows):
                if size >= _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, size = [], 0
                columns = [*kept, *self._result_columns(itertools.islice(records, count))]
                group.append(pa.RecordBatch.from_arrays(columns, schema=self._schema))
                size += group[-1].nbytes
            writer.write_table(pa.Table.from_batches(group, self._schema))

    def _result_columns(self, records: Iterator[bytes]) -> Iterator[Any]:
        cells = zip(*map(msgspec.json.decode, records), strict=True)
        for kind, values in zip(self._results.values(), cells, strict=True):
            if kind is Vector:
                values = tuple(v and np.frombuffer(base64.b64decode(v), "<f4") for v in values)
            yield result_column(values, kind, self._vector_width)

    def _kept_in(self, rows: range) -> Iterator[tuple[int, list[Any]]]:
        """The kept columns in batches, each with its count of rows, since it may have no column."""
        file = self._source.file_of(rows.start)
        if not self._source.starts[file] <= self._position <= rows.start:
            self._position, self._held = self._source.starts[file], None
            self._ahead = self._kept_from_file(file)
        while self._position < rows.stop and (batch := self._held or next(self._ahead, None)):
            count, columns = batch
            start = max(0, rows.start - self._position)
            if (taken := min(count, rows.stop - self._position) - start) > 0:
                yield taken, [column.slice(start, taken) for column in columns]
            if self._position + count > rows.stop:
                self._held = batch
                return
            self._position, self._held = self._position + count, None

    def _kept_from_file(self, first: int) -> Iterator[tuple[int, list[Any]]]:
        kinds = self._kinds
        if self._readers:
            for index, reader in enumerate(self._readers[first:], first):
                for batch in self._source.as_counted(index, reader.batches(), len):
                    yield len(batch), [_as_field(batch, f, kinds[f.name]) for f in self._kept]
            return
        for chunk in chunks(self._source.rows_from_file(first), _BATCH_ROWS, _GROUP_BYTES):
            cells = [row.values for row in chunk]
            yield (
                len(chunk),
                [_column([c.get(name) for c in cells], k) for name, k in kinds.items()],
            )


def result_column(values: Sequence[Any], kind: Kind, vector_width: int | None) -> Any:
    """A row with no vector gets NaNs, since older pyarrows cannot read a null one from Parquet."""
    if kind is not Vector:
        return pa.array(values, _arrow_type(kind))
    vectors = np.full((len(values), vector_width or 0), np.nan, np.float32)
    for place, value in enumerate(values):
        if value is not None:
            vectors[place] = value
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), vector_width)


def _arrow_type(kind: Kind, vector_width: int | None = None) -> Any:
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct([(name, _arrow_type(inner)) for name, inner in kind.items()])
    if kind is Vector:
        return pa.list_(pa.float32(), vector_width)
    return _ARROW_TYPES.get(kind, pa.string())


def _common_schema(schemas: list[Any], kinds: dict[str, type]) -> Any:
    """A column keeps its Arrow type if every file that has it agrees on that."""
    first = schemas[0]
    if all(schema.equals(first) for schema in schemas):
        return pa.schema([first.field(name) for name in kinds], first.metadata)
    fields = []
    for name, kind in kinds.items():
        types = {s.field(name).type for s in schemas if s.get_field_index(name) >= 0} - {pa.null()}
        fields.append(pa.field(name, types.pop() if len(types) == 1 else _ARROW_TYPES[kind]))
    return pa.schema(fields)


def _as_field(batch: Any, field: Any, kind: type) -> Any:
    place = batch.schema.get_field_index(field.name)
    column = batch.column(place) if place >= 0 else pa.nulls(len(batch))
    if column.type == field.type:
        return column
    if column.type == pa.null():
        return pa.nulls(len(batch), field.type)
    return _column(column.to_pylist(), kind)


def _common_type(kinds: set[type]) -> type:
    """Lists, objects and mixtures become text."""
    if kinds == {int, float}:
        return float
    kinds = kinds - {WideInt}
    return next(iter(kinds)) if len(kinds) == 1 and kinds <= _ARROW_TYPES.keys() else str


def _column(values: list[Any], kind: type) -> Any:
    convert = as_text if kind is str else kind
    return pa.array([None if v is None else convert(v) for v in values], _ARROW_TYPES[kind])
