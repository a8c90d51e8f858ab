"""Finds the header of a CSV file, and tells when a row may have been taken for it."""

import csv
import itertools
import logging
import re
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from lockstep.cluster.batch.readers.files import InputFile
from lockstep.cluster.batch.readers.rows import MAX_COLUMNS, Wanted, nearest, plain_name
from lockstep.cluster.batch.readers.skipped import ABOVE_THE_HEADER, SkippedLines
from lockstep.cluster.batch.readers.text import read_lines
from lockstep.protos.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_TITLE_LINES = 50
MAX_HEADER_CHARS = 2**20
ADD_A_HEADER = ". Add a header, or give --prompt-column"

_MAX_SHOWN = 5
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that no text holds
_NUMBER = re.compile(r"\s*[+-]?\d[\d.,:/ -]*")  # or a date


class Header(NamedTuple):
    """The line that names a file's columns."""

    line: int = 1
    delimiter: str = ","
    is_spaced: bool = False  # people who type a space after each comma do so in the header too
    follows_a_row: bool = False  # whether the line just above it would pass for one of its rows


def find_header(file: InputFile, encoding: str, wanted: Wanted, skipped: SkippedLines) -> Header:
    """The first line that names the wanted columns. Those above it are added to `skipped`."""
    texts, delimiter = _up_to_the_header(file, encoding, wanted)
    for line, text in enumerate(texts[:-1], 1):
        skipped.add(line, ABOVE_THE_HEADER, text)
    above, cells = (_split(text, delimiter) for text in ["", *texts][-2:])
    follows_a_row = bool(skipped.count) and len(above) == len(cells) and any(map(str.strip, above))
    pairs = zip(above, cells, strict=False)
    if follows_a_row and any(all(map(_NUMBER.fullmatch, pair)) for pair in pairs):
        raise _perhaps_a_row(file, len(texts), "has a number in the same column")
    is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    return Header(len(texts), delimiter, is_spaced, follows_a_row)


def compare_headers(files: Mapping[InputFile, tuple[Header, tuple[str, ...]]]) -> None:
    """Given each file's header and columns, look for a shard that has no header of its own.

    One of its rows is taken for the header, if a cell of that row is the name of a wanted column.
    """
    sure = {_plain(columns) for header, columns in files.values() if not header.follows_a_row}
    for file, (header, columns) in files.items():
        # With one column, such a row is the very header that the other files have.
        if sure and header.follows_a_row and (len(columns) == 1 or _plain(columns) not in sure):
            raise _perhaps_a_row(file, header.line, "looks like a row")
    kinds: dict[frozenset[str], str] = {}
    for file, (header, columns) in files.items():
        kinds.setdefault(frozenset(columns), f"{file}, line {header.line}: {[*columns]!r:.200}")
    if len(kinds) > 1:
        shown = "; ".join(itertools.islice(kinds.values(), _MAX_SHOWN))
        logger.warning("Files with %d different headers are joined by name: %s", len(kinds), shown)


def wanted_cells(cells: list[str], wanted: Wanted) -> list[str]:
    """The plain names of those cells that name a wanted column."""
    names, known = (plain_name(cell.strip().strip('"')) for cell in cells), set(wanted.plain_names)
    return [name for name in names if name in known]


def _up_to_the_header(file: InputFile, encoding: str, wanted: Wanted) -> tuple[list[str], str]:
    """The file's lines as far as the header, and the delimiter that the header shows.

    A line with only some of the wanted columns will do, so that the others can be named.
    """
    first, partial = None, None
    texts: list[str] = []
    seen: list[str] = []
    with closing(read_lines(file, encoding)) as lines:
        for _, text in itertools.islice(lines, MAX_TITLE_LINES + 1):
            if text is None or len(text.removesuffix("\n")) > MAX_HEADER_CHARS:
                texts.append(f"a line of over {MAX_HEADER_CHARS} characters")
                first = first or texts[-1]
                continue
            texts.append(text)
            splits = {each: _split(text, each) for each in _DELIMITERS}
            if fitting := [each for each in splits if wanted_cells(splits[each], wanted)]:
                best = max(fitting, key=lambda each: len(splits[each]))
                found = texts[:], best if len(splits[best]) > 1 else _ONE_COLUMN
                if not wanted.lacking(wanted_cells(splits[best], wanted)):
                    return found
                partial = partial or found
            if text.strip():
                first = first or repr(text.strip()[:200])
                seen += max(splits.values(), key=len)[: MAX_COLUMNS - len(seen)]
    if partial is not None:
        return partial
    if first is None:
        raise ConfigError(f"{file} has no rows")
    names = wanted.named or wanted.prompts
    raise ConfigError(
        f"{file} has no header with a column named {' or '.join(names):.500}; it begins "
        f"with {first}{nearest(names, seen) or ('' if wanted.named else ADD_A_HEADER)}"
    )


def _perhaps_a_row(file: InputFile, line: int, why: str) -> ConfigError:
    return ConfigError(
        f"{file}, line {line}: this would be the header, but the line above it {why}, so the file "
        "may have none. Give it a header on its first line, or leave a blank line below its title"
    )


def _plain(columns: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(plain_name, columns))


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter))
    except csv.Error:
        return []
