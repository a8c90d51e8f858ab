"""Locations in an object store, through pyarrow's file systems. An outage is waited out."""

import contextlib
import io
import logging
import posixpath
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeVar

from lockstep.cluster.batch.storage.locations import LocalPath, Location, Status
from lockstep.protos.errors import ConfigError, LockstepError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SCHEMES = ("s3", "gs", "gcs")
# A question mark is a glob's, unless options follow it.
_URI = re.compile(r"(\w[\w+]+)://([^/?]*)/*(.*?)(\?\w+=.*)?", re.DOTALL)
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.2, 5.0
# Left alone, Google's client repeats a call for 15 minutes, in which the job could not give up.
_GOOGLE_RETRIES = "retry_limit_seconds"
_GOOGLE_RETRIES_S = 3
_READ_BYTES = 2 * 2**20  # each read is a request
# pyarrow raises a plain OSError for these answers of S3's, which no wait would change.
_REFUSALS = ("ACCESS_DENIED", "NO_SUCH_BUCKET", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH")


class Stores:
    """The object stores of one job, which waits up to `patience_s` for each."""

    def __init__(self, patience_s: float = 600.0) -> None:
        self._patience_s = patience_s
        self._systems: dict[str, Any] = {}
        self._answered: set[int] = set()  # the ids of the file systems that have answered once
        self._given_up = threading.Event()

    def locate(self, given: str | Path) -> Location:
        """The location that a path or a URI names."""
        if isinstance(given, Path) or (uri := _URI.fullmatch(given)) is None:
            return LocalPath(Path(given).expanduser())
        scheme, authority, key, options = uri.groups("")
        bucket = authority.rpartition("@")[2]  # what comes before it is a secret
        if scheme not in _SCHEMES or not bucket:
            raise ConfigError(
                f"{scheme}://{bucket}: give a path, s3://BUCKET/KEY or gs://BUCKET/KEY"
            )
        if scheme != "s3" and _GOOGLE_RETRIES not in options:
            options += f"{'&' if options else '?'}{_GOOGLE_RETRIES}={_GOOGLE_RETRIES_S}"
        if (root := f"{scheme}://{authority}{options}") not in self._systems:
            import pyarrow as pa
            from pyarrow.fs import FileSystem

            try:
                self._systems[root], _ = FileSystem.from_uri(root)
            except (OSError, pa.ArrowException) as error:
                cause = str(error).replace(authority, bucket)
                raise ConfigError(f"cannot open {scheme}://{bucket}: {cause}") from None
        return StoreObject(self, self._systems[root], scheme, f"{bucket}/{key}".rstrip("/"))

    def give_up(self) -> None:
        """Wait no longer, as when the job is interrupted."""
        self._given_up.set()

    def attempt(self, target: "StoreObject", call: Callable[[], T]) -> T:
        """Repeat a call until it works. A store that has never answered may not exist at all."""
        import pyarrow as pa

        started_s, delay_s = time.monotonic(), _FIRST_RETRY_S
        while True:
            try:
                result = call()
            except (OSError, ValueError, pa.ArrowException) as error:  # Google's 429 is no OSError
                if id(target.system) not in self._answered or _is_final(error):
                    raise LockstepError(f"cannot use {target}: {error}") from None
                if delay_s == _FIRST_RETRY_S and self._patience_s:
                    logger.warning("Waiting up to %g s for %s: %s", self._patience_s, target, error)
                if time.monotonic() - started_s >= self._patience_s or self._given_up.wait(delay_s):
                    raise LockstepError(f"cannot reach {target}: {error}") from None
                delay_s = min(2 * delay_s, _LONGEST_RETRY_S)
            else:
                self._answered.add(id(target.system))
                return result


@dataclass(frozen=True, eq=False)
class StoreObject(Location):
    """An object in a store, or a prefix that stands for a folder."""

    stores: Stores
    system: Any  # pyarrow's
    scheme: str
    path: str  # from the bucket on

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def identity(self) -> str:
        return str(self)

    def __truediv__(self, name: str) -> "StoreObject":
        return replace(self, path=f"{self.path}/{name}")

    def beside(self, name: str) -> "StoreObject":
        return replace(self, path=f"{posixpath.dirname(self.path)}/{name}")

    def status(self) -> Status | None:
        return _status(self.attempt(lambda: self.system.get_file_info(self.path)))

    def children(self) -> dict[str, Status]:
        from pyarrow.fs import FileSelector

        selector = FileSelector(self.path, allow_not_found=True)
        infos = self.attempt(lambda: self.system.get_file_info(selector))
        return {info.base_name: _status(info) or Status("other") for info in infos}

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Ranges(self), _READ_BYTES)

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as draft:
            yield draft
            draft.flush()
            # A stream that is interrupted still publishes what it has, and signals reach only
            # the main thread.
            with ThreadPoolExecutor(1) as pool:
                self.attempt(lambda: pool.submit(self._upload, draft).result())

    def delete(self) -> None:
        def remove() -> None:
            with contextlib.suppress(FileNotFoundError):
                self.system.delete_file(self.path)

        self.attempt(remove)

    def attempt(self, call: Callable[[], T]) -> T:
        return self.stores.attempt(self, call)

    def _upload(self, draft: IO[bytes]) -> None:
        import pyarrow as pa

        # pyarrow would queue copies of a file that it was given in pieces, however large.
        with pa.memory_map(f"/proc/self/fd/{draft.fileno()}") as mapped:
            content = mapped.read_buffer()
            with self.system.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)


class _Ranges(io.RawIOBase):
    """Reads an object a range at a time, so that an outage costs only the range that it cut."""

    def __init__(self, target: StoreObject) -> None:
        self._target = target
        self._file = target.attempt(lambda: target.system.open_input_file(target.path))
        self._size: int = self._file.size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, most: int) -> bytes:
        if (count := min(most, self._size - self._position)) <= 0:
            return b""

        def fetch() -> bytes:
            data: bytes = self._file.read_at(count, self._position)
            if len(data) < count:
                raise OSError("the store sent part of a range")
            return data

        data = self._target.attempt(fetch)
        self._position += count
        return data


def _status(info: Any) -> Status | None:
    from pyarrow.fs import FileType

    if info.type == FileType.File:
        # S3 gives the time in milliseconds in a listing, and in seconds otherwise.
        return Status("file", info.size, (info.mtime_ns or 0) // 10**9)
    return Status("folder") if info.type == FileType.Directory else None


def _is_final(error: Exception) -> bool:
    is_refusal = any(word in str(error) for word in _REFUSALS)
    return is_refusal or isinstance(error, FileNotFoundError | PermissionError | ValueError)
