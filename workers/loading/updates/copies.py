"""Private folders for the weights and adapters that trainers send.

A trainer overwrites and deletes its own files, and a group that is rebuilt later must still find
what is served. So it is copied, and the copy has the same path on every host.

Each process that needs a copy holds a shared lock on its folder, and the last to let go removes
it. A copy whose holders were all killed is removed when the next one is made on that host.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from lockstep.protos.errors import ModelError

_PREFIX = "lockstep-copy-"
_YOUNG_S = 60.0  # A folder is not locked yet in the moment after it is made.
_BLOCK_BYTES = 16 * 2**20


class Copy:
    """One hold on a private folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    @classmethod
    def new(cls, parent: Path | None = None) -> "Copy":
        """An empty one, by default in the folder for temporary files."""
        parent = parent or Path(tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        for other in parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):  # it is another user's, or has just been removed
                if other.stat().st_mtime < time.time() - _YOUNG_S:
                    _remove_unless_held(other)
        return cls(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)))

    def add(self, source: Path) -> None:
        """Copy a file in, under its own name."""
        before = source.stat()
        shutil.copyfile(source, self.path / source.name)
        after = source.stat()
        if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise ModelError(f"{source} changed while it was being copied: let the save end first")

    def release(self) -> None:
        """Let go, and remove the folder unless another holds it."""
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)
            _remove_unless_held(self.path)


def blocks_of(folder: str) -> Iterator[tuple[str, bytes]]:
    """A copy's files, as the names and blocks that `HostCopies.append` takes."""
    for path in sorted(Path(folder).iterdir()):
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                yield path.name, block


class HostCopies:
    """The copies that one rank keeps on its host."""

    def __init__(self) -> None:
        self._held: dict[str, Copy] = {}
        self._arriving: dict[str, Copy] = {}

    def keep(self, folders: Iterable[str]) -> list[str]:
        """Hold these and no others. Give those that this host lacks, which must then be sent."""
        wanted = list(folders)
        unwanted = [self._held.pop(folder) for folder in self._held.keys() - wanted]
        for copy in (*unwanted, *self._arriving.values()):
            copy.release()
        self._arriving = {}
        for folder in wanted:
            try:
                self._held[folder] = self._held.get(folder) or Copy(Path(folder))
            except FileNotFoundError:
                self._arriving[folder] = Copy.new(Path(folder).parent)
        return list(self._arriving)

    def append(self, folder: str, name: str, block: bytes) -> None:
        with (self._arriving[folder].path / name).open("ab") as file:
            file.write(block)

    def complete(self, folder: str) -> None:
        """All of its blocks have come. Only now can other ranks of this host see it."""
        arrived = self._arriving.pop(folder)
        try:
            with contextlib.suppress(OSError):  # another group of this host may have been first
                arrived.path.rename(folder)
            self._held[folder] = Copy(Path(folder))
        finally:
            arrived.release()


def _remove_unless_held(path: Path) -> None:
    with contextlib.suppress(OSError):
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
        finally:
            os.close(lock)
