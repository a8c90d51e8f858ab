"""The input: read once to be checked and described, and then again for the work."""

import codecs
import hashlib
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Protocol

from lockstep.cluster.batch.readers.delimited import CsvReader
from lockstep.cluster.batch.readers.jsonl import JsonlReader
from lockstep.cluster.batch.readers.rows import (
    MAX_COLUMNS,
    Row,
    custom_id,
    filled,
    plain_name,
    prompt_names,
)
from lockstep.cluster.batch.state import saved_encoding
from lockstep.protos.errors import ConfigError, LockstepError
from lockstep.protos.text_encoding import detect_encoding

logger = logging.getLogger(__name__)

_MAX_MODELS = 64  # distinct names that are remembered
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive; save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook; save it as CSV UTF-8",
    b"\x1f\x8b": "is compressed; unpack it with gunzip",
    b"\x28\xb5\x2f\xfd": "is compressed; unpack it with unzstd",
}
_SAMPLING_COLUMNS = {"max_tokens", "temperature", "top_p", "seed", "stop", "system_prompt"}


class Reader(Protocol):
    """The rows of one file, from its start each time."""

    @property
    def format(self) -> str: ...

    @property
    def encoding(self) -> str | None: ...

    @property
    def columns(self) -> tuple[str, ...]: ...

    def __iter__(self) -> Iterator[Row]: ...


class Source:
    """An input that has passed the checks which concern the whole file.

    If a job on this input has begun to write `output`, the input is read as that job read it.
    """

    def __init__(
        self,
        path: Path,
        prompt_column: str | None = None,
        encoding: str | None = None,
        output: Path | None = None,
    ) -> None:
        self.path = path
        self.prompt_column = prompt_column
        self.num_rows = 0
        self.is_openai = False  # whether the rows are OpenAI's requests
        self.models: set[str | None] = set()  # that those requests name
        try:
            self._stamp = self._current_stamp()
            if not path.is_file():
                raise ConfigError(f"{path} is not a regular file, which a job reads more than once")
            self.digest = file_digest(path)
            if encoding is None and output is not None:
                encoding = saved_encoding(output, self.digest)
            self.rows = _open_reader(path, prompt_column, encoding)
            # Each column, with the types of its values.
            self.columns: dict[str, set[type]] = {name: set() for name in self.rows.columns}
            self._survey()
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise LockstepError(f"cannot list the ids in the temporary folder: {error}") from None

    @property
    def unit(self) -> str:
        """What `Row.line` counts."""
        return "row" if self.rows.format == "Parquet" else "line"

    def check_unchanged(self) -> None:
        """Refuse to go on with a file that is no longer the one that was checked."""
        if not self.path.exists() or self._current_stamp() != self._stamp:
            raise LockstepError(f"{self.path} changed while the job ran; restore it to resume")

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _survey(self) -> None:
        wanted = prompt_names(self.prompt_column)
        first_problem, known = None, False
        # A nameless database lies on disk, so memory does not grow with the ids.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for row in self.rows:
                self.num_rows += 1
                if row.problem and not first_problem:
                    first_problem = f"{self.unit} {row.line}: {row.problem}"
                if not known:
                    self.is_openai = self._is_request(row) and not filled(row.values, wanted)
                    known = self.is_openai or bool(filled(row.values, wanted))
                self._note_columns(row)
                self._note_id(ids, row)
        if not known:
            raise self._no_prompts(first_problem)
        for name in self.columns:
            if plain_name(name) in _SAMPLING_COLUMNS and name != self.prompt_column:
                logger.warning("The column %r is copied, and has no effect on the replies", name)

    def _is_request(self, row: Row) -> bool:
        return self.prompt_column is None and isinstance(row.values.get("body"), dict)

    def _note_columns(self, row: Row) -> None:
        for name, value in row.values.items():
            kinds = self.columns.setdefault(name, set())
            if value is not None:
                too_large = type(value) is int and not -(2**63) <= value < 2**63
                kinds.add(object if too_large else type(value))
        if len(self.columns) > MAX_COLUMNS:
            where = f"{self.path}, {self.unit} {row.line}"
            raise ConfigError(f"{where}: there are over {MAX_COLUMNS} columns")
        if self.is_openai and self._is_request(row) and len(self.models) < _MAX_MODELS:
            model = row.values["body"].get("model")
            self.models.add(str(model) if model else None)

    def _note_id(self, ids: sqlite3.Connection, row: Row) -> None:
        if (name := custom_id(row.values)) is None:
            return
        key = name.encode()
        if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, row.line)).rowcount:
            (first,) = ids.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
            raise ConfigError(
                f"{self.path}: {self.unit} {first} and {self.unit} {row.line} have the same "
                f"custom_id, {name[:200]!r}"
            )

    def _no_prompts(self, first_problem: str | None) -> ConfigError:
        if not self.num_rows:
            return ConfigError(f"{self.path} has no rows")
        if first_problem:
            return ConfigError(f"{self.path} has no row with a prompt; {first_problem}")
        wanted = " or ".join(prompt_names(self.prompt_column))
        return ConfigError(
            f"{self.path}: no row has a value for {wanted}. The columns are "
            f"{list(self.columns)[:20]!r:.500}; name one with --prompt-column"
        )


def file_digest(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _open_reader(path: Path, prompt_column: str | None, encoding: str | None) -> Reader:
    with path.open("rb") as file:
        head = file.read(256)
    suffix = path.suffix.lower()
    for magic, problem in _NOT_TEXT.items():
        if head.startswith(magic):
            raise ConfigError(f"{path} {problem}")
    if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
        from lockstep.cluster.batch.readers.parquet import ParquetReader

        if encoding is not None:
            raise ConfigError(f"--encoding is for text files, and {path} is Parquet")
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
