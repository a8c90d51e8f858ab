"""The lines of a text file, with any bytes that its encoding cannot decode marked."""

import contextlib
import io
import re
from collections.abc import Generator, Iterator
from typing import TextIO

from lockstep.cluster.batch.readers.files import InputFile
from lockstep.cluster.batch.readers.rows import MAX_ROW_CHARS
from lockstep.protos.errors import ConfigError

_CHUNK_CHARS = 2**20
# Bytes that did not decode are kept as surrogates, which UTF-7 can also spell.
_UNDECODED = re.compile("[\ud800-\udfff]")


@contextlib.contextmanager
def open_text(source: InputFile, encoding: str) -> Iterator[TextIO]:
    """The file's text, in which every line ends in LF."""
    with source.open() as content, io.TextIOWrapper(content, encoding, "surrogateescape") as text:
        yield text


def read_lines(source: InputFile, encoding: str) -> Generator[tuple[int, str | None], None, None]:
    """Each line with its number, or None for one over the limit. Only CR and LF end a line."""
    number = 0
    with open_text(source, encoding) as file:
        try:
            while line := file.readline(MAX_ROW_CHARS + 1):
                number += 1
                if len(line) - line.endswith("\n") <= MAX_ROW_CHARS:
                    # Files that were joined have a mark in the middle, and DOS ends on Ctrl-Z.
                    yield number, line.lstrip("\ufeff").removesuffix("\x1a")
                    continue
                while line and not line.endswith("\n"):
                    line = file.readline(_CHUNK_CHARS)
                yield number, None
        except UnicodeError as error:
            raise ConfigError(f"{source}, after line {number}: not {encoding}: {error}") from None


def encoding_problem(line: str, encoding: str) -> str | None:
    """What to tell the user, if part of the line did not decode."""
    if line.isascii() or not _UNDECODED.search(line):
        return None
    return f"the text is not {encoding}; save the file as UTF-8, or name its --encoding"
