"""JSONL: an object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from lockstep.cluster.batch.readers.rows import CELL_BYTES, MAX_ROW_CHARS, Row, to_json
from lockstep.cluster.batch.readers.text import encoding_problem, read_lines
from lockstep.protos.bounded_json import MAX_DEPTH, JsonGauge
from lockstep.protos.errors import ConfigError, InvalidRequestError

_REMARKS = ("#", "//", "```")  # comments, and the fence of a file pasted from Markdown


class JsonlReader:
    """A line that cannot be read is a row with a problem."""

    format = "JSONL"
    columns: tuple[str, ...] = ()  # each row names its own

    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        self.encoding = encoding

    def __iter__(self) -> Iterator[Row]:
        number = 0
        for line, text in read_lines(self._path, self.encoding):
            if text is not None and (not (text := text.strip()) or text.startswith(_REMARKS)):
                continue
            if number == 0 and text is not None:
                self._refuse_one_document(line, text)
            try:
                values = self._object(text)
                row = Row(number, line, len(text or "") + CELL_BYTES * len(values), values)
            except InvalidRequestError as error:
                row = Row(number, line, 0, problem=str(error))
            yield row
            number += 1

    def _refuse_one_document(self, line: int, text: str) -> None:
        if text in ("{", "[") or text.replace(" ", "").startswith("[{"):
            command = "jq -c ." if text == "{" else "jq -c '.[]'"
            raise ConfigError(
                f"{self._path}, line {line}: this is a JSON array or indented JSON, and JSONL has "
                f"one object on each line; `{command}` converts it"
            )

    def _object(self, text: str | None) -> dict[str, Any]:
        if text is None:
            raise InvalidRequestError(f"the line is over the limit of {MAX_ROW_CHARS} characters")
        if problem := encoding_problem(text, self.encoding):
            raise InvalidRequestError(problem)
        value = load_json(text.removesuffix(","), "the line")
        if not isinstance(value, dict):
            raise InvalidRequestError('the line must be a JSON object, such as {"prompt": "Hi"}')
        # pandas marks an empty cell with NaN.
        return {name: None if cell != cell else cell for name, cell in value.items()}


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
