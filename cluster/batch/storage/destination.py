"""What `-o` names: one file or a folder of shards, and the state that goes with it."""

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path, PurePath

from lockstep.cluster.batch.storage import folder_state, state
from lockstep.cluster.batch.storage.folder_state import FolderState
from lockstep.cluster.batch.storage.locations import LocalPath, Location, is_hidden
from lockstep.cluster.batch.storage.state import State
from lockstep.cluster.batch.storage.stores import Stores
from lockstep.protos.errors import ConfigError, LockstepError

FORMATS = ("parquet", "jsonl", "csv")
SHARD_ROWS = 100_000
MAX_SHARD_ROWS = 10**9

JobState = State | FolderState


@dataclass(frozen=True)
class Destination:
    """A job's output, which need not exist yet."""

    location: Location
    format: str  # one of FORMATS
    shard_rows: int | None = None  # None for a single file

    def __str__(self) -> str:
        return str(self.location)

    @property
    def is_folder(self) -> bool:
        return self.shard_rows is not None

    @property
    def local_file(self) -> Path | None:
        """Its path, if it is one file on this machine. Only such an output has an SQLite state."""
        location = self.location
        return location.path if isinstance(location, LocalPath) and not self.is_folder else None

    @functools.cached_property
    def state(self) -> Location:
        if self.is_folder:
            return self.location / ".lockstep"  # pandas, DuckDB and `datasets` all pass over it
        return self.location.beside(self.location.name + ".state")

    def describe(self) -> dict[str, object]:
        """What a job keeps of it among its settings."""
        if not self.is_folder:
            return {}
        return {"output_format": self.format, "shard_rows": self.shard_rows}

    def has_content(self) -> bool:
        """An empty file is as good as none, and so is a folder of nothing but markers."""
        if self.is_folder:
            return not all(map(is_hidden, self.location.children()))
        return (status := self.location.status()) is not None and status.size > 0

    def covers(self, location: Location) -> bool:
        """Whether this is the output or its state, which a folder of the input may hold."""
        own = location.identity
        return own == self.location.identity or own.startswith(self.state.identity)

    def open_state(self, *, read_only: bool = False) -> JobState:
        if (path := self.local_file) is not None:
            return State(state.state_path(path), read_only=read_only)
        return FolderState(self.state, str(self), read_only=read_only)

    def saved_encodings(self, input_digest: str) -> list[str | None] | None:
        """Each file's encoding, if a job on this input is to be resumed. Faults are named later."""
        with contextlib.suppress(LockstepError, OSError, TypeError, KeyError):
            path = self.local_file
            job, is_half_done = (
                state.peek(state.state_path(path)) if path else folder_state.peek(self.state)
            )
            if job["settings"]["input"] == input_digest and (is_half_done or self.has_content()):
                saved = job["settings"]["encoding"]
                return saved if isinstance(saved, list) else [saved]
        return None


def destination(
    given: str | Path,
    output_format: str | None = None,
    shard_rows: int | None = None,
    stores: Stores | None = None,
) -> Destination:
    """A name is a folder's if it ends in a slash, has no suffix, or is that of a local folder."""
    location = (stores or Stores()).locate(given)
    named = PurePath(location.name).suffix.lower().removeprefix(".")
    is_folder = not named or str(given).partition("?")[0].endswith("/")
    if is_folder or (isinstance(location, LocalPath) and os.path.isdir(location.path)):
        if shard_rows is not None and not 1 <= shard_rows <= MAX_SHARD_ROWS:
            raise ConfigError(f"--shard-rows must be from 1 to {MAX_SHARD_ROWS}")
        usual = named if named in FORMATS else FORMATS[0]
        return Destination(location, output_format or usual, shard_rows or SHARD_ROWS)
    if named not in FORMATS:
        raise ConfigError(
            f"the output {location} must end in .jsonl, .csv or .parquet, or in / for a folder"
        )
    if shard_rows is not None or output_format not in (None, named):
        flag = "--output-format" if shard_rows is None else "--shard-rows"
        raise ConfigError(f"{flag} is for a folder of shards, and {location} is a file")
    return Destination(location, named)
