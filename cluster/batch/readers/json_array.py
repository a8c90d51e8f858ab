"""A JSON array of objects, or indented objects one after another, read an item at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from lockstep.cluster.batch.readers.files import InputFile
from lockstep.cluster.batch.readers.jsonl import json_row
from lockstep.cluster.batch.readers.rows import MAX_ROW_CHARS, Row
from lockstep.cluster.batch.readers.skipped import A_COMMENT, SkippedLines
from lockstep.cluster.batch.readers.text import open_text
from lockstep.protos.errors import ConfigError

_CHUNK_CHARS = 2**18
_REMARK = re.compile(r"(?:#|//|```)[^\r\n]*+")
# Between items lie commas, and all that the reader of JSONL passes over.
_BETWEEN = re.compile(rf"(?:[\s,\ufeff\x1a]++|{_REMARK.pattern})*+")
_OPENING = re.compile(r"\[\s*(?:[{\]]|$)|[\[{][ \t]*[\r\n]")
_find_end = json.JSONDecoder(strict=False, parse_int=len).raw_decode


def begins_an_array(text: str) -> bool:
    """Whether a file that begins so is for this reader, and is not JSONL."""
    return _OPENING.match(text, _skip(text, 0)) is not None


class JsonArrayReader:
    """An item that is no object is a row with a problem. Broken JSON is the whole file's fault."""

    format = "JSON"
    columns: tuple[str, ...] = ()  # each row names its own

    def __init__(self, file: InputFile, encoding: str) -> None:
        self._file = file
        self.encoding = encoding
        self.skipped = SkippedLines(file)

    def __iter__(self) -> Iterator[Row]:
        with open_text(self._file, self.encoding) as text:
            window = _Window(text, self.skipped)
            try:
                for number, (line, item) in enumerate(window.items()):
                    yield json_row(number, line, item, self.encoding, "the item")
            except ValueError as error:
                raise ConfigError(f"{self._file}, line {window.line}: {error}") from None


class _Window:
    """The part of the text that is in memory. A `ValueError` leaves `line` at the fault."""

    def __init__(self, file: TextIO, skipped: SkippedLines) -> None:
        self._file = file
        self._skipped = skipped
        self._text = ""
        self._at = 0
        self.line = 1

    def items(self) -> Iterator[tuple[int, str]]:
        in_array = False
        while first := self._next_character():
            if first == "[]"[in_array]:
                in_array = not in_array
                self._at += 1
                continue
            end = self._end_of_item()
            yield self.line, self._text[self._at : end]
            self._move_to(end)
        if in_array:
            raise ValueError("the array is not closed; was the file cut short?")

    def _next_character(self) -> str:
        """The first that lies not between items, or none at the end of the file."""
        while True:
            end = _skip(self._text, self._at)
            if end + len("```") <= len(self._text):
                break
            # A remark may go on in the next chunk, so its line is read again.
            self._pass_over(max(self._at, self._text.rfind("\n", self._at, end) + 1))
            if not self._read_more():
                end = _skip(self._text, self._at)
                break
        self._pass_over(end)
        return self._text[end : end + 1]

    def _pass_over(self, end: int) -> None:
        for remark in _REMARK.finditer(self._text, self._at, end):
            self._move_to(remark.start())
            self._skipped.add(self.line, A_COMMENT, remark[0])
        self._move_to(end)

    def _end_of_item(self) -> int:
        while True:
            try:
                end = _find_end(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                is_whole = error.pos + 16 < len(self._text) and "Unterminated" not in error.msg
                if is_whole or not self._read_more():
                    self._move_to(error.pos)
                    raise ValueError(f"this is not valid JSON: {error.msg}") from None
            except RecursionError:
                raise ValueError("the item is nested too deeply") from None
            else:
                if end < len(self._text) or not self._read_more():  # a number may go on
                    return end

    def _read_more(self) -> bool:
        """Double what is held from here on. False at the end of the file."""
        held = len(self._text) - self._at
        if held > MAX_ROW_CHARS:
            raise ValueError(f"the item is over the limit of {MAX_ROW_CHARS} characters")
        more = self._file.read(min(max(held, _CHUNK_CHARS), MAX_ROW_CHARS + 1 - held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end


def _skip(text: str, start: int) -> int:
    found = _BETWEEN.match(text, start)
    return found.end() if found else start
