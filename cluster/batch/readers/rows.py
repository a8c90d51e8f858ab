"""A row of the input, and the columns that have a meaning."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

MAX_ROW_CHARS = 16 * 2**20
MAX_COLUMNS = 4096
CELL_BYTES = 64  # what a cell costs in memory, even an empty one

ID_COLUMN = "custom_id"
PROMPT_COLUMNS = ("prompt", "messages")

# Parquet has types that JSON lacks, and these go out as their text.
to_json = msgspec.json.Encoder(enc_hook=str).encode


@dataclass(frozen=True, slots=True)
class Row:
    """One row. Blank lines are not rows, so `number` is the same however the file was saved."""

    number: int  # from 0, through all of the input's files
    line: int  # from 1; in Parquet, the row's own place
    size: int  # roughly, in bytes
    values: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it could not be read
    file: int = 0  # which of the input's files it is in


def chunks(rows: Iterable[Row], max_rows: int, max_bytes: int) -> Iterator[list[Row]]:
    """The rows in lists, each of which ends on reaching either bound."""
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += row.size
        if len(chunk) >= max_rows or size >= max_bytes:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def plain_name(name: str) -> str:
    """A column's name without the differences of typing: `Custom ID` is `custom_id`."""
    return "_".join(name.casefold().replace("-", " ").split())


def prompt_names(prompt_column: str | None) -> tuple[str, ...]:
    """The plain names of the columns that may hold a prompt."""
    return PROMPT_COLUMNS if prompt_column is None else (plain_name(prompt_column),)


def filled(values: dict[str, Any], names: Iterable[str]) -> list[str]:
    """The columns of a row that go by one of these plain names, and are not empty."""
    return [
        name
        for name, value in values.items()
        if value is not None and plain_name(name) in names and value != ""
    ]


def id_columns(names: Iterable[str]) -> list[str]:
    """Those of these columns that are `custom_id`, however it is typed."""
    return [name for name in names if plain_name(name) == ID_COLUMN]


def custom_id(values: dict[str, Any]) -> str | None:
    """A row's id as text, so that it is the same in every format."""
    names = filled(values, (ID_COLUMN,))
    return str(values[names[0]]) if names else None
