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
    if isinstance(source.rows, ParquetReader):
        yield from ((len(batch), batch.select(kept)) for batch in source.rows.batches())
        return
    kinds = {name: _common_type(source.columns.get(name, set())) for name in kept}
    for chunk in chunks(source.rows, _BATCH_ROWS, _GROUP_BYTES):
        columns = {
            name: _column([row.values.get(name) for row in chunk], kind)
            for name, kind in kinds.items()
        }
        yield len(chunk), pa.RecordBatch.from_pydict(columns)


def _common_type(kinds: set[type]) -> type:
    """Lists, objects and mixtures become text."""
    if kinds == {int, float}:
        return float
    return next(iter(kinds)) if len(kinds) == 1 and kinds <= ARROW_TYPES.keys() else str


def _column(values: list[Any], kind: type) -> Any:
    convert = as_text if kind is str else kind
    return pa.array([None if v is None else convert(v) for v in values], ARROW_TYPES[kind])
