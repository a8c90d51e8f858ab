"""Finds a file's format and encoding, and gives its reader."""

import codecs
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Protocol

from lockstep.cluster.batch.readers.delimited import CsvReader
from lockstep.cluster.batch.readers.files import InputFile
from lockstep.cluster.batch.readers.json_array import JsonArrayReader, begins_an_array
from lockstep.cluster.batch.readers.jsonl import JsonlReader
from lockstep.cluster.batch.readers.rows import Row, Wanted
from lockstep.cluster.batch.readers.skipped import SkippedLines
from lockstep.protos.errors import ConfigError
from lockstep.protos.reading.text_encoding import detect_encoding

_HEAD_BYTES = 2**14
_PACKED = re.compile(r"\.(gz|gzip|zst|zstd)$")
_NOT_TEXT = {
    rb"PK\x03\x04": "is a workbook or a zip archive; save it as CSV UTF-8, or unpack it",
    rb"\xd0\xcf\x11\xe0": "is an Excel workbook; save it as CSV UTF-8",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "is compressed twice; unpack it once",
    rb"BZh\d1AY&SY|\xfd7zXZ\0|\x04\x22\x4d\x18": "is compressed, and not with gzip or zstd",
    rb"(?s).{257}ustar(\00000|  \0)": "is a tar archive; unpack it, and name the folder",
}


class Reader(Protocol):
    """The rows of one file, from its start each time."""

    format: str
    columns: tuple[str, ...]
    skipped: SkippedLines  # complete once every row has been read

    @property
    def encoding(self) -> str | None: ...

    def __iter__(self) -> Iterator[Row]: ...


def open_reader(file: InputFile, wanted: Wanted, encoding: str | None) -> Reader:
    """The reader of this file's format. A text file's `encoding` is detected unless it is given."""
    with file.open() as content:
        head = content.read(_HEAD_BYTES)
    suffix = PurePath(_PACKED.sub("", file.location.name.lower())).suffix
    for magic, problem in _NOT_TEXT.items():
        if re.match(magic, head):
            raise ConfigError(f"{file} {problem}")
    if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
        from lockstep.cluster.batch.readers.columnar import ParquetReader

        return ParquetReader(file)
    if suffix in (".arrow", ".arrows", ".feather") or head.startswith((b"ARROW1\0", b"\xff" * 4)):
        from lockstep.cluster.batch.readers.columnar import ArrowReader

        return ArrowReader(file, is_stream=not head.startswith(b"ARROW1"))
    # The zeros and the mark that a wide encoding adds hide no character that begins JSON.
    start = head[:256].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")
    looks_like_json = start.startswith((b"{", b"[", b"```json")) and suffix not in (".csv", ".tsv")
    is_json = looks_like_json or suffix in (".jsonl", ".ndjson", ".json")
    if encoding is None:
        with file.open() as content:
            encoding = detect_encoding(content, unmarked=True, western=not is_json)
    try:
        text = head.decode(encoding, "ignore")
    except (LookupError, UnicodeError):
        raise ConfigError(f"--encoding {encoding}: not a known text encoding") from None
    encoding = codecs.lookup(encoding).name
    if not is_json:
        return CsvReader(file, encoding, wanted)
    return (JsonArrayReader if begins_an_array(text) else JsonlReader)(file, encoding)
