"""Joins the input's columns and the saved results as Parquet."""

import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.cluster.batch.readers.parquet import ParquetReader
from lockstep.cluster.batch.readers.rows import chunks
from lockstep.cluster.batch.records import OUTPUT_VERSION, as_text
from lockstep.cluster.batch.source import Source

_BATCH_ROWS = 256
_GROUP_BYTES = 8 * 2**20

ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def write_parquet(
    file: BinaryIO,
    source: Source,
    kept: list[str],
    results: dict[str, type],
    records: Iterator[bytes],
) -> None:
    """Write a row group at a time."""
    batches = (_joined(*chunk, results, records) for chunk in _kept_columns(source, kept))
    group = [next(batches)]
    size = group[0].nbytes
    with pq.ParquetWriter(file, group[0].schema) as writer:
        for batch in batches:
            if size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
            group.append(batch)
            size += batch.nbytes
        writer.write_table(pa.Table.from_batches(group))


def _joined(count: int, kept: Any, results: dict[str, type], records: Iterator[bytes]) -> Any:
    rows = [msgspec.json.decode(record) for record in itertools.islice(records, count)]
    schema, columns = kept.schema, kept.columns
    for place, (name, kind) in enumerate(results.items()):
        schema = schema.append(pa.field(name, ARROW_TYPES[kind]))
        columns.append(pa.array([row[place] for row in rows], ARROW_TYPES[kind]))
    metadata = {**(schema.metadata or {}), b"lockstep.output_version": str(OUTPUT_VERSION)}
    return pa.RecordBatch.from_arrays(columns, schema=schema.with_metadata(metadata))


def _kept_columns(source: Source, kept: list[str]) -> Iterator[tuple[int, Any]]:
    """Batches, each with its count of rows, which one of no columns does not know."""
    kinds = {name: _common_type(source.columns.get(name, set())) for name in kept}
    readers = [reader for reader in source.readers if isinstance(reader, ParquetReader)]
    if len(readers) == len(source.readers):
        schema = _common_schema([reader.schema for reader in readers], kinds)
        for batch in itertools.chain.from_iterable(reader.batches() for reader in readers):
            arrays = [_as_field(batch, field, kinds[field.name]) for field in schema]
            yield len(batch), pa.RecordBatch.from_arrays(arrays, schema=schema)
        return
    for chunk in chunks(source.rows, _BATCH_ROWS, _GROUP_BYTES):
        columns = {
            name: _column([row.values.get(name) for row in chunk], kind)
            for name, kind in kinds.items()
        }
        yield len(chunk), pa.RecordBatch.from_pydict(columns)


def _common_schema(schemas: list[Any], kinds: dict[str, type]) -> Any:
    """A column keeps its Arrow type if every file that has it agrees on that."""
    first = schemas[0]
    if all(schema.equals(first) for schema in schemas):
        return pa.schema([first.field(name) for name in kinds], first.metadata)
    fields = []
    for name, kind in kinds.items():
        types = {s.field(name).type for s in schemas if name in s.names} - {pa.null()}
        fields.append(pa.field(name, types.pop() if len(types) == 1 else ARROW_TYPES[kind]))
    return pa.schema(fields)


def _as_field(batch: Any, field: Any, kind: type) -> Any:
    column = batch[field.name] if field.name in batch.schema.names else pa.nulls(len(batch))
    if column.type == field.type:
        return column
    if column.type == pa.null():
        return pa.nulls(len(batch), field.type)
    return _column(column.to_pylist(), kind)


def _common_type(kinds: set[type]) -> type:
    """Lists, objects and mixtures become text."""
    if kinds == {int, float}:
        return float
    return next(iter(kinds)) if len(kinds) == 1 and kinds <= ARROW_TYPES.keys() else str


def _column(values: list[Any], kind: type) -> Any:
    convert = as_text if kind is str else kind
    return pa.array([None if v is None else convert(v) for v in values], ARROW_TYPES[kind])
