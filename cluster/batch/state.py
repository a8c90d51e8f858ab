"""The state beside the output: an SQLite file of the job's settings and its finished rows.

Later releases must open it. docs/batch.md describes the format, and a change needs a new VERSION.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.protos.errors import ConfigError

VERSION = 1

_APPLICATION_ID = 0x4C4B5342  # "LKSB"
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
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


class SavedRow(NamedTuple):
    """A finished row. `record` is its bytes in the output, or for Parquet its results as JSON."""

    number: int
    failed: bool
    empty: bool
    prompt_tokens: int
    completion_tokens: int
    record: bytes


class Totals(NamedTuple):
    """Sums over finished rows."""

    rows: int = 0
    errors: int = 0
    empty: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def plus(self, row: SavedRow) -> "Totals":
        return Totals(*(total + added for total, added in zip(self, (1, *row[1:5]), strict=True)))


class State:
    """Locked while it is open; the lock dies with the process. For one thread at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
        try:
            self._lock_and_check()
        except BaseException:
            self._db.close()
            raise

    def get(self, key: str) -> Any:
        found = self._db.execute("SELECT value FROM job WHERE key = ?", (key,)).fetchone()
        return found and json.loads(found[0])

    def put(self, **values: Any) -> None:
        pairs = [(key, json.dumps(value)) for key, value in values.items()]
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO job VALUES (?, ?)", pairs)

    def clear(self) -> None:
        with self._db:
            self._db.execute("DELETE FROM rows")
            self._db.execute("DELETE FROM job")

    def save(self, rows: Iterable[SavedRow]) -> None:
        """Once this returns, the rows are on the disk."""
        with self._db:
            self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", rows)

    def has(self, number: int) -> bool:
        return bool(self._db.execute("SELECT 1 FROM rows WHERE number = ?", (number,)).fetchone())

    def records(self, start: int = 0) -> Iterator[bytes]:
        """The records from row `start` on, up to the first row that is not saved."""
        query = "SELECT record FROM rows WHERE number = ?"
        while found := self._db.execute(query, (start,)).fetchone():
            yield found[0]
            start += 1

    def totals(self) -> Totals:
        sums = "SUM(failed), SUM(empty), SUM(prompt_tokens), SUM(completion_tokens)"
        found = self._db.execute(f"SELECT COUNT(*), {sums} FROM rows").fetchone()
        return Totals(*(value or 0 for value in found))

    def close(self) -> None:
        self._db.close()

    def _lock_and_check(self) -> None:
        foreign = ConfigError(f"{self.path} is not a job's state; move it, or name another output")
        try:
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        except sqlite3.DatabaseError as error:
            if "locked" in str(error):
                raise ConfigError(f"another job is writing {self.path.with_suffix('')}") from None
            if "not a database" in str(error):
                raise foreign from None
            raise
        owner, version, tables = (
            self._db.execute(query).fetchone()[0]
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT COUNT(*) FROM sqlite_master",
            )
        )
        if not (owner or tables):
            self._db.executescript(_SCHEMA)
        elif owner != _APPLICATION_ID:
            raise foreign
        elif version != VERSION:
            raise ConfigError(
                f"{self.path} has format {version} and this release reads {VERSION}; "
                "upgrade Lockstep to resume it"
            )
