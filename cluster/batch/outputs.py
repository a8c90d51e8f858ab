"""The output file. It follows the state, which is written first, so it can always be mended."""

import itertools
import os
from abc import ABC, abstractmethod
from pathlib import Path

from lockstep.cluster.batch.answers import Outcome
from lockstep.cluster.batch.layout import Layout
from lockstep.cluster.batch.readers.files import file_digest
from lockstep.cluster.batch.readers.rows import MAX_ROW_CHARS, Row, to_json
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.state import State
from lockstep.protos.errors import ConfigError


class Output(ABC):
    """One job's output. It touches the file only after `adopt` has found it to be the job's."""

    def __init__(self, path: Path, source: Source, state: State) -> None:
        self._path = path
        self._source = source
        self._state = state
        self._layout = Layout(source)

    @abstractmethod
    def record(self, row: Row, outcome: Outcome) -> bytes:
        """What the state keeps of a row."""

    @abstractmethod
    def adopt(self) -> None:
        """Refuse a file that holds anything but this job's rows."""

    @abstractmethod
    def catch_up(self) -> None:
        """Write the saved rows whose turn has come."""

    @abstractmethod
    def finish(self) -> None:
        """Complete the file, once every row is saved."""

    def _not_ours(self) -> ConfigError:
        return ConfigError(
            f"{self._path} is not as this job left it. Move it away, and the job writes it again "
            "from the saved rows"
        )


class _Appended(Output):
    """Text that grows at its end, so that it can be read while the job runs."""

    _rows = 0  # in the file
    _bytes = 0

    def _header(self) -> bytes:
        return b""

    def adopt(self) -> None:
        if not self._path.exists():
            return
        header = [self._header()] if self._header() else []
        with self._path.open("rb") as file:
            for place, record in enumerate(itertools.chain(header, self._state.records(), [b""])):
                if not record or file.read(len(record)) != record:
                    break
                self._rows, self._bytes = place + 1 - len(header), self._bytes + len(record)
            file.seek(self._bytes)
            # A crash leaves part of a row, and a loss of power perhaps zeros.
            rest = file.read(len(record) + MAX_ROW_CHARS).rstrip(b"\0")
        if not (record.startswith(rest) or (self._rows and b"\n" not in rest)):
            raise self._not_ours()
        if self._path.stat().st_size > self._bytes:
            os.truncate(self._path, self._bytes)

    def catch_up(self) -> None:
        with self._path.open("ab") as file:
            if file.tell() == 0:  # new, or moved away while the job ran
                self._rows, self._bytes = 0, file.write(self._header())
            if file.tell() != self._bytes:
                raise self._not_ours()
            for record in self._state.records(self._rows):
                self._bytes += file.write(record)
                self._rows += 1

    def finish(self) -> None:
        self.catch_up()
        with self._path.open("ab") as file:
            os.fsync(file.fileno())


class _Jsonl(_Appended):
    def record(self, row: Row, outcome: Outcome) -> bytes:
        return self._layout.json_line(row, outcome)


class _Csv(_Appended):
    def _header(self) -> bytes:
        return self._layout.csv_header()

    def record(self, row: Row, outcome: Outcome) -> bytes:
        return self._layout.csv_line(row, outcome)


class _Parquet(Output):
    """Parquet cannot be appended to, so it is written at the end and appears whole."""

    def record(self, row: Row, outcome: Outcome) -> bytes:
        return to_json(self._layout.values(row, outcome))

    def adopt(self) -> None:
        if has_content(self._path) and file_digest(self._path) != self._state.get("output_sha256"):
            raise self._not_ours()

    def catch_up(self) -> None:
        pass

    def finish(self) -> None:
        from lockstep.cluster.batch.parquet_output import write_parquet

        self.adopt()
        if has_content(self._path):
            return
        draft = self._state.path.with_name(self._state.path.name + "-draft")
        try:
            with draft.open("wb") as file:
                kept, results = self._layout.kept, self._layout.results
                write_parquet(file, self._source, kept, results, self._state.records())
                file.flush()
                os.fsync(file.fileno())
            self._source.check_unchanged()
            self._state.put(output_sha256=file_digest(draft))
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)


def has_content(path: Path) -> bool:
    """An empty file is as good as none."""
    return path.exists() and path.stat().st_size > 0


def output_class(path: Path) -> type[Output]:
    """The format that the suffix asks for."""
    classes: dict[str, type[Output]] = {".jsonl": _Jsonl, ".csv": _Csv, ".parquet": _Parquet}
    if path.suffix.lower() not in classes:
        raise ConfigError(f"the output {path} must end in .jsonl, .csv or .parquet")
    return classes[path.suffix.lower()]
