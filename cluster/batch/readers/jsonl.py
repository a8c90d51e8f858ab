"""JSONL: an object on each line."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from lockstep.cluster.batch.readers.files import InputFile
from lockstep.cluster.batch.readers.rows import CELL_BYTES, MAX_ROW_CHARS, Row, to_json
from lockstep.cluster.batch.readers.skipped import A_COMMENT, SkippedLines
from lockstep.cluster.batch.readers.text import encoding_problem, read_lines
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.bounded_json import MAX_DEPTH, JsonGauge

_REMARKS = ("#", "//", "```")  # comments, and the fence of a file pasted from Markdown


class JsonlReader:
    """A line that cannot be read is a row with a problem."""

    format = "JSONL"
    columns: tuple[str, ...] = ()  # each row names its own

    def __init__(self, file: InputFile, encoding: str) -> None:
        self._file = file
        self.encoding = encoding
        self.skipped = SkippedLines(file)

    def __iter__(self) -> Iterator[Row]:
        number = 0
        for line, text in read_lines(self._file, self.encoding):
            if text is None:
                problem = f"the line is over the limit of {MAX_ROW_CHARS} characters"
                yield Row(number, line, 0, problem=problem)
            elif not (text := text.strip()) or text.startswith(_REMARKS):
                self.skipped.add(line, A_COMMENT, text)
                continue
            else:
                yield json_row(number, line, text.removesuffix(","), self.encoding, "the line")
            number += 1


def json_row(number: int, line: int, text: str, encoding: str, what: str) -> Row:
    """The row that one JSON object stands for. `what` is the object's name in a message."""
    try:
        if problem := encoding_problem(text, encoding):
            raise InvalidRequestError(problem)
        if not isinstance(value := load_json(text, what), dict):
            raise InvalidRequestError(f'{what} must be a JSON object, such as {{"prompt": "Hi"}}')
    except InvalidRequestError as error:
        return Row(number, line, 0, problem=str(error))
    # pandas marks an empty cell with NaN.
    values = {name: None if cell != cell else cell for name, cell in value.items()}
    return Row(number, line, len(text) + CELL_BYTES * len(values), values)


def load_json(text: str, what: str) -> Any:
    """Parse within the limits of the HTTP door. NaN is allowed, since Python writes it."""
    try:
        if text.count("[") + text.count("{") > MAX_DEPTH:
            JsonGauge().feed(text.encode(), what)
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            value = json.loads(text)
            to_json(value)  # refuses half of a surrogate pair, which could not be written again
            return value
    except InvalidRequestError:
        raise
    except json.JSONDecodeError as error:
        reason = f"{error.msg} (column {error.colno})"
    except UnicodeError:
        reason = "it holds half of a surrogate pair"
    except (ValueError, RecursionError) as error:
        reason = str(error)
    raise InvalidRequestError(f"{what} is not valid JSON: {reason}")
