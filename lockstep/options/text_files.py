"""Reads the small text files that users write, however their editor saved them."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.protos.errors import ConfigError
from lockstep.protos.reading.text_encoding import detect_encoding

MAX_FILE_BYTES = 16 * 1024 * 1024
TEXTS = ("chat_template", "sys_prompt", "sys_schema")  # the options that a file may give
TEXT_FILES = ("sys_prompt_file", "sys_schema_file")


def files_in(options: Mapping[str, Any]) -> list[str]:
    """Those of these options that name a text file. A `chat_template` does if it has no Jinja."""
    template = options.get("chat_template")
    named = ["chat_template"] if template is not None and "{" not in template else []
    return named + [name for name in TEXT_FILES if options.get(name) is not None]


def with_texts(options: Mapping[str, Any]) -> dict[str, Any]:
    """These options with the text of each file that they name, in place of its name."""
    texts = {name: value for name, value in options.items() if name not in TEXT_FILES}
    for name in files_in(options):
        texts[name.removesuffix("_file")] = read_text(Path(options[name]), name)
    return texts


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
