"""The few things that a job does with a file or a folder, and how it does them on this machine."""

import contextlib
import functools
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple


class Status(NamedTuple):
    """What is at a location."""

    kind: Literal["file", "folder", "other"]
    size: int = 0
    modified: int = 0  # a time, in whatever unit


class Location(ABC):
    """A file or a folder, which need not exist. `str` gives its name for a message."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The last part of its path."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """A path that is the same however the location was spelled."""

    @abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @abstractmethod
    def beside(self, name: str) -> "Location":
        """Another location in the same folder."""

    @abstractmethod
    def status(self) -> Status | None:
        """None if nothing is there."""

    @abstractmethod
    def children(self) -> dict[str, Status]:
        """What the folder holds, by name. A folder that does not exist holds nothing."""

    @abstractmethod
    def open(self) -> IO[bytes]:
        """The file, to read and to seek in."""

    @abstractmethod
    def writing(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A draft that takes this location, whole, if the block ends without an error."""

    @abstractmethod
    def delete(self) -> None:
        """Remove the file if it is there."""

    def is_same(self, other: "Location") -> bool:
        return self.identity == other.identity

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


@dataclass(frozen=True)
class LocalPath(Location):
    """A location on this machine."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @functools.cached_property
    def identity(self) -> str:
        return os.path.realpath(self.path)

    def __truediv__(self, name: str) -> "LocalPath":
        return LocalPath(self.path / name)

    def beside(self, name: str) -> "LocalPath":
        return LocalPath(self.path.with_name(name))

    def status(self) -> Status | None:
        try:
            found = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISREG(found.st_mode):
            return Status("file", found.st_size, found.st_mtime_ns)
        return Status("folder" if stat.S_ISDIR(found.st_mode) else "other")

    def children(self) -> dict[str, Status]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return {name: (self / name).status() or Status("other") for name in names}

    def is_same(self, other: Location) -> bool:
        """A hard link has a path of its own."""
        return (
            isinstance(other, LocalPath) and self.path.exists() and self.path.samefile(other.path)
        )

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        draft = self.path.with_name(f".{self.name}.draft")  # readers of a folder pass over it
        try:
            with draft.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)


def is_hidden(name: str) -> bool:
    """Whether Spark, Arrow and the like take this name for a marker, and not for data."""
    return name.startswith((".", "_"))
