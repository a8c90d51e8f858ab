"""The state of a job that writes shards or to an object store: a folder of files that never change.

Later releases must open it. docs/batch.md describes the format, and a change needs a new VERSION.
"""

import fcntl
import gzip
import itertools
import re
import secrets
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import msgspec

from lockstep.cluster.batch.storage.locations import LocalPath, Location
from lockstep.cluster.batch.storage.state import SavedRow, State, Totals, damaged, too_new
from lockstep.protos.errors import ConfigError, LockstepError

VERSION = 1

_JOB = "job"
_NAME = re.compile(r"(\d+)-(\d+)-[0-9a-f]+\.(rows|seal)")  # the shard, its count of files, the run
# A slow job saves a few rows at a time, and those files are joined until one is large enough.
_JOINED_FILES, _JOINED_BYTES = 64, 4 * 2**20
_ROW_BYTES = 256  # what a row costs in memory when its file is read, besides its record
_split_rows = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


class _Job(msgspec.Struct):
    version: int
    owner: str = ""  # the run that may write
    values: dict[str, Any] = {}


class _Seal(msgspec.Struct):
    """All that a job needs to know of a written shard, so that it reads none of its rows."""

    size: int  # of the shard's file
    totals: Totals
    failed: Totals
    blamed: Totals
    fingerprints: dict[str, int]


@dataclass
class _Recent:
    """The small files that this run last wrote for a shard."""

    names: list[str] = field(default_factory=list)
    contents: list[bytes] = field(default_factory=list)  # far smaller than the rows as objects
    size: int = 0


class FolderState:
    """Has the methods of `State`. Only the rows of unsealed shards are kept on this machine.

    A local folder is locked. A store has no locks, so the run that began last owns the folder, and
    any other stops at its next write.
    """

    def __init__(self, folder: Location, output: str, *, read_only: bool = False) -> None:
        self.path = folder
        self._output = output
        self._read_only = read_only
        self._run = secrets.token_hex(8)
        self._lock: IO[bytes] | None = None
        self._rows = State(Path(), scratch=True)
        self._files: defaultdict[int, list[str]] = defaultdict(list)  # by shard, oldest first
        self._seals: dict[int, _Seal] = {}
        self._counts: Counter[int] = Counter()  # by shard, of the rows in `_rows`
        self._recent: defaultdict[int, _Recent] = defaultdict(_Recent)
        self._reopened: set[int] = set()  # sealed shards that have rows to be tried again
        self._every_failure = False
        self._job = _Job(VERSION)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def get(self, key: str) -> Any:
        return self._job.values.get(key)

    def put(self, **values: Any) -> None:
        """Also makes this run the owner."""
        self._check_owner()
        plain = msgspec.json.decode(msgspec.json.encode(values))
        job = _Job(VERSION, self._run, self._job.values | plain)
        self._write(_JOB, msgspec.json.encode(job))
        self._job = job

    def clear(self) -> None:
        self._job.values = {}
        self.put()  # once the settings are gone, no file that a kill leaves behind is read
        for name in filter(_NAME.fullmatch, self.path.children()):
            (self.path / name).delete()
        self._rows.clear()
        for table in (self._files, self._seals, self._counts):
            table.clear()

    @property
    def num_shards(self) -> int:
        return int(-(-self.get("num_rows") // self._shard_rows))

    def rows_of(self, shard: int) -> range:
        first = shard * self._shard_rows
        return range(first, min(first + self._shard_rows, self.get("num_rows")))

    def save(self, rows: Sequence[SavedRow]) -> None:
        """Once this returns, the rows are in the folder."""
        self._check_owner()
        by_shard, shard_rows = defaultdict(list), self._shard_rows
        for row in rows:
            by_shard[row.number // shard_rows].append(row)
        for shard, own in by_shard.items():
            self._write_rows(shard, own)
            self._rows.save(own)
            self._counts[shard] += len(own)
            # A whole shard may wait long for one before it, and must hold no memory meanwhile.
            if self._counts[shard] == len(self.rows_of(shard)):
                if len(self._recent[shard].names) > 1:
                    self._join(shard)
                del self._recent[shard]

    def failed(self, every_failure: bool) -> Totals:
        sealed = (seal.failed if every_failure else seal.blamed for seal in self._seals.values())
        return self._rows.failed(every_failure).plus(*sealed)

    def forget_failed(self, every_failure: bool) -> None:
        """The folder keeps each such row until another takes its place."""
        self._every_failure = every_failure
        self._reopened = {
            shard
            for shard, seal in self._seals.items()
            if (seal.failed if every_failure else seal.blamed).rows
        }
        for shard in self._counts:
            self._forget_failed(shard)

    def saved_flags(self) -> Iterator[bool]:
        for shard in range(self.num_shards):
            rows = self.rows_of(shard)
            if shard in self._reopened:
                self._unseal(shard)
            if self._counts[shard]:
                # All are read now, since the shard may be sealed before the last is asked for.
                flags = bytes(itertools.islice(self._rows.saved_flags(rows.start), len(rows)))
                yield from map(bool, flags)
            else:
                yield from itertools.repeat(shard in self._seals, len(rows))

    def sealed_size(self, shard: int) -> int | None:
        """The size that the shard's file was given, if it is sealed."""
        return self._seals[shard].size if shard in self._seals else None

    def is_settled(self, shard: int) -> bool:
        """Whether the shard is sealed, and none of its rows is to be tried again."""
        return shard in self._seals and shard not in self._reopened

    def records_of(self, shard: int) -> Iterator[bytes] | None:
        """The shard's records, or None while it lacks any."""
        if shard in self._seals:
            self._unseal(shard)
        rows = self.rows_of(shard)
        if self._counts[shard] < len(rows):
            return None
        return itertools.islice(self._rows.records(rows.start), len(rows))

    def seal(self, shard: int, size: int) -> None:
        """The shard's file is written, so its rows may leave this machine."""
        self._check_owner()
        rows, table = self.rows_of(shard), self._rows
        failures = table.failed(True, rows), table.failed(False, rows)
        seal = _Seal(size, table.totals(rows), *failures, table.fingerprints(rows))
        self._write_next(shard, "seal", msgspec.json.encode(seal))
        self._seals[shard] = seal
        table.forget(rows)
        del self._counts[shard]

    def fingerprint(self, number: int) -> str | None:
        return self._holding(number).fingerprint(number)

    def max_tokens(self, number: int) -> int | None:
        return self._holding(number).max_tokens(number)

    def fingerprints(self) -> dict[str, int]:
        counts = Counter(self._rows.fingerprints())
        for seal in self._seals.values():
            counts.update(seal.fingerprints)
        return dict(counts)

    def totals(self) -> Totals:
        return self._rows.totals().plus(*(seal.totals for seal in self._seals.values()))

    def close(self) -> None:
        self._rows.close()
        if self._lock is not None:
            self._lock.close()

    @property
    def _shard_rows(self) -> int:
        """A single file is one shard."""
        return int(self.get("settings").get("shard_rows") or self.get("num_rows"))

    def _open(self) -> None:
        if isinstance(self.path, LocalPath):
            self._take_lock(self.path.path / "lock")
        names = self.path.children()
        if _JOB in names:
            self._job = self._read_job()
        elif any(map(_NAME.fullmatch, names)):
            raise self._damaged(f"it has no file named {_JOB}")
        if self.get("settings") is None:
            return
        for name in sorted(names):
            if found := _NAME.fullmatch(name):
                self._files[int(found[1])].append(name)
        for shard, files in self._files.items():
            if files[-1].endswith(".seal"):
                self._seals[shard] = self._read(files[-1], msgspec.json.Decoder(_Seal))
            else:
                self._load(shard)

    def _take_lock(self, path: Path) -> None:
        if self._read_only and not path.exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = path.open("rb" if self._read_only else "ab")
        try:
            fcntl.flock(
                self._lock, fcntl.LOCK_NB | (fcntl.LOCK_SH if self._read_only else fcntl.LOCK_EX)
            )
        except BlockingIOError:
            raise ConfigError(f"another job is writing {self._output}") from None

    def _check_owner(self) -> None:
        if self._lock is not None:
            return
        is_there = self._job.owner or (self.path / _JOB).status()
        if is_there and self._read_job().owner != self._job.owner:
            raise LockstepError(f"another job has taken over {self._output}")

    def _holding(self, number: int) -> State:
        if (shard := number // self._shard_rows) in self._seals:
            self._unseal(shard)
        return self._rows

    def _unseal(self, shard: int) -> None:
        self._load(shard)
        if self._counts[shard] != len(self.rows_of(shard)):
            raise self._damaged(f"rows of shard {shard} are missing")
        del self._seals[shard]
        if shard in self._reopened:
            self._reopened.remove(shard)
            self._forget_failed(shard)

    def _load(self, shard: int) -> None:
        """A row in a later file takes the place of the same row in an earlier one."""
        for name in self._files[shard]:
            if name.endswith(".rows"):
                self._rows.save(self._read(name, msgspec.msgpack.Decoder(list[SavedRow])))
        self._counts[shard] = self._rows.totals(self.rows_of(shard)).rows

    def _forget_failed(self, shard: int) -> None:
        self._counts[shard] -= self._rows.forget_failed(self._every_failure, self.rows_of(shard))

    def _write_rows(self, shard: int, rows: list[SavedRow]) -> None:
        recent = self._recent[shard]
        recent.names.append(
            self._write_next(shard, "rows", content := msgspec.msgpack.encode(rows))
        )
        recent.contents.append(content)
        recent.size += sum(len(row.record) + _ROW_BYTES for row in rows)
        is_large = recent.size >= _JOINED_BYTES
        if len(recent.names) >= (2 if is_large else _JOINED_FILES):
            self._join(shard)
        if is_large:
            del self._recent[shard]

    def _join(self, shard: int) -> None:
        recent = self._recent[shard]
        content = msgspec.msgpack.encode(
            [row for each in recent.contents for row in _split_rows(each)]
        )
        joined = self._write_next(shard, "rows", content)
        for name in recent.names:
            (self.path / name).delete()
            self._files[shard].remove(name)
        recent.names, recent.contents = [joined], [content]

    def _write_next(self, shard: int, suffix: str, content: bytes) -> str:
        files = self._files[shard]
        count = int(files[-1].split("-")[1]) + 1 if files else 0
        name = f"{shard:05}-{count:010}-{self._run}.{suffix}"
        self._write(name, content)
        files.append(name)
        return name

    def _write(self, name: str, content: bytes) -> None:
        with (self.path / name).writing() as file:
            file.write(gzip.compress(content, 1, mtime=0))  # gzip also adds a checksum

    def _read_job(self) -> _Job:
        job: dict[str, Any] = self._read(_JOB, msgspec.json.Decoder(dict))
        if isinstance(version := job.get("version"), int) and version > VERSION:
            raise too_new(self.path, version, VERSION)
        try:
            return msgspec.convert(job, _Job)
        except msgspec.ValidationError as error:
            raise self._damaged(f"{_JOB}: {error}") from None

    def _read(self, name: str, decoder: Any) -> Any:
        content = (self.path / name).read()
        try:
            return decoder.decode(gzip.decompress(content))
        except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError) as error:
            raise self._damaged(f"{name}: {error}") from None

    def _damaged(self, how: str) -> ConfigError:
        return damaged(self.path, how, self._read_only)


def peek(folder: Location) -> tuple[dict[str, Any], bool]:
    """The job's values, and whether it is half done. Both are empty if the state cannot be read."""
    names = folder.children()
    try:
        job = msgspec.json.decode(gzip.decompress((folder / _JOB).read())) if _JOB in names else {}
    except (EOFError, zlib.error, msgspec.DecodeError):
        return {}, False
    last = {found[1]: found[3] for found in map(_NAME.fullmatch, sorted(names)) if found}
    return job.get("values", {}), "rows" in last.values()
