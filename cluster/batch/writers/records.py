"""What the output holds for each row."""

import itertools
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.outcomes import Outcome
from lockstep.cluster.batch.readers.rows import ID_COLUMN, Row, as_text, id_columns, to_json
from lockstep.cluster.batch.schema import Kind, flattened

# Within one version, keys may be added to OpenAI's shape, and nothing else in an output may change.
OUTPUT_VERSION = 1


class Vector:
    """The `Kind` of a column of float32 vectors, all of one width."""


VECTOR_COLUMNS: dict[str, Kind] = {"embedding": Vector, "prompt_tokens": int, "error": str}
RESULT_COLUMNS: dict[str, Kind] = {
    "generated_text": str,
    "finish_reason": str,
    "prompt_tokens": int,
    "completion_tokens": int,
    "details": str,
    "error": str,
}

_FORMULA = re.compile(r"[\t\r]|[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?%?")
_NEEDS_QUOTES = re.compile(r'[\s",;|]')  # for any delimiter that a spreadsheet may be set to


class Results:
    """The columns that a job adds to those `taken`: a schema's fields, and then the usual ones.

    A field whose name is in use gets a number. If a usual name is taken, all of those get one.
    """

    def __init__(self, recipe: Recipe, taken: Iterable[str]) -> None:
        self._embeds = recipe.embed
        self._fields = recipe.schema.kinds if recipe.schema else {}
        used, usual = set(taken), VECTOR_COLUMNS if recipe.embed else RESULT_COLUMNS
        suffix = next(s for s in _suffixes() if used.isdisjoint(name + s for name in usual))
        self.usual = {name: name + suffix for name in usual}  # the column of each
        # DuckDB and Spark take `Label` and `label` for one name.
        used = {name.casefold() for name in (*used, *usual, *self.usual.values())}
        self.kinds: dict[str, Kind] = {}
        for name, kind in self._fields.items():
            column = next(name + s for s in _suffixes() if (name + s).casefold() not in used)
            used.add(column.casefold())
            self.kinds[column] = kind
        self.kinds |= {self.usual[name]: kind for name, kind in usual.items()}

    def values(self, outcome: Outcome, place: str | None, *, flat: bool = True) -> list[Any]:
        """One for each of `kinds`. `place` is where the row is in the input."""
        error = outcome.message and (f"{place}: {outcome.message}" if place else outcome.message)
        if self._embeds:
            if (vector := outcome.vector) is None:
                return [None, None, error]
            return [list(struct.unpack(f"<{len(vector) // 4}f", vector)), outcome.tokens[0], None]
        found = outcome.fields or {}
        fields = [
            flattened(found.get(name), kind) if flat else found.get(name)
            for name, kind in self._fields.items()
        ]
        if (gist := outcome.gist) is None:
            return [*fields, None, None, None, None, None, error]
        details = to_json(outcome.reply).decode() if gist.has_more else None
        text, reason = (*gist.texts, None)[0], (*gist.finish_reasons, None)[0]
        return [*fields, text, reason, *outcome.tokens, details, error]


def openai_record(row: Row, outcome: Outcome, place: str) -> JsonObject:
    """A line of OpenAI's batch output."""
    response = error = None
    if outcome.reply is not None:
        response = {"status_code": 200, "request_id": outcome.reply["id"], "body": outcome.reply}
    else:
        message = f"{place}: {outcome.message}"
        error = {"code": outcome.code, "message": message, "line": row.line}
    return {
        "id": f"batch_req_{row.number}",
        ID_COLUMN: next((row.values[name] for name in id_columns(row.values)), None),
        "response": response,
        "error": error,
    }


def csv_line(kept: Iterable[object], generated: Iterable[object] = ()) -> bytes:
    """A CSV row in which a spreadsheet finds no formula. Numbers may begin with a sign."""
    cells = [_cell(value, True) for value in kept]
    cells += [_cell(value, not isinstance(value, str)) for value in generated]
    return ",".join(cells).encode() + b"\r\n"


def _cell(value: object, may_be_number: bool) -> str:
    if value is None:
        return ""
    text = as_text(value)
    if _FORMULA.match(text) and not (may_be_number and _NUMBER.fullmatch(text)):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _suffixes() -> Iterator[str]:
    return itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
