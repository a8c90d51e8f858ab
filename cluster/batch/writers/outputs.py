"""The output file. It follows the state, which is written first, so it can always be mended."""

import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from lockstep.cluster.batch.readers.rows import MAX_ROW_CHARS
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.storage.locations import LocalPath
from lockstep.cluster.batch.storage.state import State
from lockstep.cluster.batch.writers.layout import Layout
from lockstep.protos.errors import ConfigError

if TYPE_CHECKING:
    from lockstep.cluster.batch.writers.parquet import ParquetJoiner


class Output(ABC):
    """One job's output. It touches a file only after `adopt` has found it to be the job's."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self._source = source
        self._layout = layout
        self._joiner: ParquetJoiner | None = None

    @abstractmethod
    def adopt(self) -> None:
        """Refuse a file that holds anything but this job's rows."""

    @abstractmethod
    def reopen(self) -> None:
        """Get ready for rows that it holds to be saved again."""

    @abstractmethod
    def catch_up(self) -> None:
        """Write the saved rows whose turn has come."""

    @abstractmethod
    def finish(self) -> None:
        """Complete the output, once every row is saved."""

    def _write_parquet(
        self, file: IO[bytes], rows: range, records: Iterator[bytes], vector_width: int | None
    ) -> None:
        from lockstep.cluster.batch.writers.parquet import ParquetJoiner

        self._joiner = self._joiner or ParquetJoiner(self._source, self._layout, vector_width)
        self._joiner.write(file, rows, records)
        first, last = map(self._source.file_of, (rows[0], rows[-1]))
        self._source.check_unchanged(range(first, last + 1))


class AppendedFile(Output):
    """Text that grows at its end, so that it can be read while the job runs."""

    def __init__(self, path: Path, source: Source, layout: Layout, state: State) -> None:
        super().__init__(source, layout)
        self._path = path
        self._state = state
        self._rows = self._bytes = 0  # in the file

    def adopt(self) -> None:
        if not self._path.exists():
            return
        header = [self._layout.header] if self._layout.header else []
        with self._path.open("rb") as file:
            for place, record in enumerate(itertools.chain(header, self._state.records(), [b""])):
                if not record or file.read(len(record)) != record:
                    break
                self._rows, self._bytes = place + 1 - len(header), self._bytes + len(record)
            file.seek(self._bytes)
            # A crash leaves part of a row, and a loss of power perhaps zeros.
            rest = file.read(len(record) + MAX_ROW_CHARS).rstrip(b"\0")
        if not (record.startswith(rest) or (self._rows and b"\n" not in rest)):
            raise not_ours(self._path)
        if self._path.stat().st_size > self._bytes:
            os.truncate(self._path, self._bytes)

    def reopen(self) -> None:
        """The file is emptied, so that it never holds a row that the state lacks."""
        if self._path.exists():
            os.truncate(self._path, 0)

    def catch_up(self) -> None:
        with self._path.open("ab") as file:
            if file.tell() == 0:  # new, or moved away while the job ran
                self._rows, self._bytes = 0, file.write(self._layout.header)
            if file.tell() != self._bytes:
                raise not_ours(self._path)
            for record in self._state.records(self._rows):
                self._bytes += file.write(record)
                self._rows += 1

    def finish(self) -> None:
        self.catch_up()
        with self._path.open("ab") as file:
            os.fsync(file.fileno())


class ParquetFile(Output):
    """Parquet cannot be appended to, so it is written at the end and appears whole."""

    def __init__(self, path: Path, source: Source, layout: Layout, state: State) -> None:
        super().__init__(source, layout)
        self._location = LocalPath(path)
        self._state = state

    def adopt(self) -> None:
        self._own_digest()

    def reopen(self) -> None:
        """The file stays as it is until the new one takes its place."""
        self._state.put(outdated_sha256=self._own_digest(), output_sha256=None)

    def catch_up(self) -> None:
        pass

    def finish(self) -> None:
        if (digest := self._own_digest()) and digest == self._state.get("output_sha256"):
            return
        with self._location.writing() as file:
            rows, width = range(self._source.num_rows), self._state.get("vector_width")
            self._write_parquet(file, rows, self._state.records(), width)
            file.seek(0)
            self._state.put(output_sha256=_digest(file))

    def _own_digest(self) -> str | None:
        """That of the file, or None if there is none. Another's file is refused."""
        if (status := self._location.status()) is None or not status.size:
            return None
        with self._location.open() as file:
            digest = _digest(file)
        if digest not in map(self._state.get, ("output_sha256", "outdated_sha256")):
            raise not_ours(self._location)
        return digest


def check_parquet_columns(source: Source, layout: Layout) -> None:
    """Refuse, before any work, a column of the input that could not be written."""
    from lockstep.cluster.batch.writers.parquet import ParquetJoiner

    ParquetJoiner(source, layout, vector_width=1).check_columns()


def not_ours(file: object) -> ConfigError:
    return ConfigError(
        f"{file} is not as this job left it. Move it away, and the job writes it again from the "
        "saved rows"
    )


def _digest(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()
