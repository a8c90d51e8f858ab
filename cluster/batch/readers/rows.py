"""A row of the input, and the columns that have a meaning."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

MAX_ROW_CHARS = 16 * 2**20
MAX_COLUMNS = 4096
CELL_BYTES = 64  # what a cell costs in memory, even an empty one

ID_COLUMN = "custom_id"
PROMPT_COLUMNS = ("prompt", "messages")

# Parquet has types that JSON lacks, and these go out as their text.
to_json = msgspec.json.Encoder(enc_hook=str).encode


@dataclass(slots=True)
class Row:
    """One row. Blank lines are not rows, so `number` is the same however the file was saved."""

    number: int  # from 0, through all of the input's files
    line: int  # from 1; in Parquet and Arrow, the row's own place
    size: int  # roughly, in bytes
    values: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it could not be read
    file: int = 0  # which of the input's files it is in
    max_tokens: int | None = None  # the higher limit of a retry, in place of the job's


class Wanted(NamedTuple):
    """The columns that a job reads."""

    prompts: tuple[str, ...] = PROMPT_COLUMNS  # plain names, of which a row has one; or none
    named: tuple[str, ...] = ()  # as the user typed them; every file has them all

    @property
    def plain_names(self) -> tuple[str, ...]:
        return (*self.prompts, *map(plain_name, self.named))

    def lacking(self, columns: Iterable[str]) -> list[str]:
        """Those of the `named` that are not among these columns."""
        present = set(map(plain_name, columns))
        return [name for name in self.named if plain_name(name) not in present]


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


class _PlainNames(dict[str, str]):
    """Every row asks for the same few names, so short ones are remembered."""

    def __missing__(self, name: str) -> str:
        plain = "_".join(name.casefold().replace("-", " ").split())
        if len(name) < 100 and len(self) < 4 * MAX_COLUMNS:
            self[name] = plain
        return plain


# A column's name without the differences of typing: `Custom ID` is `custom_id`.
plain_name = _PlainNames().__getitem__


def nearest(names: Iterable[str], columns: Iterable[str]) -> str:
    """Words that offer the column which is most like one of these names, if any is like it."""
    typed = {plain_name(column[:200]): column[:200].strip() for column in columns}
    for name in names:
        if close := difflib.get_close_matches(plain_name(name[:200]), typed, n=1):
            return f"; did you mean {typed[close[0]]!r}?"
    return ""


def cell(values: dict[str, Any], name: str) -> Any:
    """A row's value in the column of this name, however the name is typed."""
    if name in values:
        return values[name]
    wanted = plain_name(name)
    return next((value for column, value in values.items() if plain_name(column) == wanted), None)


def as_text(value: object) -> str:
    """Text as it is, and any other value as in JSON."""
    if isinstance(value, str):
        return value
    return to_json(value).decode().strip('"')  # dates and decimals are JSON strings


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
    for name, value in values.items():
        if plain_name(name) == ID_COLUMN and value is not None and value != "":
            return str(value)
    return None
