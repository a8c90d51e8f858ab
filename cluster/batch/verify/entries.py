"""A row of the output in the form that is compared: as the file has it, or as it should."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import msgspec

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.outcomes import Outcome
from lockstep.cluster.batch.readers.delimited import CsvReader, allow_long_cells
from lockstep.cluster.batch.readers.files import InputFile
from lockstep.cluster.batch.readers.formats import Reader, open_reader
from lockstep.cluster.batch.readers.headers import ADD_A_HEADER
from lockstep.cluster.batch.readers.jsonl import load_json
from lockstep.cluster.batch.readers.listing import Listing
from lockstep.cluster.batch.readers.rows import (
    ID_COLUMN,
    MAX_ROW_CHARS,
    Row,
    Wanted,
    as_text,
    plain_name,
)
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.storage.destination import FORMATS, Destination
from lockstep.cluster.batch.writers.layout import Layout
from lockstep.protos.errors import ConfigError, InvalidRequestError, LockstepError

# These differ from run to run. So does the model's name, if its folder lies elsewhere.
_OF_ONE_RUN = (
    "id",
    "created",
    "created_at",
    "completed_at",
    "model",
    "metrics",
    "system_fingerprint",
)
_PLACE = re.compile(r"\b(?:line|row) \d+: ")
_LINE_END = re.compile("(?:\r\n?|\n)\ufeff*")  # the reader of CSV makes a bare LF of each


@dataclass(slots=True)
class Entry:
    """What was copied from the input, and what came of it."""

    copied: JsonObject = field(default_factory=dict)
    results: JsonObject = field(default_factory=dict)
    error: str | None = None  # without the row's place, which depends on how the input was saved
    fingerprint: str | None = None  # None if the row has no place for one, and "" if it lacks one
    problem: str | None = None  # why there are no results to compare
    code: str | None = None  # the error's, which only OpenAI's shape has a place for
    doubt: str | None = None  # why other results in the file would prove nothing
    was_cut: bool = False  # whether a limit ended the reply before the tokens that it asked for

    @property
    def completion_tokens(self) -> int:
        """0 if the row has no such count."""
        holder = self.results
        for name in ("response", "body", "usage") if "response" in holder else ():
            holder = next(iter(_objects(holder.get(name))), {})
        count = holder.get("completion_tokens", holder.get("output_tokens"))
        return count if isinstance(count, int) else 0


class Entries:
    """Reads an output, and makes what each of its rows should read as."""

    def __init__(self, output: Destination, source: Source, recipe: Recipe) -> None:
        self._source = source
        self._is_folder = output.is_folder
        allow_long_cells()  # for `expected`
        with _unreadable():
            if output.is_folder:
                files = [
                    InputFile(*each) for each in Listing(source.stores).in_folder(output.location)
                ]
            else:
                files = [InputFile(output.location)] if output.has_content() else []
            suffixes = (PurePath(file.location.name).suffix[1:] for file in files)
            self._format = next((each for each in suffixes if each in FORMATS), output.format)
            self._layout = layout = Layout(source, recipe, self._format)
            self._readers = [(file, self._open(file)) for file in files]
        usual = layout.results.usual
        # The usual results go by their usual names, and a schema's fields by their columns'.
        self._results = {n: n for n in layout.results.kinds if n not in usual.values()} | usual
        self._kept = layout.kept
        for file, reader in self._readers:
            if columns := set(reader.columns):
                if lacking := [name for name in layout.results.kinds if name not in columns]:
                    raise LockstepError(f"{file} has no column {lacking[0]}, which a job writes")
                # A copied column that was dropped or renamed takes nothing from the replies.
                self._kept = [name for name in self._kept if name in columns]
        self.lost_columns = [name for name in layout.kept if name not in self._kept]

    def written(self) -> Iterator[tuple[str, Entry]]:
        """Each row of the output, with its place."""
        with _unreadable():
            for file, reader in self._readers:
                unit = "line" if reader.encoding else "row"
                unit = f"{file.location.name}, {unit}" if self._is_folder else unit
                for row in reader:
                    entry = Entry(problem=row.problem) if row.problem else self._of(row.values)
                    yield f"{unit} {row.line}", entry

    def expected(self, row: Row, outcome: Outcome) -> Entry:
        """What `written` would give for this row, had the job just written it."""
        layout, names = self._layout, self._layout.columns
        if self._format == "parquet":
            cells = [*(self._widened(row, n) for n in layout.kept), *layout.values(row, outcome)]
            return self._of(dict(zip(names, cells, strict=True)))
        is_csv, text = self._format == "csv", layout.record(row, outcome).decode()
        if len(text) > MAX_ROW_CHARS:
            return Entry(problem=f"its line is over the limit of {MAX_ROW_CHARS} characters")
        if not is_csv:
            return self._of(msgspec.json.decode(text))
        cells = [*next(csv.reader(io.StringIO(_LINE_END.sub("\n", text))))]
        return self._of(dict(zip(names, cells, strict=True)))

    def _open(self, file: InputFile) -> Reader:
        layout, usual = self._layout, self._layout.results.usual
        if layout.header:
            with file.open() as content:  # odd headings would mislead a search for the header
                if content.read(len(layout.header)) == layout.header:
                    return CsvReader(file, "utf-8", Wanted(), layout.columns)
        count = usual.get("completion_tokens", usual["prompt_tokens"])
        return open_reader(file, Wanted((plain_name(count),)), None)

    def _widened(self, row: Row, name: str) -> object:
        """In Parquet, a column of whole numbers and fractions holds only floats."""
        value = row.values.get(name)
        return (
            float(value)
            if value is not None and self._source.columns[name] == {int, float}
            else value
        )

    def _of(self, values: JsonObject) -> Entry:
        if self._source.is_openai and self._format == "jsonl":
            return _of_openai(values)
        copied = {name: _as_text(values.get(name)) for name in self._kept}
        results = {kind: _as_text(values.get(name)) for kind, name in self._results.items()}
        entry = Entry(copied, results, _cause(results.pop("error")))
        for name in ("prompt_tokens", "completion_tokens"):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                if (count := float(results.get(name) or "")).is_integer():  # pandas saves 16.0
                    entry.results[name] = int(count)
        if "embedding" in self._layout.results.usual:
            entry.results["embedding"] = _vector(results["embedding"])
        if details := results.get("details"):
            with contextlib.suppress(InvalidRequestError):
                entry.results["details"] = _lasting_part(load_json(details, "details"), entry)
        return entry


def _as_text(value: object) -> str | None:
    """CSV cannot tell an empty cell from none, or a number from its digits."""
    return None if value is None else as_text(value) or None


def _vector(text: str | None) -> object:
    """As a list, so that a difference is named by its place. An error row's NaNs are no vector."""
    with contextlib.suppress(InvalidRequestError):
        values = load_json(text or "null", "embedding")
        return None if isinstance(values, list) and values.count(None) == len(values) else values
    return text


def _cause(error: str | None) -> str | None:
    return error and _PLACE.split(error, 1)[-1]


def _of_openai(line: JsonObject) -> Entry:
    name = ID_COLUMN if line.get(ID_COLUMN) not in (None, "") else "id"
    entry, response, error = (
        Entry({name: _as_text(line.get(name))}),
        line.get("response"),
        line.get("error"),
    )
    if isinstance(response, dict):
        response = {
            **response,
            "request_id": None,
            "body": _lasting_part(response.get("body"), entry),
        }
    entry.results["response"] = response
    if error is not None:
        entry.error = _cause(as_text(error.get("message") if isinstance(error, dict) else error))
        entry.code = _as_text(error.get("code")) if isinstance(error, dict) else None
    return entry


def _lasting_part(reply: Any, entry: Entry) -> Any:
    """Take from a reply, which may be any JSON, all that another run would have otherwise."""
    if not isinstance(reply, dict):
        return reply
    entry.fingerprint = _as_text(reply.get("system_fingerprint")) or ""
    for usage in _objects(reply.get("usage")):
        usage.pop("prompt_tokens_details", None)
        usage.pop("completion_tokens_details", None)  # an earlier release wrote none
        usage.pop("input_tokens_details", None)
        # A message counts the cached part of its prompt apart from the rest.
        counts = usage.get("input_tokens"), usage.pop("cache_read_input_tokens", None)
        if isinstance(counts[0], int) and isinstance(counts[1], int):
            usage["input_tokens"] = counts[0] + counts[1]
    for part in (*_objects(reply.get("output")), *_objects(reply.get("content"))):
        part.pop("id", None)
        part.pop("call_id", None)
    for choice in _objects(reply.get("choices")):
        for message in _objects(choice.get("message")):
            for call in _objects(message.get("tool_calls")):
                call.pop("id", None)
    return {name: value for name, value in reply.items() if name not in _OF_ONE_RUN}


def _objects(value: object) -> list[JsonObject]:
    """The value if it is an object, or the objects in it if it is a list."""
    return [
        each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)
    ]


@contextlib.contextmanager
def _unreadable() -> Iterator[None]:
    """Replies that cannot be read do not hold, which is a failure and no mistake of usage."""
    try:
        yield
    except ConfigError as error:
        raise LockstepError(str(error).removesuffix(ADD_A_HEADER)) from None
