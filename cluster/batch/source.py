"""The input: read once to be checked and described, and then again for the work."""

import bisect
import hashlib
import itertools
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from lockstep.cluster.batch.readers.delimited import CsvReader
from lockstep.cluster.batch.readers.files import InputFile
from lockstep.cluster.batch.readers.formats import Reader, open_reader
from lockstep.cluster.batch.readers.headers import compare_headers
from lockstep.cluster.batch.readers.listing import Listing
from lockstep.cluster.batch.readers.rows import (
    MAX_COLUMNS,
    Row,
    Wanted,
    custom_id,
    filled,
    nearest,
    plain_name,
)
from lockstep.cluster.batch.readers.skipped import warn_of_skipped
from lockstep.cluster.batch.storage.destination import Destination
from lockstep.cluster.batch.storage.locations import LocalPath
from lockstep.cluster.batch.storage.stores import Stores
from lockstep.protos.errors import ConfigError, LockstepError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_MODELS = 64  # distinct names that are remembered
_FETCHED_AT_ONCE = 8
_SAMPLING_COLUMNS = {"max_tokens", "temperature", "top_p", "seed", "stop", "system_prompt"}


class WideInt:
    """Among a column's types, this tells of a whole number that a float would round."""


class Source:
    """The rows of one or more files, end to end, which have passed the checks of a whole input.

    If a job on this input has begun to write `output`, the input is read as that job read it.
    """

    def __init__(
        self,
        names: str | Path | Sequence[str | Path],
        wanted: Wanted = Wanted(),  # noqa: B008
        encoding: str | None = None,
        output: Destination | None = None,
        stores: Stores | None = None,
    ) -> None:
        self.wanted = wanted
        self.num_rows = 0
        self.is_openai = False  # whether the rows are OpenAI's requests
        self.models: set[str | None] = set()  # that those requests name
        self.columns: dict[str, set[type]] = {}  # each with the types of its values
        self.readers: list[Reader] = []
        self.starts: list[int] = []  # the number of each file's first row
        self._may_be_requests = wanted == Wanted()
        self.stores = stores or Stores()
        listing = Listing(self.stores, output.covers if output else lambda _: False)
        try:
            self.files = _open_files(listing, [names] if isinstance(names, str | Path) else names)
            self._names_the_file = not listing.is_one_name
            self.digest = _joint_digest([file.digest for file in self.files])
            saved = output.saved_encodings(self.digest) if output and encoding is None else None
            self._survey(saved or [encoding] * len(self.files))
        except OSError as error:
            name = error.filename or "the input"
            raise ConfigError(f"cannot read {name}: {error.strerror or error}") from None
        except sqlite3.Error as error:
            raise LockstepError(f"cannot list the ids in the temporary folder: {error}") from None
        if encoding is not None and not any(reader.encoding for reader in self.readers):
            first = f"{self.files[0]} is {self.readers[0].format}"
            raise ConfigError(f"--encoding is for text files, and {first}")
        if encoding is None and saved is None:
            self._warn_of_guesses()

    @property
    def skipped_lines(self) -> int:
        """The lines that hold text and are no rows, such as titles and comments."""
        return sum(reader.skipped.count for reader in self.readers)

    @property
    def rows(self) -> Iterator[Row]:
        """Every row, from the start, numbered through all the files."""
        return self.rows_from_file(0)

    def rows_from_file(self, first: int) -> Iterator[Row]:
        return itertools.chain.from_iterable(map(self.rows_in, range(first, len(self.files))))

    def rows_in(self, index: int) -> Iterator[Row]:
        start = self.starts[index]
        for row in self.as_counted(index, self.readers[index], lambda _: 1):
            row.number += start
            row.file = index
            yield row

    def count_in(self, index: int) -> int:
        stop = self.starts[index + 1] if index + 1 < len(self.starts) else self.num_rows
        return stop - self.starts[index]

    def as_counted(self, index: int, parts: Iterable[T], count: Callable[[T], int]) -> Iterator[T]:
        """A file's rows or batches. Were there more or fewer now, later rows would be misplaced."""
        left = self.count_in(index)
        for part in parts:
            if (left := left - count(part)) < 0:
                break
            yield part
        if left:
            raise self.files[index].changed()

    def file_of(self, number: int) -> int:
        """The index of the file that holds this row."""
        return bisect.bisect_right(self.starts, number) - 1

    @property
    def encoding(self) -> str | list[str | None] | None:
        """What a job's state keeps: the file's encoding, or a list of them for several files."""
        encodings = [reader.encoding for reader in self.readers]
        return encodings if len(encodings) > 1 else encodings[0]

    def place(self, row: Row) -> str:
        """Where a row is, for a message. The file is named unless it is the whole of `-i`."""
        line = self._line(row.file, row.line)
        if self.readers[row.file].format == "JSON":  # a whole array may be on one line
            line = f"item {row.number - self.starts[row.file] + 1}, {line}"
        return f"{self.files[row.file]}, {line}" if self._names_the_file else line

    def check_unchanged(self, files: Iterable[int] | None = None) -> None:
        """Refuse to go on if one of these files, or else any, is not the one that was checked."""
        for index in range(len(self.files)) if files is None else files:
            self.files[index].check_unchanged()

    def _line(self, file: int, line: int) -> str:
        return f"{'line' if self.readers[file].encoding else 'row'} {line}"

    def _survey(self, encodings: Sequence[str | None]) -> None:
        first_of_kind: dict[bool, InputFile] = {}  # by whether its rows are OpenAI's requests
        empty = []
        # A nameless database lies on disk, so memory does not grow with the ids.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (id BLOB PRIMARY KEY, file, line) WITHOUT ROWID")
            for index, (file, encoding) in enumerate(zip(self.files, encodings, strict=True)):
                self.readers.append(open_reader(file, self.wanted, encoding))
                self.starts.append(self.num_rows)
                if (is_openai := self._survey_file(index, ids)) is not None:
                    first_of_kind.setdefault(is_openai, file)
                else:
                    empty.append(file)
        pairs = zip(self.files, self.readers, strict=True)
        compare_headers({f: (r.header, r.columns) for f, r in pairs if isinstance(r, CsvReader)})
        warn_of_skipped([reader.skipped for reader in self.readers])
        if not first_of_kind:
            raise ConfigError(f"{self.files[0]} has no rows")
        if empty:
            logger.warning("%s has no rows%s", empty[0], _likewise(empty))
        if len(first_of_kind) > 1:
            raise ConfigError(
                f"{first_of_kind[True]} holds OpenAI's requests and {first_of_kind[False]} plain "
                "rows; run a job for each kind"
            )
        self.is_openai = True in first_of_kind
        for name in self.columns:
            if plain_name(name) in _SAMPLING_COLUMNS.difference(self.wanted.plain_names):
                logger.warning("The column %r is copied, and has no effect on the replies", name)

    def _survey_file(self, index: int, ids: sqlite3.Connection) -> bool | None:
        """Whether the file's rows are OpenAI's requests, or None if it has no rows."""
        prompts, before = self.wanted.prompts, self.num_rows
        first_problem, is_openai = None, None if prompts else False
        kinds: dict[str, set[type]] = {name: set() for name in self.readers[index].columns}
        for row in self.readers[index]:
            self.num_rows += 1
            if row.problem and not first_problem:
                first_problem = f"{self._line(index, row.line)}: {row.problem}"
            if is_openai is None and (filled(row.values, prompts) or self._is_request(row)):
                is_openai = not filled(row.values, prompts)
            if is_openai and self._is_request(row) and len(self.models) < _MAX_MODELS:
                model = row.values["body"].get("model")
                self.models.add(str(model) if model else None)
            _note_kinds(kinds, row)
            if len(kinds) > MAX_COLUMNS:
                raise self._too_wide(f"{self.files[index]}, {self._line(index, row.line)}")
            self._note_id(ids, index, row)
        for name, own in kinds.items():
            self.columns.setdefault(name, set()).update(own)
        if len(self.columns) > MAX_COLUMNS:
            raise self._too_wide(f"{self.files[index]}, with the files before it")
        if self.num_rows == before:
            return None
        if is_openai is None or self.wanted.lacking(kinds):
            raise self._no_prompts(self.files[index], first_problem, list(kinds))
        return is_openai

    def _is_request(self, row: Row) -> bool:
        return self._may_be_requests and isinstance(row.values.get("body"), dict)

    def _too_wide(self, where: str) -> ConfigError:
        return ConfigError(f"{where}: there are over {MAX_COLUMNS} columns")

    def _note_id(self, ids: sqlite3.Connection, file: int, row: Row) -> None:
        if (name := custom_id(row.values)) is None:
            return
        entry = (name.encode(), file, row.line)
        if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?, ?)", entry).rowcount:
            first = ids.execute("SELECT file, line FROM ids WHERE id = ?", entry[:1]).fetchone()
            other = "" if first[0] == file else f"{self.files[file]}: "
            raise ConfigError(
                f"{self.files[first[0]]}: {self._line(*first)} and {other}"
                f"{self._line(file, row.line)} have the same custom_id, {name[:200]!r}"
            )

    def _no_prompts(self, file: InputFile, problem: str | None, names: list[str]) -> ConfigError:
        columns, lacking = f"{names[:20]!r:.500}", self.wanted.lacking(names)
        if lacking and names:
            return ConfigError(
                f"{file} has no column {lacking[0]!r:.200}. Its columns are {columns}"
                + nearest(lacking[:1], names)
            )
        if problem:
            return ConfigError(f"{file} has no row with a prompt; {problem}")
        wanted = lacking or self.wanted.prompts
        others = [name for name in names if plain_name(name) not in wanted]
        return ConfigError(
            f"{file}: no row has a value for {' or '.join(wanted)}. The columns are {columns}"
            + (nearest(wanted, others) or "; name one with --prompt-column or --prompt-template")
        )

    def _warn_of_guesses(self) -> None:
        pairs = zip(self.files, self.readers, strict=True)
        if files := [file for file, reader in pairs if reader.encoding == "cp1252"]:
            logger.warning(
                "%s is not UTF-8%s; reading it as Windows-1252. --encoding names another",
                files[0],
                _likewise(files),
            )


def _open_files(listing: Listing, names: Sequence[str | Path]) -> list[InputFile]:
    found = listing.files(names)
    if all(isinstance(location, LocalPath) for location, _ in found):
        return [InputFile(*each) for each in found]
    pool = ThreadPoolExecutor(_FETCHED_AT_ONCE)  # a store's delay outweighs a small file's reading
    try:
        return list(pool.map(lambda each: InputFile(*each), found))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _note_kinds(kinds: dict[str, set[type]], row: Row) -> None:
    for name, value in row.values.items():
        if name not in kinds:
            kinds[name] = set()
        if value is not None:
            kinds[name].add(type(value))
        if type(value) is int and abs(value) > 2**53:
            kinds[name].add(WideInt if -(2**63) <= value < 2**63 else object)


def _likewise(files: Sequence[InputFile]) -> str:
    return f" (likewise {len(files) - 1} more files)" if files[1:] else ""


def _joint_digest(digests: Sequence[str]) -> str:
    """Stored jobs hold this, and for a single file it is that file's SHA-256."""
    return hashlib.sha256(" ".join(digests).encode()).hexdigest() if digests[1:] else digests[0]
