"""Reads the small text files that users write, however their editor saved them."""

import codecs
from pathlib import Path

from lockstep.protos.errors import ConfigError

MAX_FILE_BYTES = 16 * 1024 * 1024


def read_text(path: Path, option: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with every line ending made a line feed."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{option}: cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{option}: {path} is over the limit of {MAX_FILE_BYTES} bytes")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{option}: {path}, line {line}: save the file as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{option}: {path} holds NUL bytes: save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
