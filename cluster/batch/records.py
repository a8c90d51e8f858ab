"""What the output holds for each row."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.batch.answers import Outcome
from lockstep.cluster.batch.readers.rows import ID_COLUMN, Row, id_columns, to_json

# Of the outputs. Within it, keys may be added to OpenAI's shape, and nothing else may change.
OUTPUT_VERSION = 1

RESULT_COLUMNS: dict[str, type] = {
    "generated_text": str,
    "finish_reason": str,
    "prompt_tokens": int,
    "completion_tokens": int,
    "details": str,
    "error": str,
}

_FORMULA = re.compile(r"[\t\r]|[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?%?")


def result_columns(taken: Iterable[str]) -> dict[str, type]:
    """The results' names and types. If the input has one of the names, all get a number."""
    used = set(taken)
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    suffix = next(s for s in suffixes if used.isdisjoint(name + s for name in RESULT_COLUMNS))
    return {name + suffix: kind for name, kind in RESULT_COLUMNS.items()}


def results(outcome: Outcome, place: str | None) -> list[Any]:
    """The values of `RESULT_COLUMNS`. `place` is where the row is in the input."""
    if (gist := outcome.gist) is None:
        return [None] * 5 + [f"{place}: {outcome.message}" if place else outcome.message]
    details = to_json(outcome.reply).decode() if gist.has_more else None
    return [gist.texts[0], gist.finish_reasons[0], *outcome.tokens, details, None]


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


def as_text(value: object) -> str:
    """Text as it is, and any other value as in JSON."""
    if isinstance(value, str):
        return value
    return to_json(value).decode().strip('"')  # dates and decimals are JSON strings


def csv_line(kept: Iterable[object], generated: Iterable[object] = ()) -> bytes:
    """A CSV row in which a spreadsheet finds no formula. Kept numbers may begin with a sign."""
    cells = [*(_cell(value, True) for value in kept), *(_cell(value, False) for value in generated)]
    return ",".join(cells).encode() + b"\r\n"


def _cell(value: object, may_be_number: bool) -> str:
    text = "" if value is None else as_text(value)
    if _FORMULA.match(text) and not (may_be_number and _NUMBER.fullmatch(text)):
        text = "'" + text
    # Quoted for any delimiter that a spreadsheet may be set to.
    return '"' + text.replace('"', '""') + '"' if re.search(r'[\s",;|]', text) else text
