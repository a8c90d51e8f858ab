"""Reads the small text files that users write, however their editor saved them."""

import io
from pathlib import Path

from lockstep.protos.errors import ConfigError
from lockstep.protos.text_encoding import detect_encoding

MAX_FILE_BYTES = 16 * 1024 * 1024


def read_text(path: Path, option: str) -> str:
    """The file that `option` names, with every line ending made a line feed."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{option}: cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{option}: {path} is over the limit of {MAX_FILE_BYTES} bytes")
    try:
        text = data.decode(detect_encoding(io.BytesIO(data))).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{option}: {path}, line {line}: save the file as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{option}: {path} holds NUL bytes: save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
