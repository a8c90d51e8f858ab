"""The state beside an output file: an SQLite file of the job's settings and its finished rows.

Later releases must open it. docs/batch.md describes the format, and a change needs a new VERSION.
"""

import contextlib
import itertools
import json
import os
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.protos.errors import STOPPED_A_GROUP, ConfigError

VERSION = 4

_APPLICATION_ID = 0x4C4B5342  # "LKSB"
# sqlite3 gives up the GIL for every row that it steps over, and beside a busy event loop waits
# milliseconds to have it back. So a page of rows goes in or out in one step.
_PAGE_ROWS = 128
_SMALL_BYTES = 2**15
_FORMAT_1 = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
CREATE TABLE job (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE rows (
    number INTEGER PRIMARY KEY,
    failed INTEGER NOT NULL,
    empty INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    record BLOB NOT NULL
);
COMMIT;
"""
# SQLite checks its own structure, and not what it holds.
_CHECKED = {
    "job": "key, value",
    "rows": "number, failed, empty, prompt_tokens, completion_tokens, record",
}
_TO_FORMAT_2 = f"""
BEGIN;
ALTER TABLE job ADD COLUMN checksum INTEGER;
ALTER TABLE rows ADD COLUMN checksum INTEGER;
UPDATE job SET checksum = checksum_of({_CHECKED["job"]});
UPDATE rows SET checksum = checksum_of({_CHECKED["rows"]});
PRAGMA user_version = 2;
COMMIT;
"""
# A checksum leaves out a null, so those of the rows that are there stay right.
_TO_FORMAT_3 = """
BEGIN;
ALTER TABLE rows ADD COLUMN fingerprint TEXT;
PRAGMA user_version = 3;
COMMIT;
"""
_TO_FORMAT_4 = """
BEGIN;
ALTER TABLE rows ADD COLUMN cut_short INTEGER;
ALTER TABLE rows ADD COLUMN max_tokens INTEGER;
PRAGMA user_version = 4;
COMMIT;
"""
_ADDED_IN = {"max_tokens": 4, "cut_short": 4, "fingerprint": 3}  # in the checksum's order
_EVERY_ROW = range(2**62)
_BLAME = STOPPED_A_GROUP.encode().hex()
# Any other error of SQLite's is in the file.
_DISK_FAULTS = ("disk is full", "disk I/O", "unable to open")


class SavedRow(NamedTuple):
    """A finished row. `record` is its bytes in the output, or for Parquet its results as JSON."""

    number: int
    failed: bool
    empty: bool
    prompt_tokens: int
    completion_tokens: int
    record: bytes
    cut_short: bool = False
    fingerprint: str = ""
    max_tokens: int | None = None  # the higher limit of a retry, in place of the job's


class Totals(NamedTuple):
    """Sums over finished rows."""

    rows: int = 0
    errors: int = 0
    empty: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_short: int = 0

    @classmethod
    def of(cls, rows: Sequence[SavedRow]) -> "Totals":
        return cls().plus(*((1, *row[1:5], row.cut_short) for row in rows))

    def plus(self, *others: Sequence[int]) -> "Totals":
        return Totals(*map(sum, zip(self, *others, strict=True)))

    def minus(self, other: "Totals") -> "Totals":
        return self.plus([-count for count in other])


class State:
    """Locked while it is open; the lock dies with the process. For one thread at a time.

    With `read_only` it holds no lock, and an earlier format is read as it is. With `scratch` it is
    a nameless file, which goes with the process.
    """

    def __init__(self, path: Path, *, read_only: bool = False, scratch: bool = False) -> None:
        self.path = path
        self._read_only = read_only
        self._scratch = scratch
        self._added = {name: name for name in _ADDED_IN}  # NULL stands for one that the file lacks
        uri = "" if scratch else f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rwc'}"
        self._db = sqlite3.connect(uri, timeout=0, check_same_thread=False, uri=True)
        try:
            self._db.create_function("checksum_of", -1, _checksum, deterministic=True)
            with self._naming_the_fault():
                self._open()
        except BaseException:
            self._db.close()
            raise

    def get(self, key: str) -> Any:
        found = self._db.execute("SELECT value FROM job WHERE key = ?", (key,)).fetchone()
        return found and json.loads(found[0])

    def put(self, **values: Any) -> None:
        pairs = [(key, json.dumps(value)) for key, value in values.items()]
        with self._db:
            self._db.executemany(
                "INSERT OR REPLACE INTO job VALUES (?, ?, ?)",
                [(*pair, _checksum(*pair)) for pair in pairs],
            )

    def clear(self) -> None:
        with self._db:
            self._db.execute("DELETE FROM rows")
            self._db.execute("DELETE FROM job")

    def save(self, rows: Sequence[SavedRow]) -> None:
        """Once this returns, the rows are on the disk."""
        with self._db:
            for start in range(0, len(rows), _PAGE_ROWS):
                page = [_columns(row, self._scratch) for row in rows[start : start + _PAGE_ROWS]]
                slots = ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"] * len(page))
                self._db.execute(f"REPLACE INTO rows VALUES {slots}", [*itertools.chain(*page)])

    def failed(self, every_failure: bool, numbers: range = _EVERY_ROW) -> Totals:
        """Of the error rows, or only of those that were blamed for stopping a group."""
        return self._sums(f"{_among(numbers)} AND {_failures(every_failure)}")

    def forget_failed(self, every_failure: bool, numbers: range = _EVERY_ROW) -> int:
        """Make the rows that `failed` counts pending again, and return their count."""
        return self._delete(f"{_among(numbers)} AND {_failures(every_failure)}")

    def forget(self, numbers: range) -> None:
        self._delete(_among(numbers))

    def saved_flags(self, first: int = 0) -> Iterator[bool]:
        """Whether each row is saved, from row `first` on and without end."""
        for start in itertools.count(first, _PAGE_ROWS):
            saved = set(map(int, self._page("number", start)))
            yield from (number in saved for number in range(start, start + _PAGE_ROWS))

    def records(self, start: int = 0) -> Iterator[bytes]:
        """The records from row `start` on, up to the first row that is not saved."""
        small = f"CASE WHEN length(record) < {_SMALL_BYTES} THEN number || ':' || hex(record) END"
        single = "SELECT record FROM rows WHERE number = ?"
        for first in itertools.count(start, _PAGE_ROWS):
            page = dict(pair.split(":") for pair in self._page(small, first))
            for number in range(first, first + _PAGE_ROWS):
                if str(number) in page:
                    yield bytes.fromhex(page[str(number)])
                elif found := self._db.execute(single, (number,)).fetchone():
                    yield found[0]
                else:
                    return

    def fingerprint(self, number: int) -> str | None:
        """What a row was made under: "" if that is not on record, and None if it is not saved."""
        query = f"SELECT coalesce({self._added['fingerprint']}, '') FROM rows WHERE number = ?"
        found = self._db.execute(query, (number,)).fetchone()
        return str(found[0]) if found else None

    def max_tokens(self, number: int) -> int | None:
        """The limit that a retry gave this row, if one did."""
        query = f"SELECT {self._added['max_tokens']} FROM rows WHERE number = ?"
        found = self._db.execute(query, (number,)).fetchone()
        return found[0] if found else None

    def fingerprints(self, numbers: range = _EVERY_ROW) -> dict[str, int]:
        """The number of rows that have each fingerprint, or "" for none on record."""
        columns = f"coalesce({self._added['fingerprint']}, ''), COUNT(*)"
        query = f"SELECT {columns} FROM rows WHERE {_among(numbers)} GROUP BY 1"
        return dict(self._db.execute(query))

    def totals(self, numbers: range = _EVERY_ROW) -> Totals:
        # Format 3 kept only a count of the rows that were cut short.
        return self._sums(_among(numbers)).plus(Totals(cut_short=self.get("cut_short") or 0))

    def close(self) -> None:
        self._db.close()

    def _sums(self, condition: str) -> Totals:
        names = ("failed", "empty", "prompt_tokens", "completion_tokens", self._added["cut_short"])
        sums = ", ".join(f"SUM({name})" for name in names)
        found = self._db.execute(f"SELECT COUNT(*), {sums} FROM rows WHERE {condition}").fetchone()
        return Totals(*(value or 0 for value in found))

    def _delete(self, condition: str) -> int:
        with self._db:
            return self._db.execute(f"DELETE FROM rows WHERE {condition}").rowcount

    def _page(self, expression: str, start: int) -> list[str]:
        query = f"SELECT group_concat({expression}) FROM rows WHERE number >= ? AND number < ?"
        (joined,) = self._db.execute(query, (start, start + _PAGE_ROWS)).fetchone()
        return joined.split(",") if joined else []

    def _open(self) -> None:
        if not self._read_only:
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        owner = self._ask("PRAGMA application_id")
        if not (owner or self._read_only or self._ask("SELECT COUNT(*) FROM sqlite_master")):
            self._db.executescript(_FORMAT_1)
        elif owner != _APPLICATION_ID:
            raise self._foreign()
        version = self._ask("PRAGMA user_version")
        if version > VERSION:
            raise too_new(self.path, version, VERSION)
        if version < 1 or self._ask("PRAGMA integrity_check(1)") != "ok":
            raise damaged(self.path, "its structure is broken", self._read_only)
        if not self._read_only:
            for script in (_TO_FORMAT_2, _TO_FORMAT_3, _TO_FORMAT_4)[version - 1 :]:
                self._db.executescript(script)
        else:
            self._added |= {name: "NULL" for name, since in _ADDED_IN.items() if version < since}
        if version > 1 or not self._read_only:
            self._check_sums()

    def _check_sums(self) -> None:
        for table, columns in _CHECKED.items():
            if table == "rows":
                columns = ", ".join([*self._added.values(), columns])
            wrong = f"checksum IS NOT checksum_of({columns})"
            if self._ask(f"SELECT EXISTS (SELECT 1 FROM {table} WHERE {wrong})"):
                raise damaged(self.path, "a checksum is wrong", self._read_only)

    def _ask(self, query: str) -> Any:
        return self._db.execute(query).fetchone()[0]

    @contextlib.contextmanager
    def _naming_the_fault(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeError) as error:
            if "locked" in str(error):
                raise ConfigError(f"another job is writing {self.path.with_suffix('')}") from None
            if "not a database" in str(error):
                raise self._foreign() from None
            if self._read_only and Path(f"{self.path}-journal").exists():
                output = self.path.with_suffix("")
                raise ConfigError(f"the job that writes {output} was killed; resume it") from None
            # A bad header makes SQLite call the file read-only too.
            writable = all(os.access(path, os.W_OK) for path in (self.path, self.path.parent))
            if not writable or any(fault in str(error) for fault in _DISK_FAULTS):
                raise
            raise damaged(self.path, repr(str(error)[:200]), self._read_only) from None

    def _foreign(self) -> ConfigError:
        return ConfigError(f"{self.path} is not a job's state; move it, or name another output")


def damaged(state: object, how: str, read_only: bool) -> ConfigError:
    if read_only:
        return ConfigError(f"{state} is damaged ({how}). Move it away, and give --seed")
    return ConfigError(
        f"{state} is damaged ({how}), so the job cannot resume. The output keeps the rows "
        "that it has. Restore the state, or name another output to start again"
    )


def too_new(state: object, version: int, known: int) -> ConfigError:
    return ConfigError(
        f"{state} has format {version} and this release reads up to {known}; "
        "upgrade Lockstep to use it"
    )


def state_path(output: Path) -> Path:
    return output.with_name(output.name + ".state")


def peek(path: Path) -> tuple[dict[str, Any], bool]:
    """The job's values, and whether it is half done. Both are empty if the state cannot be read."""
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"  # which creates no file
        with contextlib.closing(sqlite3.connect(uri, timeout=0, uri=True)) as db:
            job = {key: json.loads(text) for key, text in db.execute("SELECT key, value FROM job")}
            (done,) = db.execute("SELECT COUNT(*) FROM rows").fetchone()
    except (sqlite3.Error, ValueError, TypeError):
        return {}, False
    return job, done not in (0, job.get("num_rows"))


def _among(numbers: range) -> str:
    return f"number >= {numbers.start} AND number < {numbers.stop}"


def _failures(every_failure: bool) -> str:
    return "failed" if every_failure else f"failed AND instr(record, X'{_BLAME}')"


def _columns(row: SavedRow, scratch: bool) -> tuple[object, ...]:
    """A scratch file is never opened again, so it needs no checksums."""
    fingerprint, cut_short = row.fingerprint or None, int(row.cut_short) or None
    checksum = 0 if scratch else _checksum(row.max_tokens, cut_short, fingerprint, *row[:6])
    return *row[:6], checksum, fingerprint, cut_short, row.max_tokens


def _checksum(*values: object) -> int:
    """The CRC-32 of a table's row. SQLite keeps a flag as a number."""
    first = [str(+each if type(each) is bool else each) for each in values[:-1] if each is not None]
    data = last if isinstance(last := values[-1], bytes) else str(last).encode()
    return zlib.crc32(data, zlib.crc32(",".join(first).encode()))
