"""One file of the input: its digest, its format and its encoding."""

import codecs
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from lockstep.cluster.batch.readers.delimited import CsvReader
from lockstep.cluster.batch.readers.jsonl import JsonlReader
from lockstep.cluster.batch.readers.rows import Row
from lockstep.protos.errors import ConfigError, LockstepError
from lockstep.protos.text_encoding import detect_encoding

logger = logging.getLogger(__name__)

_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive; save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook; save it as CSV UTF-8",
    b"\x1f\x8b": "is compressed; unpack it with gunzip",
    b"\x28\xb5\x2f\xfd": "is compressed; unpack it with unzstd",
}


class Reader(Protocol):
    """The rows of one file, from its start each time."""

    format: str
    columns: tuple[str, ...]

    @property
    def encoding(self) -> str | None: ...

    def __iter__(self) -> Iterator[Row]: ...


class InputFile:
    """A file as it was when the job first read it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._current_stamp()
        if not path.is_file():
            raise ConfigError(f"{path} is not a regular file, which a job reads more than once")
        self.digest = file_digest(path)

    def check_unchanged(self) -> None:
        """Refuse to go on with a file that is no longer the one that was checked."""
        if not self.path.exists() or self._current_stamp() != self._stamp:
            raise LockstepError(f"{self.path} changed while the job ran; restore it to resume")

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


def file_digest(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_reader(path: Path, prompt_column: str | None, encoding: str | None) -> Reader:
    """The reader of this file's format. A text file's `encoding` is detected unless it is given."""
    with path.open("rb") as file:
        head = file.read(256)
    suffix = path.suffix.lower()
    for magic, problem in _NOT_TEXT.items():
        if head.startswith(magic):
            raise ConfigError(f"{path} {problem}")
    if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
        from lockstep.cluster.batch.readers.parquet import ParquetReader

        return ParquetReader(path)
    # The zeros and the mark that a wide encoding adds hide no character that begins JSON.
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")
    looks_like_json = start.startswith((b"{", b"[", b"```json")) and suffix not in (".csv", ".tsv")
    is_jsonl = looks_like_json or suffix in (".jsonl", ".ndjson")
    if encoding is None:
        with path.open("rb") as file:
            encoding = detect_encoding(file, unmarked=True, western=not is_jsonl)
        if encoding == "cp1252":
            logger.warning(
                "%s is not UTF-8; reading it as Windows-1252. --encoding names another", path
            )
    try:
        head.decode(encoding, "ignore")
    except (LookupError, UnicodeError):
        raise ConfigError(f"--encoding {encoding}: not a known text encoding") from None
    encoding = codecs.lookup(encoding).name
    return JsonlReader(path, encoding) if is_jsonl else CsvReader(path, encoding, prompt_column)
