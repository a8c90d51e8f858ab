"""The state beside the output: an SQLite file of the job's settings and its finished rows.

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

from lockstep.protos.errors import ConfigError

VERSION = 3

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
    cut_short: bool = False  # the state keeps only the count of these
    fingerprint: str = ""


class Totals(NamedTuple):
    """Sums over finished rows."""

    rows: int = 0
    errors: int = 0
    empty: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_short: int = 0

    def plus(self, row: SavedRow) -> "Totals":
        added = (1, *row[1:5], row.cut_short)
        return Totals(*map(sum, zip(self, added, strict=True)))


class State:
    """Locked while it is open; the lock dies with the process. For one thread at a time.

    With `read_only` it holds no lock, and an earlier format is read as it is.
    """

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.path = path
        self._read_only = read_only
        self._fingerprint = "fingerprint"  # the column, or what stands for it in an earlier format
        uri = f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rwc'}"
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
        with self._db:
            self._put(**values)

    def clear(self) -> None:
        with self._db:
            self._db.execute("DELETE FROM rows")
            self._db.execute("DELETE FROM job")

    def save(self, rows: Sequence[SavedRow]) -> None:
        """Once this returns, the rows are on the disk."""
        with self._db:
            for start in range(0, len(rows), _PAGE_ROWS):
                page = [_columns(row) for row in rows[start : start + _PAGE_ROWS]]
                slots = ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * len(page))
                self._db.execute(f"INSERT INTO rows VALUES {slots}", [*itertools.chain(*page)])
            if cut_short := sum(row.cut_short for row in rows):
                self._put(cut_short=cut_short + (self.get("cut_short") or 0))

    def failed_with(self, words: str) -> list[int]:
        """The numbers of the error rows whose record holds these words."""
        query = "SELECT number FROM rows WHERE failed AND instr(record, ?)"
        return [number for (number,) in self._db.execute(query, (words.encode(),))]

    def forget(self, numbers: Sequence[int]) -> None:
        """Make these error rows pending again."""
        with self._db:
            self._db.executemany("DELETE FROM rows WHERE number = ?", zip(numbers))

    def saved_flags(self) -> Iterator[bool]:
        """Whether each row is saved, from row 0 on and without end."""
        for start in itertools.count(0, _PAGE_ROWS):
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
        query = f"SELECT coalesce({self._fingerprint}, '') FROM rows WHERE number = ?"
        found = self._db.execute(query, (number,)).fetchone()
        return str(found[0]) if found else None

    def fingerprints(self) -> dict[str, int]:
        """The number of rows that have each fingerprint, or "" for none on record."""
        query = f"SELECT coalesce({self._fingerprint}, ''), COUNT(*) FROM rows GROUP BY 1"
        return dict(self._db.execute(query))

    def totals(self) -> Totals:
        sums = "SUM(failed), SUM(empty), SUM(prompt_tokens), SUM(completion_tokens)"
        found = self._db.execute(f"SELECT COUNT(*), {sums} FROM rows").fetchone()
        return Totals(*(value or 0 for value in (*found, self.get("cut_short"))))

    def close(self) -> None:
        self._db.close()

    def _put(self, **values: Any) -> None:
        pairs = [(key, json.dumps(value)) for key, value in values.items()]
        self._db.executemany(
            "INSERT OR REPLACE INTO job VALUES (?, ?, ?)",
            [(*pair, _checksum(*pair)) for pair in pairs],
        )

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
            raise ConfigError(
                f"{self.path} has format {version} and this release reads up to {VERSION}; "
                "upgrade Lockstep to use it"
            )
        if version < 1 or self._ask("PRAGMA integrity_check(1)") != "ok":
            raise self._damaged("its structure is broken")
        if not self._read_only:
            for script in (_TO_FORMAT_2, _TO_FORMAT_3)[version - 1 :]:
                self._db.executescript(script)
        elif version < 3:
            self._fingerprint = "NULL"
        if version > 1 or not self._read_only:
            self._check_sums()

    def _check_sums(self) -> None:
        for table, columns in _CHECKED.items():
            if table == "rows":
                columns = f"{self._fingerprint}, {columns}"
            wrong = f"checksum IS NOT checksum_of({columns})"
            if self._ask(f"SELECT EXISTS (SELECT 1 FROM {table} WHERE {wrong})"):
                raise self._damaged("a checksum is wrong")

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
            raise self._damaged(repr(str(error)[:200])) from None

    def _foreign(self) -> ConfigError:
        return ConfigError(f"{self.path} is not a job's state; move it, or name another output")

    def _damaged(self, how: str) -> ConfigError:
        if self._read_only:
            return ConfigError(f"{self.path} is damaged ({how}). Move it away, and give --seed")
        return ConfigError(
            f"{self.path} is damaged ({how}), so the job cannot resume. The output keeps the rows "
            "that it has. Restore the state, or name another output to start again"
        )


def state_path(output: Path) -> Path:
    return output.with_name(output.name + ".state")


def saved_encodings(output: Path, input_digest: str) -> list[str | None] | None:
    """Each file's encoding, if a job on this input is to be resumed. `State` names any fault."""
    with contextlib.suppress(sqlite3.Error, ValueError, TypeError, KeyError):
        uri = f"{state_path(output).absolute().as_uri()}?mode=rw"  # which creates no file
        with contextlib.closing(sqlite3.connect(uri, timeout=0, uri=True)) as db:
            job = {key: json.loads(text) for key, text in db.execute("SELECT key, value FROM job")}
            (done,) = db.execute("SELECT COUNT(*) FROM rows").fetchone()
        begun = done not in (0, job["num_rows"]) or (output.exists() and output.stat().st_size)
        if begun and job["settings"]["input"] == input_digest:
            saved = job["settings"]["encoding"]
            return saved if isinstance(saved, list) else [saved]
    return None


def _columns(row: SavedRow) -> tuple[object, ...]:
    fingerprint = row.fingerprint or None
    return *row[:6], _checksum(fingerprint, *row[:6]), fingerprint


def _checksum(*values: object) -> int:
    """The CRC-32 of a table's row. SQLite keeps a flag as a number."""
    *first, last = (int(value) if isinstance(value, bool) else value for value in values)
    first = [value for value in first if value is not None]
    data = last if isinstance(last, bytes) else str(last).encode()
    return zlib.crc32(data, zlib.crc32(",".join(map(str, first)).encode()))
