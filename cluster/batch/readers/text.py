"""The lines of a text file, in whichever encoding it was saved."""

import codecs
import logging
import re
from collections.abc import Generator
from pathlib import Path

from lockstep.cluster.batch.readers.rows import MAX_ROW_CHARS
from lockstep.protos.errors import ConfigError

logger = logging.getLogger(__name__)

_CHUNK_CHARS = 2**20
_MARKS = (  # UTF-32's mark begins with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
)
# Bytes that did not decode are kept as surrogates, which UTF-7 can also spell.
_UNDECODED = re.compile("[\ud800-\udfff]")
# Text that did decode, a run as in Cyrillic or CJK, or a byte that Windows-1252 does not define.
_NOT_WESTERN = re.compile(
    "[^\0-\x7f\udc80-\udcff]|[\udc80-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]"
)


def detect_encoding(path: Path) -> str:
    """The encoding that the file's first bytes show, or else UTF-8."""
    with path.open("rb") as file:
        head = file.read(256)
    for marks, encoding in _MARKS:
        if head.startswith(marks):
            return encoding
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > len(head) // 4:
            return encoding
    return "utf-8"


def spreadsheet_encoding(path: Path) -> str:
    """As `detect_encoding`, but knowing what Excel's plain "CSV" is in the West."""
    encoding = detect_encoding(path)
    if encoding != "utf-8":
        return encoding
    undecoded = False
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        while chunk := file.read(_CHUNK_CHARS):
            if _NOT_WESTERN.search(chunk):
                return encoding
            undecoded = undecoded or not chunk.isascii()
    if not undecoded:
        return encoding
    logger.warning("%s is not UTF-8; reading it as Windows-1252. --encoding names another", path)
    return "cp1252"


def read_lines(path: Path, encoding: str) -> Generator[tuple[int, str | None], None, None]:
    """Each line with its number, or None for one over the limit. Only CR and LF end a line."""
    number = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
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
            raise ConfigError(f"{path}, after line {number}: not {encoding}: {error}") from None


def encoding_problem(line: str, encoding: str) -> str | None:
    """What to tell the user, if part of the line did not decode."""
    if line.isascii() or not _UNDECODED.search(line):
        return None
    return f"the text is not {encoding}; save the file as UTF-8, or name its --encoding"
