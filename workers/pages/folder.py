"""The tier in a folder, which outlives its groups, and which any number of them may share.

    DIR/pages-1/MODEL/DIGEST   a record. Both names are in hex, and its mtime is its last use.
    DIR/pages-1/new/…          records that are being written
    DIR/pages-1/old-…/         a model's records that are being removed
    DIR/pages-1/usage          the bytes in use, or more, in decimal. Writers lock this file.

Nothing is synced, since a record that a crash has torn fails its checksum.
"""

import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from lockstep.protos.errors import StartupError
from lockstep.workers.pages.form import VERSION, Bytes, Name, Records

_BLOCK_BYTES = 4096  # a file is counted in whole blocks
# A sweep has to list every file, so it frees enough for the next to be a long way off.
_KEPT_SHARE = 0.9
_LOCK_TIMEOUT_S, _LOCK_RETRY_S = 30.0, 0.002
_USAGE_DIGITS = 20
_MODEL_DIGITS = 16
# A model's empty directory is kept for so long, since a writer may be about to use a newer one.
_EMPTY_KEPT_S = 3600.0


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _stamp(file: str | int) -> None:
    """The kernel's own stamps move only every few milliseconds, too seldom to keep an order."""
    os.utime(file, ns=(time.time_ns(),) * 2)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


class FolderTier:
    """Keeps the records that any of its sharers used last, up to a size."""

    label = "folder"

    def __init__(self, folder: str, limit_bytes: int, records: Records) -> None:
        self._root = os.path.join(folder, f"pages-{VERSION}")
        self._own = os.path.join(self._root, records.namespace.hex()[:_MODEL_DIGITS])
        self._limit_bytes = limit_bytes
        self._records = records
        try:
            self._make_root()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # those cost only the cache
                raise StartupError(f"kv_cache_dir: cannot use {folder}: {error}") from None

    def has(self, name: Name) -> bool:
        return os.access(self._path(name), os.F_OK)

    def fetch(self, names: Sequence[Name]) -> list[Bytes | None]:
        return [self._read(name) for name in names]

    def touch(self, name: Name) -> bool:
        try:
            _stamp(self._path(name))
        except OSError:
            return False
        return True

    def put(self, name: Name, record: Bytes) -> None:
        path, new = self._path(name), f"{self._root}/new/{secrets.token_hex(16)}"
        try:
            self._write(new, record.data)
            try:
                os.replace(new, path)
            except FileNotFoundError:  # This model has no directory yet, or it has been cleared.
                with suppress(FileExistsError):
                    os.mkdir(self._own, 0o700)
                os.replace(new, path)
        except OSError as error:
            with suppress(OSError):
                os.unlink(new)
            self._recover(error)
            raise

    def drop(self, name: Name) -> None:
        with suppress(OSError):
            os.unlink(self._path(name))

    def clear(self) -> None:
        """Remove this model's records. One rename hides them all, even if it is killed next."""
        old = os.path.join(self._root, f"old-{secrets.token_hex(16)}")
        with suppress(OSError):
            os.rename(self._own, old)
            shutil.rmtree(old, ignore_errors=True)

    def _make_root(self) -> None:
        os.makedirs(os.path.dirname(self._root), 0o700, exist_ok=True)
        os.makedirs(self._root, 0o700, exist_ok=True)
        status = os.stat(self._root)
        # Pages give away their prompts, and whoever can write them can change replies.
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{self._root} belongs to another user")
        if status.st_mode & 0o077:
            os.chmod(self._root, 0o700)
        os.makedirs(os.path.join(self._root, "new"), 0o700, exist_ok=True)
        with self._usage_file(locked=False):
            pass

    def _recover(self, error: OSError) -> None:
        """Give later records a chance, if the folder was removed or its disk is full."""
        with suppress(OSError):
            if isinstance(error, FileNotFoundError):
                self._make_root()
            elif error.errno in (errno.ENOSPC, errno.EDQUOT):
                with self._usage_file():
                    self._sweep(None)

    def _path(self, name: Name) -> str:
        return f"{self._own}/{self._records.digest(name).hex()}"

    def _write(self, path: str, data: memoryview) -> None:
        """It uses a bare descriptor, since a file object makes several more system calls."""
        file = None
        try:
            with self._room_for(len(data)):
                file = _private(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
                # It has its whole size at once, so that another writer's sweep counts it.
                os.ftruncate(file, len(data))
            while data:
                data = data[os.write(file, data) :]
            _stamp(file)
        finally:
            if file is not None:
                os.close(file)

    def _read(self, name: Name) -> Bytes | None:
        # One byte more than is due shows a file that is too long.
        buffer = np.empty(self._records.form.record_bytes(name.kind) + 1, np.uint8)
        try:
            with open(self._path(name), "rb", opener=_private) as file:
                # Another user may have made the folder again since the start, as in /tmp.
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    return buffer[:0]
                return buffer[: file.readinto(buffer.data) or 0]
        except FileNotFoundError:
            return None
        except OSError:
            return buffer[:0]  # which counts as damaged

    @contextmanager
    def _usage_file(self, locked: bool = True) -> Iterator[int]:
        usage = _private(f"{self._root}/usage", os.O_RDWR | os.O_CREAT)
        try:
            deadline_s = time.monotonic() + _LOCK_TIMEOUT_S
            while locked and not _try_lock(usage):
                if time.monotonic() > deadline_s:
                    raise TimeoutError(f"another process keeps {self._root}/usage locked")
                time.sleep(_LOCK_RETRY_S)
            yield usage
        finally:
            os.close(usage)

    @contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        with self._usage_file() as usage:
            text, needed = os.pread(usage, _USAGE_DIGITS, 0), _on_disk(size)
            if text.isdigit() and int(text) + needed <= self._limit_bytes:
                used = int(text)
            else:
                used = self._sweep(int(_KEPT_SHARE * (self._limit_bytes - needed)))
            os.pwrite(usage, b"%0*d" % (_USAGE_DIGITS, used + needed), 0)
            yield

    def _sweep(self, kept_bytes: int | None) -> int:
        """Remove the oldest files, down to so many bytes or else by a share. Give what is left."""
        # Files move out of `new`, so listing it first misses none.
        files = _files_in(new := os.path.join(self._root, "new"))
        for entry in list(os.scandir(self._root)):
            if entry.path != new and entry.is_dir(follow_symlinks=False):
                files += _files_in(entry.path)
                with suppress(OSError):  # only an empty one can be removed
                    if time.time() - entry.stat().st_mtime > _EMPTY_KEPT_S:
                        os.rmdir(entry.path)
        used = sum(size for _, _, size in files)
        kept_bytes = int(_KEPT_SHARE * used) if kept_bytes is None else kept_bytes
        for _, path, size in sorted(files):
            if used <= kept_bytes:
                break
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(path)
                used -= size
        return used


def _files_in(directory: str) -> list[tuple[int, str, int]]:
    """The mtime, the path and the size of each."""
    files = []
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            files.append((status.st_mtime_ns, entry.path, _on_disk(status.st_size)))
    return files


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
