"""A row of the output in the form that is compared: as the file has it, or as it should."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.batch.answers import Outcome
from lockstep.cluster.batch.layout import Layout
from lockstep.cluster.batch.outputs import has_content
from lockstep.cluster.batch.readers.delimited import ADD_A_HEADER, CsvReader, allow_long_cells
from lockstep.cluster.batch.readers.files import Reader, open_reader
from lockstep.cluster.batch.readers.jsonl import load_json
from lockstep.cluster.batch.readers.rows import ID_COLUMN, MAX_ROW_CHARS, Row
from lockstep.cluster.batch.records import RESULT_COLUMNS, as_text
from lockstep.cluster.batch.source import Source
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

    def __init__(self, path: Path, source: Source) -> None:
        self._path = path
        self._source = source
        self._layout = layout = Layout(source)
        self._suffix = path.suffix.lower()
        self._results = dict(zip(RESULT_COLUMNS, layout.results, strict=True))
        self._kept = layout.kept
        allow_long_cells()  # for `expected`
        with _unreadable():
            self._reader = self._open() if has_content(path) else None
        if self._reader and (columns := self._reader.columns):
            if lacking := [name for name in layout.results if name not in columns]:
                raise LockstepError(f"{path} has no column {lacking[0]}, which a job writes")
            # A copied column that was dropped or renamed takes nothing from the replies.
            self._kept = [name for name in layout.kept if name in columns]
        self.lost_columns = [name for name in layout.kept if name not in self._kept]

    def written(self) -> Iterator[tuple[int, Entry]]:
        """Each row of the file, with its line."""
        with _unreadable():
            for row in self._reader or ():
                yield row.line, Entry(problem=row.problem) if row.problem else self._of(row.values)

    def expected(self, row: Row, outcome: Outcome) -> Entry:
        """What `written` would give for this row, had the job just written it."""
        layout = self._layout
        names = [*layout.kept, *layout.results]
        if self._suffix == ".parquet":
            cells = [*(self._widened(row, n) for n in layout.kept), *layout.values(row, outcome)]
            return self._of(dict(zip(names, cells, strict=True)))
        is_csv = self._suffix == ".csv"
        text = (layout.csv_line if is_csv else layout.json_line)(row, outcome).decode()
        if len(text) > MAX_ROW_CHARS:
            return Entry(problem=f"its line is over the limit of {MAX_ROW_CHARS} characters")
        if not is_csv:
            return self._of(msgspec.json.decode(text))
        cells = [*next(csv.reader(io.StringIO(_LINE_END.sub("\n", text))))]
        return self._of(dict(zip(names, cells, strict=True)))

    def _open(self) -> Reader:
        layout = self._layout
        if self._suffix == ".csv":
            header = layout.csv_header()
            with self._path.open("rb") as file:
                if file.read(len(header)) == header:  # odd headings would mislead a search for it
                    return CsvReader(self._path, "utf-8", None, [*layout.kept, *layout.results])
        return open_reader(self._path, self._results["completion_tokens"], None)

    def _widened(self, row: Row, name: str) -> object:
        """In Parquet, a column of whole numbers and fractions holds only floats."""
        value = row.values.get(name)
        return (
            float(value)
            if value is not None and self._source.columns[name] == {int, float}
            else value
        )

    def _of(self, values: JsonObject) -> Entry:
        if self._source.is_openai and self._suffix == ".jsonl":
            return _of_openai(values)
        copied = {name: _as_text(values.get(name)) for name in self._kept}
        results = {kind: _as_text(values.get(name)) for kind, name in self._results.items()}
        entry = Entry(copied, results, _cause(results.pop("error")))
        for name in ("prompt_tokens", "completion_tokens"):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                if (count := float(results[name] or "")).is_integer():  # pandas saves 16 as 16.0
                    entry.results[name] = int(count)
        if details := results["details"]:
            with contextlib.suppress(InvalidRequestError):
                entry.results["details"] = _lasting_part(load_json(details, "details"), entry)
        return entry


def _as_text(value: object) -> str | None:
    """CSV cannot tell an empty cell from none, or a number from its digits."""
    return None if value is None else as_text(value) or None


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
