"""Pairs the rows that an output should have with those that it has, however they were moved.

Both wait in a nameless database, which lies on disk, so memory does not grow with the job.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from lockstep.cluster.batch.readers.rows import custom_id, to_json
from lockstep.cluster.batch.verify.entries import Entry

# A row's `key` says which row of the input it answers, and its `digest` covers its results too.
# A row of the file is `edited` if no row of the input has its digest.
_TABLES = """
CREATE TABLE expected (number INTEGER PRIMARY KEY, key, digest, name, fingerprint, entry);
CREATE TABLE written (place INTEGER PRIMARY KEY, key, digest, name, fingerprint, entry);
CREATE TABLE unpaired (place INTEGER PRIMARY KEY, key, digest, edited);
CREATE INDEX expected_keys ON expected (key);
CREATE INDEX expected_digests ON expected (digest);
CREATE INDEX written_keys ON written (key);
CREATE INDEX unpaired_keys ON unpaired (key, edited);
CREATE INDEX unpaired_digests ON unpaired (digest);
"""
_ALL_UNPAIRED = """
INSERT INTO unpaired SELECT place, key, digest,
    NOT EXISTS (SELECT 1 FROM expected WHERE expected.digest = written.digest) FROM written
"""
_EDITED = "key = :key AND edited = 1"
# The ways to find a row in the file, best first. `next` is the place after the last one found.
_SEARCHES = (
    f"place = :next AND (digest = :digest OR {_EDITED})",
    "digest = :digest AND place > :next",
    "digest = :digest",
    f"{_EDITED} AND place > :next",
    _EDITED,
    # This finds a row that cannot be read, or that was edited in a copied column.
    "place = :next AND NOT EXISTS (SELECT 1 FROM expected WHERE expected.key = unpaired.key)",
)


class Expected(NamedTuple):
    """A row of the input, as it was answered now."""

    number: int
    name: str  # for a message
    fingerprint: str
    entry: Entry


class Written(NamedTuple):
    """A row of the output."""

    place: int  # from 0, through all of its files
    name: str  # for a message
    entry: Entry


class Pairing:
    """Give it every row of both sides, then read `pairs`, and after those `left_over`."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_TABLES)

    def add_written(self, rows: Iterable[tuple[str, Entry]]) -> None:
        self._db.executemany(
            "INSERT INTO written VALUES (?, ?, ?, ?, ?, ?)",
            (
                (place, _key(entry), _digest(entry), name, entry.fingerprint, to_json(entry))
                for place, (name, entry) in enumerate(rows)
            ),
        )

    def add_expected(self, row: Expected) -> None:
        entry = row.entry
        values = (
            row.number,
            _key(entry),
            _digest(entry),
            row.name,
            row.fingerprint,
            to_json(entry),
        )
        self._db.execute("INSERT INTO expected VALUES (?, ?, ?, ?, ?, ?)", values)

    def fingerprint_written_for(self, entry: Entry) -> str | None:
        """That of the file's answer to this row, if it has exactly one such answer."""
        query = "SELECT fingerprint FROM written WHERE key = ? LIMIT 2"
        found = self._db.execute(query, (_key(entry),)).fetchall()
        return found[0][0] if len(found) == 1 else None

    def pairs(self) -> Iterator[tuple[Expected, Written | None]]:
        """Each row of the input, in order, with its row of the file."""
        self._db.execute(_ALL_UNPAIRED)
        following = 0
        query = "SELECT key, digest, number, name, fingerprint, entry FROM expected ORDER BY number"
        for key, digest, number, name, fingerprint, entry in self._db.execute(query):
            expected = Expected(number, name, fingerprint, _decode(entry))
            place = self._find({"key": key, "digest": digest, "next": following})
            if place is None:
                yield expected, None
                continue
            following = place + 1
            self._db.execute("DELETE FROM unpaired WHERE place = ?", (place,))
            name, entry = self._one("SELECT name, entry FROM written WHERE place = ?", (place,))
            yield expected, Written(place, name, _decode(entry))

    def left_over(self) -> Iterator[tuple[Written, str | None]]:
        """The file's other rows, each with the name of the input's row that it repeats, if any."""
        query = """
            SELECT place, written.name, entry, coalesce(
                (SELECT name FROM expected WHERE expected.digest = written.digest),
                (SELECT name FROM expected WHERE expected.key = written.key)
            ) FROM unpaired CROSS JOIN written USING (place) ORDER BY unpaired.place
        """
        for place, name, entry, repeated in self._db.execute(query):
            yield Written(place, name, _decode(entry)), repeated

    def close(self) -> None:
        self._db.close()

    def _find(self, wanted: dict[str, object]) -> int | None:
        for search in _SEARCHES:
            query = f"SELECT place FROM unpaired WHERE {search} ORDER BY place LIMIT 1"
            if found := self._one(query, wanted):
                return int(found[0])
        return None

    def _one(self, query: str, values: Any) -> Any:
        return self._db.execute(query, values).fetchone()


def _decode(data: bytes) -> Entry:
    return msgspec.json.decode(data, type=Entry)


def _key(entry: Entry) -> bytes | None:
    if not (entry.copied or entry.results):  # its line cannot be read
        return None
    return _hash(custom_id(entry.copied) or entry.copied)


def _digest(entry: Entry) -> bytes | None:
    return None if entry.problem else _hash([entry.copied, entry.results, entry.error is None])


def _hash(value: object) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(value, order="sorted"), digest_size=16).digest()
