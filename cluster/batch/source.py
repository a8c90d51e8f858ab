"""The input: read once to be checked and described, and then again for the work."""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from lockstep.cluster.batch.readers.files import InputFile, open_reader
from lockstep.cluster.batch.readers.rows import (
    MAX_COLUMNS,
    Row,
    custom_id,
    filled,
    plain_name,
    prompt_names,
)
from lockstep.cluster.batch.state import saved_encodings
from lockstep.protos.errors import ConfigError, LockstepError

logger = logging.getLogger(__name__)

MAX_FILES = 10_000

_MAX_MODELS = 64  # distinct names that are remembered
_SAMPLING_COLUMNS = {"max_tokens", "temperature", "top_p", "seed", "stop", "system_prompt"}


class Source:
    """The rows of one or more files, end to end, which have passed the checks of a whole input.

    If a job on this input has begun to write `output`, the input is read as that job read it.
    """

    def __init__(
        self,
        paths: Path | Sequence[Path],
        prompt_column: str | None = None,
        encoding: str | None = None,
        output: Path | None = None,
    ) -> None:
        self.paths = [paths] if isinstance(paths, Path) else list(paths)
        self.prompt_column = prompt_column
        self.num_rows = 0
        self.is_openai = False  # whether the rows are OpenAI's requests
        self.models: set[str | None] = set()  # that those requests name
        self.columns: dict[str, set[type]] = {}  # each with the types of its values
        try:
            _check_paths(self.paths)
            self._files = [InputFile(path) for path in self.paths]
            self.digest = _joint_digest([file.digest for file in self._files])
            saved = saved_encodings(output, self.digest) if output and encoding is None else None
            self.readers = [
                open_reader(path, prompt_column, own)
                for path, own in zip(self.paths, saved or [encoding] * len(self.paths), strict=True)
            ]
            if encoding is not None and not any(reader.encoding for reader in self.readers):
                raise ConfigError(f"--encoding is for text files, and {self.paths[0]} is Parquet")
            self._survey()
        except OSError as error:
            name = error.filename or "the input"
            raise ConfigError(f"cannot read {name}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise LockstepError(f"cannot list the ids in the temporary folder: {error}") from None

    @property
    def rows(self) -> Iterator[Row]:
        """Every row, from the start, numbered through all the files."""
        number = 0
        for index, reader in enumerate(self.readers):
            for row in reader:
                yield replace(row, number=number, file=index) if index else row
                number += 1

    @property
    def encoding(self) -> str | list[str | None] | None:
        """What a job's state keeps: the file's encoding, or a list of them for several files."""
        encodings = [reader.encoding for reader in self.readers]
        return encodings if len(encodings) > 1 else encodings[0]

    def place(self, row: Row) -> str:
        """Where a row is, for a message. The file is named if there are several."""
        line = self._line(row.file, row.line)
        return f"{self.paths[row.file]}, {line}" if len(self.paths) > 1 else line

    def check_unchanged(self) -> None:
        """Refuse to go on with a file that is no longer the one that was checked."""
        for file in self._files:
            file.check_unchanged()

    def _line(self, file: int, line: int) -> str:
        return f"{'row' if self.readers[file].format == 'Parquet' else 'line'} {line}"

    def _survey(self) -> None:
        first_of_kind: dict[bool, Path] = {}  # by whether the file's rows are OpenAI's requests
        # A nameless database lies on disk, so memory does not grow with the ids.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (id BLOB PRIMARY KEY, file, line) WITHOUT ROWID")
            for index, path in enumerate(self.paths):
                if (is_openai := self._survey_file(index, ids)) is not None:
                    first_of_kind.setdefault(is_openai, path)
                elif len(self.paths) > 1:
                    logger.warning("%s has no rows", path)
        if not first_of_kind:
            raise ConfigError(f"{self.paths[0]} has no rows")
        if len(first_of_kind) > 1:
            raise ConfigError(
                f"{first_of_kind[True]} holds OpenAI's requests and {first_of_kind[False]} plain "
                "rows; run a job for each kind"
            )
        self.is_openai = True in first_of_kind
        for name in self.columns:
            if plain_name(name) in _SAMPLING_COLUMNS and name != self.prompt_column:
                logger.warning("The column %r is copied, and has no effect on the replies", name)

    def _survey_file(self, index: int, ids: sqlite3.Connection) -> bool | None:
        """Whether the file's rows are OpenAI's requests, or None if it has no rows."""
        wanted, before = prompt_names(self.prompt_column), self.num_rows
        first_problem, is_openai = None, None
        names = dict.fromkeys(self.readers[index].columns)
        for name in names:
            self.columns.setdefault(name, set())
        for row in self.readers[index]:
            self.num_rows += 1
            if is_openai is None:
                names |= dict.fromkeys(row.values)
                if filled(row.values, wanted) or self._is_request(row):
                    is_openai = not filled(row.values, wanted)
                elif row.problem and not first_problem:
                    first_problem = f"{self._line(index, row.line)}: {row.problem}"
            if is_openai and self._is_request(row) and len(self.models) < _MAX_MODELS:
                model = row.values["body"].get("model")
                self.models.add(str(model) if model else None)
            self._note_columns(index, row)
            self._note_id(ids, index, row)
        if is_openai is None and self.num_rows > before:
            raise self._no_prompts(self.paths[index], first_problem, list(names))
        return is_openai

    def _is_request(self, row: Row) -> bool:
        return self.prompt_column is None and isinstance(row.values.get("body"), dict)

    def _note_columns(self, file: int, row: Row) -> None:
        for name, value in row.values.items():
            kinds = self.columns.setdefault(name, set())
            if value is not None:
                too_large = type(value) is int and not -(2**63) <= value < 2**63
                kinds.add(object if too_large else type(value))
        if len(self.columns) > MAX_COLUMNS:
            where = f"{self.paths[file]}, {self._line(file, row.line)}"
            raise ConfigError(f"{where}: there are over {MAX_COLUMNS} columns")

    def _note_id(self, ids: sqlite3.Connection, file: int, row: Row) -> None:
        if (name := custom_id(row.values)) is None:
            return
        entry = (name.encode(), file, row.line)
        if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?, ?)", entry).rowcount:
            first = ids.execute("SELECT file, line FROM ids WHERE id = ?", entry[:1]).fetchone()
            other = "" if first[0] == file else f"{self.paths[file]}: "
            raise ConfigError(
                f"{self.paths[first[0]]}: {self._line(*first)} and {other}"
                f"{self._line(file, row.line)} have the same custom_id, {name[:200]!r}"
            )

    def _no_prompts(self, path: Path, first_problem: str | None, names: list[str]) -> ConfigError:
        if first_problem:
            return ConfigError(f"{path} has no row with a prompt; {first_problem}")
        wanted = " or ".join(prompt_names(self.prompt_column))
        return ConfigError(
            f"{path}: no row has a value for {wanted}. The columns are "
            f"{names[:20]!r:.500}; name one with --prompt-column"
        )


def _check_paths(paths: Sequence[Path]) -> None:
    if len(paths) > MAX_FILES:
        raise ConfigError(f"the input has {len(paths)} files; the limit is {MAX_FILES}")
    seen: set[str] = set()
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            raise ConfigError(f"{path} is given twice, so each of its rows would be answered twice")
        seen.add(real)


def _joint_digest(digests: Sequence[str]) -> str:
    """Stored jobs hold this, and for a single file it is that file's SHA-256."""
    return hashlib.sha256(" ".join(digests).encode()).hexdigest() if digests[1:] else digests[0]
